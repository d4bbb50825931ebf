"""Where the work runs: large products on a GPU, and independent pieces on threads."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from alignment.architecture import Architecture
from alignment.errors import AlignmentError
from alignment.tensors import Array, chunks

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]
"""Wraps an iterable, given a description and its length, as tqdm does."""

_LARGE_MLP = 1 << 23
_MAX_THREADS = 4


def silent(items: Iterable[T], _description: str, _total: int) -> Iterable[T]:
    return items


class Products:
    """Matrix products in numpy."""

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def two_lowest(self, queries: Array, keys: Array) -> tuple[Array, Array]:
        """For each row of queries @ keys.T: where its lowest value is, and its second lowest."""
        where, second = np.empty(len(queries), np.int64), np.empty(len(queries), np.float32)
        for part in chunks((len(queries), len(keys)), scale=max(len(keys) // 1024, 2)):
            tile = queries[part] @ keys.T
            where[part] = tile.argmin(axis=1)
            tile[np.arange(len(tile)), where[part]] = np.inf
            second[part] = tile[np.arange(len(tile)), tile.argmin(axis=1)]
        return where, second


class TorchProducts(Products):
    """The same products on a torch device."""

    def __init__(self, device: str):
        import torch

        self._put = lambda array: torch.as_tensor(array, device=device)

    def matmul(self, a: Array, b: Array) -> Array:
        return (self._put(a) @ self._put(b)).cpu().numpy()

    def two_lowest(self, queries: Array, keys: Array) -> tuple[Array, Array]:
        lowest = (self._put(queries) @ self._put(keys).T).topk(2, largest=False)
        return lowest.indices[:, 0].cpu().numpy(), lowest.values[:, 1].cpu().numpy()


def is_large(architecture: Architecture) -> bool:
    return architecture.width * architecture.mlp_width >= _LARGE_MLP


def choose_products(device: str | None, architecture: Architecture) -> Products:
    """By default a GPU, if there is one and the fit takes longer than importing torch does."""
    has_driver = any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg"))
    if device == "cpu" or (device is None and not (has_driver and is_large(architecture))):
        return Products()
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus and device in (None, "cuda", *gpus):
        return TorchProducts(device or "cuda")
    if device is None:
        return Products()
    raise AlignmentError(f"There is no device {device!r}; choose from {', '.join([*gpus, 'cpu'])}.")


@contextmanager
def in_parallel(
    function: Callable[[T], R], items: Iterable[T], threads: int = _MAX_THREADS
) -> Iterator[Iterator[R]]:
    """The results in order. Leaving the block drops the work that has not started."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    threads = min(threads, cores)
    pool = ThreadPoolExecutor(threads)
    with threadpool_limits(cores // threads, "blas"):
        try:
            yield pool.map(function, items)
        finally:
            pool.shutdown(cancel_futures=True)
