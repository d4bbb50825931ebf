"""The paged KV cache's two kernels on the CPU. `paged_cuda` has the same interface."""

import numpy as np
from numba import prange
from torch import Tensor

from service.model.kernels.intrinsics import gather_dots, gather_sum
from service.model.kernels.jit import Array, exp, f32, kernel, threads


def store(qkv: Tensor, rope: Tensor, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
    """Rotate q and k in place, and copy k and v to their slots.

    `qkv` is [tokens, heads + 2 * kv_heads, head_dim]; `cache` is [2, kv_heads, slots, head_dim].
    """
    _store(qkv.numpy(), rope.numpy(), positions.numpy(), slots.numpy(), cache.numpy())


def attend(
    qkv: Tensor, positions: Tensor, tables: Tensor, page_size: int, cache: Tensor, out: Tensor
) -> None:
    """For each row of `tables`, attend from that row of `qkv` over its pages up to its position."""
    threads()
    _attend(qkv.numpy(), positions.numpy(), tables.numpy(), page_size, cache.numpy(), out.numpy())


@kernel()
def _store(qkv: Array, rope: Array, positions: Array, slots: Array, cache: Array) -> None:
    kv_heads, half = cache.shape[1], rope.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    for row in range(qkv.shape[0]):
        cos, sin = rope[positions[row], 0], rope[positions[row], 1]
        for head in range(heads + kv_heads):
            first, second = qkv[row, head, :half], qkv[row, head, half:]
            for i in range(half):
                a, b = first[i], second[i]
                first[i], second[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
        for head in range(2 * kv_heads):
            source = qkv[row, heads + head]
            target = cache[head // kv_heads, head % kv_heads, slots[row]]
            for i in range(2 * half):
                target[i] = source[i]


@kernel(parallel=True)
def _attend(
    qkv: Array, positions: Array, tables: Array, page_size: int, cache: Array, out: Array
) -> None:
    rows, kv_heads = tables.shape[0], cache.shape[1]
    group = out.shape[1] // kv_heads
    for task in prange(kv_heads * rows):  # Head-major, so long and short rows spread evenly.
        head, row = np.int64(task) // rows, np.int64(task) % rows
        first, last = head * group, (head + 1) * group
        queries, own = qkv[row][first:last], out[row][first:last]
        keys, values, length = cache[0, head], cache[1, head], positions[row] + 1
        _attend_group(queries, keys, values, tables[row], page_size, length, own)


@kernel()
def _attend_group(
    queries: Array,
    keys: Array,
    values: Array,
    table: Array,
    page_size: int,
    length: int,
    out: Array,
) -> None:
    """The query heads that share one KV head."""
    group, dim = queries.shape
    slots = np.empty(length, np.int64)
    for start in range(0, length, page_size):
        for i in range(min(page_size, length - start)):
            slots[start + i] = table[start // page_size] * page_size + i
    scores, scale = np.empty(length, f32), f32(dim**-0.5)
    for head in range(group):
        scores[:] = 0
        gather_dots(queries[head], slots, keys, scores)
        peak, total = scores[0], f32(0)
        for token in range(length):
            peak = scores[token] if scores[token] > peak else peak
        for token in range(length):
            scores[token] = exp((scores[token] - peak) * scale)
            total += scores[token]
        gather_sum(scores, slots, values, out[head])
        for i in range(dim):
            out[head, i] /= total
