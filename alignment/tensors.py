"""Tensors on disk, read a few rows at a time."""

import json
import math
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np

from alignment.errors import AlignmentError

Array = np.ndarray[Any, Any]
Rows = Array | None
"""Row indices; None is every row."""
Reader = Callable[[str, Rows], Array]
"""Gives rows of a named tensor as a new float32 array."""

STORED_AS: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_CHUNK_VALUES = 1 << 18  # A few float32 chunks fit in the L2 cache.


def decode(raw: Array, out: Array | None = None) -> Array:
    """Stored values as float32. numpy has no bfloat16, which is a float32's upper half."""
    out = np.empty(raw.shape, np.float32) if out is None else out
    if raw.dtype == STORED_AS["BF16"]:
        np.left_shift(raw, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = raw
    return out


def encode(values: Array, dtype: str) -> Array:
    """Round finite float32 values once, to nearest even."""
    if dtype != "BF16":
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values, STORED_AS[dtype])
    bits = np.ascontiguousarray(values).view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    return rounded.astype(STORED_AS[dtype])


def squared_norm(values: Array) -> float:
    return float(np.vdot(values, values))


def is_finite(values: Array) -> bool:
    return math.isfinite(squared_norm(values)) or bool(np.isfinite(values).all())


def chunks(shape: tuple[int, ...], scale: int = 1) -> list[slice]:
    """Runs of rows that cover a tensor."""
    step = max(scale * _CHUNK_VALUES // math.prod(shape[1:]), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def sample_rows(count: int) -> Array:
    """Up to sixteen of `count` rows, evenly spread."""
    return np.unique(np.linspace(0, count - 1, 16).astype(np.int64))


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str
    fetch: Callable[[Array], Array]
    """The stored values of the given rows."""


def open_safetensors(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, size, 100 << 20)))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            shape, dtype, (start, end) = (
                tuple(entry["shape"]),
                entry["dtype"],
                entry["data_offsets"],
            )
            expected = math.prod(shape) * STORED_AS[dtype].itemsize if dtype in STORED_AS else None
            if 8 + length + end > size or expected not in (None, end - start):
                raise ValueError(f"it does not hold all of {name}")
            fetch = partial(_read_rows, path, 8 + length + start, shape, dtype)
            tensors[name] = Stored(shape, dtype, fetch)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AlignmentError(f"{path} is truncated or is not safetensors: {error}") from error
    return tensors


def _read_rows(path: Path, offset: int, shape: tuple[int, ...], dtype: str, rows: Array) -> Array:
    out = np.empty((len(rows), *shape[1:]), STORED_AS[dtype])
    starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    with path.open("rb", buffering=0) as file:
        for first, last in zip(starts, starts[1:] if len(rows) else [], strict=False):
            run = out[first:last]
            if (
                os.preadv(file.fileno(), [run.data], offset + int(rows[first]) * out.strides[0])
                < run.nbytes
            ):
                raise AlignmentError(f"{path} changed while it was being read.")
    return out


def open_pickled(path: Path) -> dict[str, Stored]:
    """A `.bin` file, through torch's unpickler for plain tensors."""
    import torch

    def fetch(tensor: Any, rows: Array) -> Array:
        values = tensor.detach()[torch.from_numpy(rows)]
        return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()

    names = {f"torch.{name}": dtype for dtype, name in TORCH_NAMES.items()}
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
        return {
            name: Stored(tuple(t.shape), names.get(str(t.dtype), str(t.dtype)), partial(fetch, t))
            for name, t in state.items()
        }
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
        raise AlignmentError(f"{path} is damaged, or holds more than plain tensors.") from error
