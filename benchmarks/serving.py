"""An engine that serves a gate's folder on the models that it was trained with."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from service.bench.load import Timing
from service.engine.engine import Engine
from service.model.pair import ModelPair
from service.options import DEFAULT_STORE, EngineOptions, ModelOptions, Quantization, preset_gate
from service.schemas import GenerateRequest, Token
from service.store.gates import load_gate


@contextmanager
def serving(
    folder: Path | None, quantization: Quantization = "auto", chunk_tokens: int | None = None
) -> Iterator[Engine]:
    """Without a folder, the shipped gate."""
    checkpoint = load_gate(folder or preset_gate("small", DEFAULT_STORE))
    names = checkpoint.manifest.fit.content_model.name, checkpoint.manifest.fit.context_model.name
    limits = EngineOptions(chunk_tokens=chunk_tokens)
    with Engine(ModelPair.load(ModelOptions(*names, quantization)), limits) as engine:
        engine.activate(checkpoint)
        yield engine


def time_engine(engine: Engine, requests: Sequence[GenerateRequest]) -> Timing:
    """As `time_streams` does, without HTTP."""
    start, arrivals = time.perf_counter(), [list[float]() for _ in requests]

    def arrive(times: list[float], _: Token) -> None:
        times.append(time.perf_counter() - start)

    pairs = zip(requests, arrivals, strict=True)
    for future in [engine.generate(one, partial(arrive, times)) for one, times in pairs]:
        future.result()
    return Timing(arrivals)
