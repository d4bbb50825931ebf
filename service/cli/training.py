"""Runs the trainer for a command: it supplies the bare model's texts, and shows progress."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from service.cli.shared import progress
from service.engine.engine import Engine
from service.model.pair import ModelPair
from service.options import EngineOptions
from service.schemas import Done, GenerateRequest
from service.store.manifest import Manifest
from service.training.run import Plan, train


def train_with_progress(models: ModelPair, plan: Plan, out: Path) -> Manifest:
    return train(models, plan, out, partial(_complete, models), _follow)


def _complete(models: ModelPair, requests: Sequence[GenerateRequest]) -> list[Done]:
    options = EngineOptions(max_running=32, max_waiting=len(requests), kv_tokens=4096)
    with Engine(models, options) as engine:
        futures: list[Future[Done]] = [engine.generate(request) for request in requests]
        return [
            future.result() for future in progress(futures, "Writing replay text", len(futures))
        ]


def _follow(losses: Iterable[float], steps: int) -> Iterator[float]:
    bar, recent = progress(losses, "Training", steps), deque[float](maxlen=25)
    for loss in bar:
        recent.append(loss)
        bar.set_postfix(loss=f"{sum(recent) / len(recent):.3f}", refresh=False)
        yield loss
