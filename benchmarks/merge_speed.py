"""Times `sidegate merge` beside mergekit, as whole commands on a warm page cache.

    python -m benchmarks.merge_speed PATH_OF_MERGEKIT_YAML

Install mergekit in an environment of its own.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.commands import measure
from benchmarks.forks import noisy_fork, save_fork, smollm2

ROUNDS = 5


def main(mergekit: str, root: Path) -> None:
    out, recipe = root / "out", root / "recipe.yaml"

    def once(command: list[str]) -> tuple[float, float]:
        cost = measure(command)
        shutil.rmtree(out)
        return cost

    for size in ("135M", "360M"):
        base, instruct = smollm2(size)
        fork = save_fork(noisy_fork(base, 0.1), base, root / size)
        models = [{"model": model, "parameters": {"weight": 1.0}} for model in (fork, instruct)]
        settings = {"merge_method": "task_arithmetic", "base_model": base, "dtype": "bfloat16"}
        recipe.write_text(json.dumps(settings | {"models": models}))
        ours = [
            "merge",
            f"--base={base}",
            f"--instruct={instruct}",
            f"--fork={fork}",
            f"--out={out}",
        ]
        commands = {
            "sidegate": [sys.executable, "-m", "service", *ours],
            "mergekit": [mergekit, str(recipe), str(out)],
        }
        rounds = [[once(command) for command in commands.values()] for _ in range(ROUNDS + 1)]
        (seconds, peak), (peer_seconds, peer_peak) = (
            map(median, zip(*runs, strict=True)) for runs in zip(*rounds[1:], strict=True)
        )
        print(
            f"SmolLM2-{size}: {seconds:.2f} s and {peak:.0f} MB; mergekit {peer_seconds:.2f} s and "
            f"{peer_peak:.0f} MB: {peer_seconds / seconds:.1f}x in {peak / peer_peak:.0%} of that"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
