"""What the CPU kernels share: compiler options, the thread count and vectorisable maths."""

import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock

from service.model.kernels.vectors import float_from_bits, larger_magnitude

Array = np.ndarray[Any, Any]
f32 = np.float32

_thread = threading.local()


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile with numba. Sums may be reordered, but NaN and infinity keep their meaning."""
    implicit = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil")
    njit = numba.njit(
        cache=True,
        nogil=True,
        error_model="numpy",
        fastmath={"reassoc", "contract", "nsz"},
        parallel=parallel and dict.fromkeys(implicit, False),  # Only `prange` loops get threads.
    )

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # numba renews a function's cached code only when its own file changes, though that code
        # holds the kernels that it calls. So each version of the sources gets its own folder.
        given, sources = numba.config.CACHE_DIR, Path(__file__).parent
        numba.config.CACHE_DIR = str(Path(given or sources / "__pycache__", _digest(sources)))
        try:
            compiled = njit(function)
        finally:
            numba.config.CACHE_DIR = given
        compiled.compile = partial(_alone, compiled.stats.cache_path, compiled.compile)
        return compiled

    return decorate


def _alone(folder: str, load_or_compile: Callable[[Any], Any], signature: Any) -> Any:
    """Processes that save at once could file one signature's code under another's name."""
    with _lock(folder, os.getpid()):
        return load_or_compile(signature)


@cache
def _lock(folder: str, _process: int) -> FileLock:
    """One for nested kernels to share. A forked process may not use its parent's."""
    return FileLock(Path(folder, "compiling.lock"))


@cache
def _digest(folder: Path) -> str:
    files = sorted(set(folder.glob("*.py")) - set(folder.glob("*_cuda.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def threads() -> int:
    """torch's thread count, which numba is made to share on the calling thread."""
    count = torch.get_num_threads()
    if getattr(_thread, "count", None) != count:
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(count)  # Starting numba's pool resets OpenMP's default.
        _thread.count = count
    return count


@kernel()
def exp(x: np.float32) -> np.float32:
    """e**x to within a few units in the last place, saturating outside [-87, 88]."""
    x = f32(-87) if x < f32(-87) else x
    x = f32(88) if x > f32(88) else x
    whole = np.rint(x * f32(1.4426950408889634))
    r = x - whole * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * float_from_bits((np.int32(whole) + 127) << 23)


@kernel()
def peak(values: Array, count: int) -> np.float32:
    """The largest magnitude among the first `count`."""
    bits = np.int32(0)
    for i in range(count):
        bits = larger_magnitude(bits, values[i])
    return float_from_bits(bits)
