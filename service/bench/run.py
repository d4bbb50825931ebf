"""Times the server over HTTP and the baseline in process, in alternating rounds."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch
from pydantic import BaseModel

from service.bench.baseline import Baseline
from service.bench.load import TEMPERATURE, Texts, Timing, Workload, time_streams
from service.bench.process import running_server
from service.client import Client
from service.options import ModelOptions


class Result(BaseModel):
    streams: int
    tokens_per_second: float
    decoding_tokens_per_second: float | None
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
    texts, context = (
        Texts(models.content_model),
        Texts(models.context_model)(workload.context_tokens),
    )
    note("Loading the baseline")
    baseline = Baseline(models.content_model, models.context_model)

    def time_baseline() -> float:
        content, start = texts(workload.content_tokens), time.perf_counter()
        baseline.generate(context, content, workload.new_tokens, TEMPERATURE)
        return workload.new_tokens / (time.perf_counter() - start)

    note("Starting the server")
    with (
        running_server(*serve_arguments) as (url, _),
        Client(url, os.environ.get("SIDEGATE_API_KEY")) as client,
    ):
        peer: list[float] = []
        ours: dict[int, list[Timing]] = {streams: [] for streams in workload.streams}
        for number in range(rounds + 1):
            note(f"Round {number} of {rounds}" if number else "Warming up")
            peer.append(time_baseline())
            for streams, timings in ours.items():
                timings.append(time_streams(url, texts.requests(workload, context, streams)))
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
                tokens_per_second=median(t.end_to_end for t in timings[1:]),
                decoding_tokens_per_second=median(t.decoding or 0 for t in timings[1:]) or None,
                first_token_ms=1000 * median(t.first_token for t in timings[1:]),
                speedup=median(
                    t.end_to_end / p for t, p in zip(timings[1:], peer[1:], strict=True)
                ),
            )
            for streams, timings in ours.items()
        ],
    )


def _hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
