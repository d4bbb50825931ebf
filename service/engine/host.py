"""What loading in the background needs from the host's runtime."""

import ctypes
import gc
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def in_own_thread(work: Callable[[], T]) -> T:
    """Run torch code in a thread that ends, taking its OpenMP workers along.

    With more workers than cores, OpenMP stops spinning between kernels and decoding slows down.
    """
    with ThreadPoolExecutor(1, "sidegate-load") as pool:
        return pool.submit(work).result()


def release_memory() -> None:
    """Hand what a model or its loading left behind back to the system."""
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)


def keep_freed_memory() -> None:
    """For training: by default glibc unmaps each large tensor, and every step faults it in anew."""
    if _glibc:
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            _glibc.mallopt(parameter, 1 << 30)
