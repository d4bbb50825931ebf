"""Times the GPU path over HTTP, beside transformers, on random weights of the `code` shapes.

    python -m benchmarks.gpu DIR

DIR gets 20 GB of models, unless it has them. It takes about ten minutes. On a GPU, `make test`
checks the same path.
"""

import gc
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
import typer
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmarks import random_models
from benchmarks.serving import serving, time_engine
from service.bench.baseline import Baseline
from service.bench.load import TEMPERATURE, WORKLOADS, Texts, Timing, time_streams
from service.bench.process import running_server
from service.schemas import GenerateRequest

WORKLOAD = WORKLOADS["code"]
_SAMPLING = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}


def time_sidegate(
    name: str, root: Path, send: Callable[[list[GenerateRequest]], Timing], *cases: tuple[int, bool]
) -> None:
    """Each case is a number of streams, and whether they have a context."""
    texts, context = (
        Texts(str(root / "content")),
        Texts(str(root / "context"))(WORKLOAD.context_tokens),
    )
    for streams, gated in cases:
        rounds = [send(texts.requests(WORKLOAD, context * gated, streams)) for _ in range(4)][1:]
        speeds = (
            median(getattr(one, kind) for one in rounds) for kind in ("end_to_end", "decoding")
        )
        first = 1000 * median(one.first_token for one in rounds)
        label = f"{name}, {streams} streams{', no gate' * (not gated)}"
        print(f"{label:44}{next(speeds):8.0f}{next(speeds):10.0f}{first:9.0f} ms", flush=True)


def time_peer(name: str, streams: int, generate: Callable[[], object]) -> None:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        try:
            generate()
        except Exception as error:
            print(f"{name:44} failed: {error!r}"[:400], flush=True)
            return
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    print(f"{name:44}{streams * WORKLOAD.new_tokens / min(seconds):8.0f}", flush=True)


def time_transformers(root: Path) -> None:
    """The bare content model in bfloat16, in process. Each peer's best of three rounds counts."""
    model = AutoModelForCausalLM.from_pretrained(root / "content", dtype="auto", device_map="cuda")
    options: Any = _SAMPLING | {
        "max_new_tokens": WORKLOAD.new_tokens,
        "eos_token_id": -1,
        "pad_token_id": 0,
    }

    def prompts(streams: int) -> torch.Tensor:
        return torch.randint(3, 32000, (streams, WORKLOAD.content_tokens), device="cuda")

    compiled = GenerationConfig(**options, cache_implementation="static")
    time_peer("transformers, compiled, 1 stream", 1, lambda: model.generate(prompts(1), compiled))
    plain = GenerationConfig(**options)
    time_peer(
        "transformers, one padded batch of 64", 64, lambda: model.generate(prompts(64), plain)
    )

    def continuously() -> None:
        results = model.generate_batch(prompts(64).tolist(), plain, persistent_manager=True)
        assert (
            sum(len(one.generated_tokens) for one in results.values()) == 64 * WORKLOAD.new_tokens
        )

    time_peer("transformers, continuous batching of 64", 64, continuously)


def main(root: Path, peers: bool = True) -> None:
    if not (root / "gate").exists():
        random_models.main(root)
    print(f"{torch.cuda.get_device_name()}; transformers {transformers.__version__}")
    print(f"{'tokens/s':44}{'overall':>8}{'decoding':>10}{'first token':>12}")
    arguments = [f"--{part}-model={root / part}" for part in ("content", "context")] + [
        f"--gate={root / 'gate'}"
    ]

    def release() -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    release()
    with running_server(*arguments) as (url, _):
        cases = [(streams, True) for streams in WORKLOAD.streams]
        time_sidegate("HTTP", root, partial(time_streams, url), *cases, (1, False), (64, False))
    free = release()
    with running_server(*arguments, "--max-memory=16GB") as (url, _):
        time_sidegate("HTTP, capped at 16 GB", root, partial(time_streams, url), (8, True))
        print(f"The capped server holds {(free - release()) / 1e9:.1f} GB.")
    with serving(root / "gate") as engine:
        time_sidegate("In process", root, partial(time_engine, engine), (1, True), (64, True))
    del engine
    release()
    if peers:
        texts, baseline = (
            Texts(str(root / "content")),
            Baseline(str(root / "content"), str(root / "context")),
        )
        sizes = texts(WORKLOAD.context_tokens), texts(WORKLOAD.content_tokens), WORKLOAD.new_tokens
        time_peer(
            "transformers, NF4 and a gate, 1 stream",
            1,
            partial(baseline.generate, *sizes, TEMPERATURE),
        )
        del baseline
        release()
        time_transformers(root)


if __name__ == "__main__":
    typer.run(main)
