"""Times each command as a whole, on a usual input and on one about ten times as large.

    python -m benchmarks.commands

Peak memory comes from GNU time. The large model takes 15 GB of disk with its copies.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoModelForCausalLM

from alignment.checkpoint import Checkpoint
from benchmarks.forks import save_fork, scramble, with_noise
from benchmarks.narrow import MODEL, write_examples
from service.admin_client import AdminClient
from service.bench.process import running_server
from service.model.pair import ModelPair
from service.options import ModelOptions
from service.training.recipe.tasks import CORE_FAMILIES, Tasks


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    done = subprocess.run(["time", "-f", "%e %M", *command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds, kilobytes = done.stderr.split()[-2:]
    return float(seconds), int(kilobytes) * 1024 / 1e6


def sidegate(size: str, *arguments: object) -> None:
    seconds, peak = measure([sys.executable, "-m", "service", *map(str, arguments)])
    print(f"{arguments[0]}, {size}: {seconds:.1f} s, {peak:.0f} MB", flush=True)


def on_rows(root: Path, url: str, tasks: Tasks, each: int) -> None:
    size, file = f"{each * len(CORE_FAMILIES)} rows", root / f"{each}.jsonl"
    write_examples(file, (e for family in CORE_FAMILIES for e in tasks.sample(family, each)))
    for command, *options in (["generate", "--max-new-tokens=16"], ["ablate"]):
        files = f"--input={file}", f"--output={root}/{command}-{each}.jsonl"
        sidegate(size, command, *files, *options, f"--url={url}")
    sidegate(size, "eval", file)


def on_models(root: Path, url: str, size: str) -> None:
    """An instruct model stands for its own base too, which changes none of the work."""
    base = str(Checkpoint(f"HuggingFaceTB/SmolLM2-{size}-Instruct").folder)
    fork, merged = root / f"fork-{size}", root / size
    save_fork(scramble(with_noise(AutoModelForCausalLM.from_pretrained(base), 0.05))[0], base, fork)
    sidegate(size, "fit", f"--reference={fork}", f"--source={base}", f"--out={merged}.map")
    sidegate(
        size, "merge", f"--base={base}", f"--instruct={base}", f"--fork={fork}", "--out", merged
    )
    sidegate(size, "publish", merged, f"--name={size}", f"--url={url}", "--admin-key=bench")
    with AdminClient(url, "bench") as admin:
        start = time.perf_counter()
        admin.activate(size, gate=None)
        print(f"a swap, {size}: {time.perf_counter() - start:.1f} s", flush=True)


def main(root: Path) -> None:
    tasks = Tasks(ModelPair.load(ModelOptions(MODEL, MODEL)), "test", seed=3)
    with running_server("--admin-key=bench") as (url, _):
        for each in (2, 20):
            on_rows(root, url, tasks, each)
        for size in ("135M", "1.7B"):
            on_models(root, url, size)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
