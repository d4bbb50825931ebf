"""Paged attention in Triton. `attention.attend_densely` defines the result and the arguments."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from service.model import attention
from service.model.attention import LONG_TILE, SHORT_RUN, Places
from service.model.kernels.launch import (
    counters,
    is_last,
    overlapping,
    prefetch,
    processors,
    wait_for_inputs,
)

SLOT, POSITION, TABLE, FIRST, END, AFTER = map(tl.constexpr, attention.COLUMNS)
LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_PARTS = tl.constexpr(8)


def attend(
    qkv: Tensor, rope: Tensor, places: Places, cache: Tensor, openness: Tensor | None
) -> Tensor:
    """Store every row's key and value in `cache`, and then attend."""
    (rows, all_heads, dim), kv_heads, device = qkv.shape, cache.shape[1], qkv.device
    heads, options = all_heads - 2 * kv_heads, overlapping(device)
    shape = heads, kv_heads, dim, max(triton.next_power_of_2(dim), 16)
    shared = qkv, rope, places.rows, cache, cache.stride(1)
    _store[rows, triton.cdiv(kv_heads, 8)](*shared, *shape, **options)

    out = qkv.new_empty(rows, heads, dim)
    opened = (0, 0) if openness is None else (len(openness), openness.stride(0))
    for tiles, height in ((places.short_tiles, SHORT_RUN), (places.long_tiles, LONG_TILE)):
        if not len(tiles):
            continue
        # With few sequences, each one's keys are shared out so that the whole GPU reads them.
        short, programs = height == SHORT_RUN, len(tiles) * kv_heads
        span, stages, waves = (128, 2, 2) if short else (64, 3, 0)
        span = span if qkv.itemsize * dim <= 256 else 32  # Shared memory must hold them.
        parts = max(min(waves * processors(device) // programs, _MOST_PARTS.value), 1)
        grid = len(tiles) * heads // kv_heads, kv_heads, parts
        size = math.prod(grid), height, shape[3] + 16
        partial = qkv.new_empty(size, dtype=torch.float32) if parts > 1 else None
        _attend[grid](
            *shared, places.tables, places.tables.stride(0), tiles, openness, *opened, out, partial,
            counters(device), dim**-0.5, *shape, places.page_size, height, span,
            num_stages=stages, **options,
        )  # fmt: skip
    return out


@triton.jit
def _rotated(
    heads: tl.tensor, angles: tl.tensor, used: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """RoPE of the heads that `heads` [count, 1] points at, in float32."""
    i = tl.arange(0, WIDTH)[None, :]
    mask = used & (i < DIM)
    own = tl.load(heads + i, mask=mask, other=0.0).to(tl.float32)
    other = tl.load(heads + (i + DIM // 2) % DIM, mask=mask, other=0.0).to(tl.float32)
    cos, sin = tl.load(angles + i % (DIM // 2)), tl.load(angles + DIM // 2 + i % (DIM // 2))
    return own * cos + tl.where(i < DIM // 2, -other, other) * sin


@triton.jit
def _store(
    qkv: tl.tensor,
    rope: tl.tensor,
    places: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    head = (tl.program_id(1) * 8 + tl.arange(0, 8)[:, None]).to(tl.int64)
    used = (head < KV_HEADS) & (i < DIM)
    if OVERLAP:  # Attention can fetch old keys while the new ones are being projected.
        gdc_launch_dependents()
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS + head) * DIM
    angles = rope + tl.load(places + row * 6 + POSITION) * DIM
    target = cache + head * head_stride + tl.load(places + row * 6 + SLOT) * DIM + i
    wait_for_inputs(OVERLAP)
    values = tl.load(source + KV_HEADS * DIM + i, mask=used)
    tl.store(target, _rotated(source, angles, head < KV_HEADS, DIM, WIDTH), mask=used)
    tl.store(target + KV_HEADS * head_stride.to(tl.int64), values, mask=used)


@triton.jit
def _fetch(
    bounds: tl.tuple,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """The first positions within `bounds`."""
    if bounds[0] < bounds[1]:
        tokens = tl.minimum(bounds[0] + tl.arange(0, 128), bounds[1] - 1)
        slots = tl.load(table + tokens // PAGE) * PAGE + tokens % PAGE
        for line in tl.static_range(0, DIM, 64):
            prefetch(keys + slots * DIM + line)
            prefetch(values + slots * DIM + line)


@triton.jit
def _scan(
    state: tl.tuple,
    query: tl.tensor,
    bias: tl.tensor,
    last_seen: tl.tensor,
    bounds: tl.tuple,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take the table's positions within `bounds` into a running softmax, in base 2."""
    start, stop = bounds
    peak, total, result = state
    i = tl.arange(0, query.shape[1])[None, :]
    for first in range(start, stop, SPAN):
        tokens = first + tl.arange(0, SPAN)
        pages = tl.load(table + tokens // PAGE, mask=tokens < stop, other=0)
        at, used = (
            (pages * PAGE + tokens % PAGE)[:, None] * DIM + i,
            (tokens < stop)[:, None] & (i < DIM),
        )
        k, v = tl.load(keys + at, mask=used, other=0.0), tl.load(values + at, mask=used, other=0.0)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee") + bias[:, None]
        scores = tl.where(
            tokens[None, :] <= tl.minimum(last_seen, stop - 1)[:, None], scores, -float("inf")
        )
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total, peak = total * fade + tl.sum(weights, axis=1), higher
        result = tl.dot(weights.to(v.dtype), v, result * fade[:, None], input_precision="ieee")
    return peak, total, result


@triton.jit(
    do_not_specialize=["table_stride", "opened_rows", "openness_stride"],
    do_not_specialize_on_alignment=["openness"],
)
def _attend(
    qkv: tl.tensor,
    rope: tl.tensor,
    places: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    tiles: tl.tensor,
    openness: tl.tensor,
    opened_rows: tl.tensor,
    openness_stride: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    counter: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes HEIGHT of a tile's queries for one KV head, and one part of their keys."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tl.program_id(0) // GROUP, tl.program_id(1).to(tl.int64)
    part, parts = tl.program_id(2), tl.num_programs(2)
    lane, i = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :]
    top, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if tl.program_id(0) % GROUP * HEIGHT >= count * GROUP:
        wait_for_inputs(OVERLAP)
        return
    index = tl.program_id(0) % GROUP * HEIGHT + lane
    step, head, used = (
        tl.minimum(index // GROUP, count - 1),
        kv_head * GROUP + index % GROUP,
        index < count * GROUP,
    )
    row, place = top + step, places + top * 6
    source = (qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None]
    table = tables + tl.load(place + TABLE) * table_stride
    keys, values = cache + kv_head * head_stride, cache + (KV_HEADS + kv_head) * head_stride
    first, end = tl.load(place + FIRST).to(tl.int32), tl.load(place + END).to(tl.int32)
    positions = (tl.load(place + POSITION) + step).to(tl.int32)
    own_table, length = table + tl.cdiv(end, PAGE), tl.max(positions) + 1

    spans = 0  # Of the instruction; the sequence's own follow them.
    if openness is not None:
        spans = tl.where(top < opened_rows, tl.cdiv(end - first, SPAN), 0)
    all_spans = spans + tl.cdiv(length, SPAN)
    low, high = all_spans * part // parts, all_spans * (part + 1) // parts
    own = tl.maximum(low - spans, 0) * SPAN, tl.minimum((high - spans) * SPAN, length)
    read = first + low * SPAN, tl.minimum(first + tl.minimum(high, spans) * SPAN, end)
    if OVERLAP and partial is not None:
        _fetch(read, table, keys, values, DIM, PAGE)
        _fetch(own, own_table, keys, values, DIM, PAGE)
    wait_for_inputs(OVERLAP)
    zeros = tl.zeros([HEIGHT], tl.float32)
    state = zeros - 1e30, zeros, tl.zeros([HEIGHT, WIDTH], tl.float32)
    if openness is not None:  # noqa: SIM102 (it is decided at compile time)
        if low < spans:
            angles = rope + tl.load(places + row * 6 + AFTER)[:, None] * DIM
            query = (_rotated(source, angles, used[:, None], DIM, WIDTH) * (scale * LOG2_E)).to(
                qkv.dtype.element_ty
            )
            bias = tl.load(openness + row * openness_stride + head).to(tl.float32) * LOG2_E
            seen = positions * 0 + end
            state = _scan(state, query, bias, seen, read, table, keys, values, DIM, PAGE, SPAN)
    angles = rope + positions[:, None] * DIM
    query = (_rotated(source, angles, used[:, None], DIM, WIDTH) * (scale * LOG2_E)).to(
        qkv.dtype.element_ty
    )
    peak, total, result = _scan(
        state, query, zeros, positions, own, own_table, keys, values, DIM, PAGE, SPAN
    )

    last = True
    if partial is not None:
        task = tl.program_id(0) * KV_HEADS + kv_head
        saved = partial + (task * parts * HEIGHT + lane) * (WIDTH + 16)
        mine = saved + part * HEIGHT * (WIDTH + 16)
        tl.store(mine[:, None] + i, result, mask=used[:, None])
        tl.store(mine + WIDTH, peak, mask=used)
        tl.store(mine + WIDTH + 1, total, mask=used)
        last = is_last(counter + task, parts)
    if last:
        if partial is not None:
            peak, total, result = zeros - 1e30, zeros, tl.zeros([HEIGHT, WIDTH], tl.float32)
            for other in tl.static_range(_MOST_PARTS):
                theirs, held = (
                    saved + other * HEIGHT * (WIDTH + 16),
                    tl.where(other < parts, index, count * GROUP) < count * GROUP,
                )
                their_peak = tl.load(theirs + WIDTH, mask=held, other=-1e30, cache_modifier=".cg")
                their_total = tl.load(
                    theirs + WIDTH + 1, mask=held, other=0.0, cache_modifier=".cg"
                )
                their_result = tl.load(
                    theirs[:, None] + i, mask=held[:, None], other=0.0, cache_modifier=".cg"
                )
                higher = tl.maximum(peak, their_peak)
                fade, weight = tl.exp2(peak - higher), tl.exp2(their_peak - higher)
                result = result * fade[:, None] + their_result * weight[:, None]
                peak, total = higher, total * fade + their_total * weight
        target = out + (row * HEADS + head)[:, None] * DIM + i
        tl.store(target, result / tl.maximum(total, 1e-30)[:, None], mask=used[:, None] & (i < DIM))
