"""Kernels for the CPU, in numba, and for CUDA, in Triton."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch


@cache
def for_device(name: str, device: torch.device) -> ModuleType:
    """The module `NAME_cpu` or `NAME_cuda`. The two have one interface."""
    return import_module(f"{__name__}.{name}_{device.type}")
