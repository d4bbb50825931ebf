"""Paged attention on the CPU. `attention.attend_densely` defines the result and the arguments."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from service.model.attention import AFTER, CLOSED, END, FIRST, POSITION, SLOT, TABLE, Places
from service.model.kernels.gathers import (
    gather_dots,
    gather_product,
    gather_product_transposed,
    gather_sum,
)
from service.model.kernels.jit import Array, exp, f32, kernel, threads
from service.model.kernels.vectors import PANEL, larger

_SHUT = np.empty((0, 0), np.float32)
_KEYS = 64  # Their scores for a panel of queries stay in the L1 cache.


def attend(
    qkv: Tensor, rope: Tensor, places: Places, cache: Tensor, openness: Tensor | None
) -> Tensor:
    """Store every row's key and value in `cache`, and then attend."""
    rows, all_heads, dim = qkv.shape
    out = np.empty((rows, all_heads - 2 * cache.shape[1], dim), np.float32)
    tiles = places.long_tiles.numpy()
    store_and_attend(*_arrays(qkv, rope, places, cache, openness), tiles, out, threads())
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
def store_and_attend(
    qkv: Array,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    tiles: Array,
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
        _attend_part(
            qkv, rope, rows, tables, page, cache, openness, tiles, out, np.int64(part), threads
        )


@kernel()
def _attend_part(
    qkv: Array,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    tiles: Array,
    out: Array,
    part: int,
    parts: int,
) -> None:
    kv_heads, heads, dim = cache.shape[1], out.shape[1], out.shape[2]
    group, longest = heads // kv_heads, (rows[:, END] + rows[:, POSITION]).max() + 1
    slots, weights, query = np.empty(longest, np.int64), np.empty(longest, f32), np.empty(dim, f32)
    alone, turn = np.ones(len(rows), np.bool_), 0
    for kv_head in range(kv_heads):
        for top, count in tiles:
            alone[top : top + count] = False
            for first in range(top * group, (top + count) * group, PANEL):
                turn += 1
                if turn % parts == part:
                    queries = np.minimum(np.arange(first, first + PANEL), (top + count) * group - 1)
                    _attend_panel(
                        qkv, rope, rows, tables, page, cache, openness, kv_head, queries, slots, out
                    )
    single = np.flatnonzero(alone)
    for task in range(part, kv_heads * len(single), parts):
        kv_head, r = task // len(single), single[task % len(single)]
        opened = r < len(openness) and openness[r].max() > CLOSED
        split, count = _list_slots(rows[r], tables[rows[r, TABLE]], page, opened, slots)
        seen, weighed, keys = slots[:count], weights[:count], cache[0, kv_head]
        for head in range(kv_head * group, (kv_head + 1) * group):
            bias = openness[r, head] if opened else f32(0)
            _weigh(qkv[r, head], rope, rows[r], bias, seen, split, keys, query, weighed)
            gather_sum(weighed, seen, cache[1, kv_head], out[r, head])


@kernel()
def _attend_panel(
    qkv: Array,
    rope: Array,
    rows: Array,
    tables: Array,
    page: int,
    cache: Array,
    openness: Array,
    kv_head: int,
    queries: Array,
    slots: Array,
    out: Array,
) -> None:
    """PANEL queries of one sequence, a vector lane each, so that a key is read once for them all.

    A query is numbered by its row and its head within the KV head's group.
    """
    dim, group = out.shape[2], out.shape[1] // cache.shape[1]
    own, heads, last = (
        queries // group,
        kv_head * group + queries % group,
        rows[queries[-1] // group],
    )
    split, count = _list_slots(last, tables[last[TABLE]], page, own[0] < len(openness), slots)
    panel, result = np.empty((dim, PANEL), f32), np.zeros((dim, PANEL), f32)
    scores, query = np.empty((_KEYS, PANEL), f32), np.empty(dim, f32)
    peak, total, higher = np.full(PANEL, -1e30, f32), np.zeros(PANEL, f32), np.empty(PANEL, f32)
    bias, limit = np.empty(PANEL, f32), np.empty(PANEL, np.int32)
    for low, high, column in ((0, split, AFTER), (split, count, POSITION)):
        for lane in range(PANEL if high > low else 0):
            r, head = own[lane], heads[lane]
            _rotate(qkv[r, head], rope[rows[r, column]], f32(1), f32(dim**-0.5), query)
            for i in range(dim):
                panel[i, lane] = query[i]
            bias[lane] = openness[r, head] if column == AFTER else 0
            limit[lane] = split + rows[r, POSITION]
        for start in range(low, high, _KEYS):
            seen = slots[start : min(start + _KEYS, high)]
            for key in range(len(seen)):
                for lane in range(PANEL):
                    scores[key, lane] = (
                        bias[lane] if np.int32(start + key) <= limit[lane] else f32(-1e35)
                    )
            gather_product(cache[0, kv_head], seen, panel, scores)
            for lane in range(PANEL):
                higher[lane] = peak[lane]
            for key in range(len(seen)):
                for lane in range(PANEL):
                    higher[lane] = larger(higher[lane], scores[key, lane])
            for lane in range(PANEL):
                peak[lane] = exp(peak[lane] - higher[lane])
                total[lane] *= peak[lane]
            for i in range(dim):
                for lane in range(PANEL):
                    result[i, lane] *= peak[lane]
            for key in range(len(seen)):
                for lane in range(PANEL):
                    scores[key, lane] = exp(scores[key, lane] - higher[lane])
                    total[lane] += scores[key, lane]
            gather_product_transposed(cache[1, kv_head], seen, scores, result)
            peak, higher = higher, peak
    for lane in range(PANEL):
        target, inverse = out[own[lane], heads[lane]], f32(1) / total[lane]
        for i in range(dim):
            target[i] = result[i, lane] * inverse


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
