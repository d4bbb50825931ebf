"""Runs the trainer for a command: it supplies the bare model's texts, and shows progress."""

import ctypes
import platform
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from service.engine.engine import Engine
from service.model.pair import ModelPair
from service.options import EngineOptions
from service.schemas import Done, GenerateRequest
from service.store.manifest import Manifest
from service.training.run import Plan, train

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def train_with_progress(models: ModelPair, plan: Plan, out: Path) -> Manifest:
    if platform.libc_ver()[0] == "glibc":
        # By default glibc unmaps each freed activation, and every step faults it in again.
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 1 << 30)
    return train(models, plan, out, partial(_complete, models), _follow)


def _progress(items: Iterable[Any], total: int, description: str) -> Any:
    bar = tqdm(items, description, total)
    if not bar.fp.isatty():  # A log gets a line now and then.
        bar.mininterval = bar.maxinterval = 30
    return bar


def _complete(models: ModelPair, requests: Sequence[GenerateRequest]) -> list[Done]:
    options = EngineOptions(max_running=32, max_waiting=len(requests), kv_tokens=4096)
    with Engine(models, options) as engine:
        futures: list[Future[Done]] = [engine.generate(request) for request in requests]
        return [
            future.result() for future in _progress(futures, len(futures), "Writing replay text")
        ]


def _follow(losses: Iterable[float], steps: int) -> Iterator[float]:
    bar, recent = _progress(losses, steps, "Training"), deque[float](maxlen=25)
    for loss in bar:
        recent.append(loss)
        bar.set_postfix(loss=f"{sum(recent) / len(recent):.3f}", refresh=False)
        yield loss
