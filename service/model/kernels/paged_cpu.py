"""Paged attention on the CPU. `attention.attend_densely` defines the result and the arguments."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from service.model.attention import AFTER, CLOSED, END, FIRST, POSITION, SLOT, TABLE, Places
from service.model.kernels.intrinsics import gather_dots, gather_sum, larger
from service.model.kernels.jit import Array, exp, f32, kernel, threads

_SHUT = np.empty((0, 0), np.float32)


def attend(
    qkv: Tensor, rope: Tensor, places: Places, cache: Tensor, openness: Tensor | None
) -> Tensor:
    """Store every row's key and value in `cache`, and then attend."""
    rows, all_heads, dim = qkv.shape
    out = np.empty((rows, all_heads - 2 * cache.shape[1], dim), np.float32)
    _attend(*_arrays(qkv, rope, places, cache, openness), out, threads())
    return torch.from_numpy(out)


def attend_backward(
    qkv: Tensor, rope: Tensor, places: Places, cache: Tensor, openness: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `qkv` and `openness`. The rows' slots must be the cache's last, in order."""
    grads = torch.zeros_like(qkv), torch.zeros_like(openness)
    arrays = _arrays(qkv, rope, places, cache, openness)
    _backward(*arrays, grad.contiguous().numpy(), *(g.numpy() for g in grads), threads())
    return grads


def _arrays(
    qkv: Tensor, rope: Tensor, places: Places, cache: Tensor, openness: Tensor | None
) -> tuple[Array, Array, Array, Array, int, Array, Array]:
    where = places.rows.numpy(), places.tables.numpy(), places.page_size
    bias = _SHUT if openness is None else np.ascontiguousarray(openness.numpy())
    return qkv.numpy(), rope.numpy(), *where, cache.numpy(), bias


@kernel()
def _rotate(x: Array, angles: Array, turn: np.float32, scale: np.float32, out: Array) -> None:
    """`turn` is 1, or -1 for the transpose."""
    half = angles.shape[1]
    for i in range(half):
        a, b, cos, sin = x[i], x[half + i], angles[0, i] * scale, angles[1, i] * scale * turn
        out[i], out[half + i] = a * cos - b * sin, b * cos + a * sin


@kernel()
def _list_slots(row: Array, table: Array, page: int, opened: bool, slots: Array) -> tuple[int, int]:
    """Fill `slots` with those that a row sees. Returns how many are the instruction's, and all."""
    split = row[END] - row[FIRST] if opened else 0
    start, count = (row[END] + page - 1) // page * page, 0
    for low, high in ((row[END] - split, row[END]), (start, start + row[POSITION] + 1)):
        column, offset = low // page, low % page
        for _ in range(high - low):
            slots[count] = table[column] * page + offset
            count, offset = count + 1, offset + 1
            if offset == page:
                column, offset = column + 1, 0
    return split, count


@kernel()
def _weigh(
    raw: Array,
    rope: Array,
    row: Array,
    bias: np.float32,
    slots: Array,
    split: int,
    keys: Array,
    query: Array,
    weights: Array,
) -> None:
    """One head's softmax over `slots`. It leaves the row's own scaled query in `query`."""
    scale = f32(raw.size**-0.5)
    weights[:split], weights[split:] = bias, 0
    if split:
        _rotate(raw, rope[row[AFTER]], f32(1), scale, query)
        gather_dots(query, slots[:split], keys, weights)
    _rotate(raw, rope[row[POSITION]], f32(1), scale, query)
    gather_dots(query, slots[split:], keys, weights[split:])
    peak, total = weights[0], f32(0)
    for i in range(weights.size):
        peak = larger(peak, weights[i])
    for i in range(weights.size):
        weights[i] = exp(weights[i] - peak)
        total += weights[i]
    inverse = f32(1) / total
    for i in range(weights.size):
        weights[i] *= inverse


@kernel(parallel=True)
def _attend(
    qkv: Array,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    out: Array,
    threads: int,
) -> None:
    kv_heads, heads = cache.shape[1], out.shape[1]
    for r in range(len(rows)):
        for head in range(kv_heads):
            key, value = cache[0, head, rows[r, SLOT]], cache[1, head, rows[r, SLOT]]
            _rotate(qkv[r, heads + head], rope[rows[r, POSITION]], f32(1), f32(1), key)
            for i in range(value.size):
                value[i] = qkv[r, heads + kv_heads + head, i]
    for part in prange(threads):
        _attend_part(qkv, rope, rows, tables, page, cache, openness, out, np.int64(part), threads)


@kernel()
def _attend_part(
    qkv: Array,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    out: Array,
    part: int,
    parts: int,
) -> None:
    kv_heads, heads, dim = cache.shape[1], out.shape[1], out.shape[2]
    group, longest = heads // kv_heads, (rows[:, END] + rows[:, POSITION]).max() + 1
    slots, weights, query = np.empty(longest, np.int64), np.empty(longest, f32), np.empty(dim, f32)
    for task in range(part, kv_heads * len(rows), parts):
        kv_head, r = divmod(task, len(rows))
        opened = r < len(openness) and openness[r].max() > CLOSED
        split, count = _list_slots(rows[r], tables[rows[r, TABLE]], page, opened, slots)
        seen, weighed, keys = slots[:count], weights[:count], cache[0, kv_head]
        for head in range(kv_head * group, (kv_head + 1) * group):
            bias = openness[r, head] if opened else f32(0)
            _weigh(qkv[r, head], rope, rows[r], bias, seen, split, keys, query, weighed)
            gather_sum(weighed, seen, cache[1, kv_head], out[r, head])


@kernel(parallel=True)
def _backward(
    qkv: Array,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    grad: Array,
    qkv_grad: Array,
    openness_grad: Array,
    threads: int,
) -> None:
    for part in prange(threads):
        _backward_part(
            qkv,
            rope,
            rows,
            tables,
            page,
            cache,
            openness,
            grad,
            qkv_grad,
            openness_grad,
            np.int64(part),
            threads,
        )


@kernel()
def _backward_part(
    qkv: Array,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    grad: Array,
    qkv_grad: Array,
    openness_grad: Array,
    part: int,
    parts: int,
) -> None:
    kv_heads, heads, dim = cache.shape[1], grad.shape[1], grad.shape[2]
    group, longest = heads // kv_heads, (rows[:, END] + rows[:, POSITION]).max() + 1
    first_own, scale = cache.shape[2] - len(rows), f32(dim**-0.5)
    slots, weights = np.empty(longest, np.int64), np.empty(longest, f32)
    scores, query, summed = np.empty(longest, f32), np.empty(dim, f32), np.empty(dim, f32)
    for task in range(kv_heads * len(rows) - 1, -1, -1):
        kv_head, r = task // len(rows), task % len(rows)
        if (rows[r, TABLE] + kv_head) % parts != part:  # A sequence's rows share gradients.
            continue
        split, count = _list_slots(rows[r], tables[rows[r, TABLE]], page, True, slots)
        seen, weighed, keys = slots[:count], weights[:count], cache[0, kv_head]
        for head in range(kv_head * group, (kv_head + 1) * group):
            bias, incoming = openness[r, head], grad[r, head]
            _weigh(qkv[r, head], rope, rows[r], bias, seen, split, keys, query, weighed)
            scores[:count] = 0
            gather_dots(incoming, seen, cache[1, kv_head], scores)
            mean = f32(0)
            for i in range(count):
                mean += weighed[i] * scores[i]
            for i in range(count):
                scores[i] = weighed[i] * (scores[i] - mean)
            openness_grad[r, head] = scores[:split].sum()

            for i in range(count - 1, split - 1, -1):
                if seen[i] < first_own:
                    break
                key = qkv_grad[seen[i] - first_own, heads + kv_head]
                value = qkv_grad[seen[i] - first_own, heads + kv_heads + kv_head]
                score, weight = scores[i], weighed[i]
                for j in range(dim):
                    key[j] += score * query[j]
                    value[j] += weight * incoming[j]
            for low, high, column in ((0, split, AFTER), (split, count, POSITION)):
                gather_sum(scores[low:high], seen[low:high], keys, summed)
                _rotate(summed, rope[rows[r, column]], f32(-1), scale, query)
                for j in range(dim):
                    qkv_grad[r, head, j] += query[j]
        # Rows run backwards, so every row that sees this key has added its share.
        key = qkv_grad[r, heads + kv_head]
        _rotate(key, rope[rows[r, POSITION]], f32(-1), f32(1), key)
