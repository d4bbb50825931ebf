"""Several decoder layers in one call. A decoding step would spend a third of its time in Python."""

import numpy as np
import torch
from torch import Tensor

from service.model.attention import Places
from service.model.kernels.int8 import project
from service.model.kernels.jit import Array, f32, kernel, threads
from service.model.kernels.paged_cpu import store_and_attend

Stack = tuple[Array, float, bool, Array, Array]
"""`project`'s gain, eps, swiglu, weights and scales, with an axis of layers on the arrays."""


def run(
    x: Tensor,
    stacks: tuple[Stack, ...],
    layers: range,
    rope: Tensor,
    places: Places,
    cache: Tensor,
    openness: Tensor,
) -> Tensor:
    """As `Decoder.run` does. `cache` has every layer, and `openness` has those of `layers`."""
    where = places.rows.numpy(), places.tables.numpy(), places.page_size
    attention = rope.numpy(), *where, cache.numpy(), openness.numpy(), places.long_tiles.numpy()
    return torch.from_numpy(_run(x.numpy(), *stacks, layers.start, *attention, threads()))


@kernel()
def _project(x: Array, stack: Stack, layer: int, residual: Array, out: Array, threads: int) -> None:
    gains, eps, swiglu, weights, scales = stack
    project(x, gains[layer], eps, swiglu, weights[layer], scales[layer], residual, out, threads)


@kernel()
def _run(
    x: Array,
    qkv: Stack,
    out: Stack,
    gate_up: Stack,
    down: Stack,
    first: int,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    tiles: Array,
    threads: int,
) -> Array:
    count, kv_heads, dim = len(x), cache.shape[2], cache.shape[4]
    heads = np.empty((count, qkv[4].shape[1] // dim, dim), f32)
    read = np.empty((count, heads.shape[1] - 2 * kv_heads, dim), f32)
    wide, nothing = np.empty((count, gate_up[4].shape[1]), f32), np.empty((0, 0), f32)
    x, middle = x.copy(), np.empty_like(x)
    for layer in range(first, first + len(openness)):
        _project(x, qkv, layer, nothing, heads.reshape(count, -1), threads)
        opened = openness[layer - first]
        store_and_attend(
            heads, rope, rows, tables, page, cache[layer], opened, tiles, read, threads
        )
        _project(read.reshape(count, -1), out, layer, x, middle, threads)
        _project(middle, gate_up, layer, nothing, wide, threads)
        _project(wide, down, layer, middle, x, threads)
    return x
