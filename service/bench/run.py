"""Times the server over HTTP and the baseline in process, in alternating rounds."""

import os
import platform
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import torch
from pydantic import BaseModel
from transformers import AutoTokenizer

from service.bench.baseline import Baseline
from service.bench.process import running_server
from service.client import Client
from service.errors import SidegateError
from service.model import pretrained
from service.model.tokenizer import Tokenizer
from service.options import ModelOptions
from service.schemas import Done
from service.training.recipe.lexicon import whole_words

_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Workload:
    content_tokens: int
    context_tokens: int
    new_tokens: int
    streams: tuple[int, ...]


WORKLOADS = {
    "small": Workload(128, 128, 64, (1, 8)),
    "code": Workload(512, 256, 128, (1, 8, 32, 64)),
}


class Result(BaseModel):
    streams: int
    tokens_per_second: float
    first_token_ms: float
    speedup: float
    """The median of each round's ratio to that round's baseline."""


class Report(BaseModel):
    hardware: str
    quantization: str
    weight_bytes: int
    workload: Workload
    baseline_tokens_per_second: float
    results: list[Result]


def run_benchmark(
    models: ModelOptions,
    workload: Workload,
    rounds: int,
    serve_arguments: Sequence[str],
    note: Callable[[str], None],
) -> Report:
    """Speeds are output tokens per second, end to end. Every content is fresh."""
    content_words, context_words = (
        whole_words(Tokenizer(name, pretrained.load(AutoTokenizer, name)))
        for name in (models.content_model, models.context_model)
    )

    def text(words: list[str], tokens: int) -> str:
        return "".join(f" {word}" for word in random.choices(words, k=tokens))

    context = "The" + text(context_words, workload.context_tokens - 1)
    note("Loading the baseline")
    baseline = Baseline(models.content_model, models.context_model)

    def time_baseline() -> float:
        content, start = text(content_words, workload.content_tokens), time.perf_counter()
        baseline.generate(context, content, workload.new_tokens, _TEMPERATURE)
        return workload.new_tokens / (time.perf_counter() - start)

    note("Starting the server")
    with running_server(*serve_arguments) as (url, _), Client(url, _api_key()) as client:

        def time_server(streams: int) -> tuple[float, float]:
            contents = [text(content_words, workload.content_tokens) for _ in range(streams)]
            start = time.perf_counter()
            with ThreadPoolExecutor(streams) as pool:
                firsts = list(pool.map(lambda c: _stream(client, context, c, workload), contents))
            speed = streams * workload.new_tokens / (time.perf_counter() - start)
            return speed, (median(firsts) - start) * 1000

        peer: list[float] = []
        ours: dict[int, list[tuple[float, float]]] = {streams: [] for streams in workload.streams}
        for number in range(rounds + 1):
            note(f"Round {number} of {rounds}" if number else "Warming up")
            peer.append(time_baseline())
            for streams, timings in ours.items():
                timings.append(time_server(streams))
        info = client.info()

    return Report(
        hardware=_hardware(),
        quantization=info.content_model.quantization,
        weight_bytes=info.content_model.weight_bytes + info.context_model.weight_bytes,
        workload=workload,
        baseline_tokens_per_second=median(peer[1:]),
        results=[
            Result(
                streams=streams,
                tokens_per_second=median(speed for speed, _ in timings[1:]),
                first_token_ms=median(first for _, first in timings[1:]),
                speedup=median(t[0] / p for t, p in zip(timings[1:], peer[1:], strict=True)),
            )
            for streams, timings in ours.items()
        ],
    )


def _stream(client: Client, context: str, content: str, workload: Workload) -> float:
    """Read one answer to its end, and return when its first token came."""
    events = client.stream(
        content,
        context,
        template=False,
        max_new_tokens=workload.new_tokens,
        temperature=_TEMPERATURE,
        ignore_eos=True,
    )
    next(events)
    first = time.perf_counter()
    *_, done = events
    if not isinstance(done, Done) or done.usage.generated_tokens != workload.new_tokens:
        raise SidegateError("The server generated another number of tokens than was asked for.")
    return first


def _api_key() -> str | None:
    return os.environ.get("SIDEGATE_API_KEY")  # The server inherits it.


def _hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
