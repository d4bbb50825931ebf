"""The paged KV cache's two kernels in Triton. `paged_cpu` documents the interface."""

import triton
import triton.language as tl
from torch import Tensor


def store(qkv: Tensor, rope: Tensor, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
    tokens, all_heads, dim = qkv.shape
    kv_heads = cache.shape[1]
    shape = all_heads - 2 * kv_heads, kv_heads, dim // 2, triton.next_power_of_2(dim // 2)
    _store[tokens, all_heads](qkv, rope, positions, slots, cache, cache.stride(1), *shape)


def attend(
    qkv: Tensor, positions: Tensor, tables: Tensor, page_size: int, cache: Tensor, out: Tensor
) -> None:
    _, heads, dim = out.shape
    shape = heads, cache.shape[1], dim, triton.next_power_of_2(dim), page_size, 64
    strides = tables.stride(0), cache.stride(1)
    _attend[len(tables), heads](qkv, positions, tables, cache, out, *strides, dim**-0.5, *shape)


@triton.jit
def _store(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    i = tl.arange(0, BLOCK)
    used = i < HALF
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + i
    first = tl.load(source, mask=used).to(tl.float32)
    second = tl.load(source + HALF, mask=used).to(tl.float32)
    if head < HEADS + KV_HEADS:
        angle = rope + tl.load(positions + row) * 2 * HALF + i
        cos, sin = tl.load(angle, mask=used), tl.load(angle + HALF, mask=used)
        first, second = first * cos - second * sin, second * cos + first * sin
        tl.store(source, first, mask=used)
        tl.store(source + HALF, second, mask=used)
    if head >= HEADS:  # The cache's key heads are followed by its value heads, as in `qkv`.
        target = cache + (head - HEADS) * head_stride + tl.load(slots + row) * 2 * HALF + i
        tl.store(target, first, mask=used)
        tl.store(target + HALF, second, mask=used)


@triton.jit
def _attend(
    qkv: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    table_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    i = tl.arange(0, BLOCK_DIM)
    query = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + i, mask=i < DIM, other=0.0)
    query = query.to(tl.float32) * scale
    kv_head = head // (HEADS // KV_HEADS)
    keys, values = cache + kv_head * head_stride, cache + (KV_HEADS + kv_head) * head_stride
    length = tl.load(positions + row).to(tl.int32) + 1

    peak = tl.full([1], float("-inf"), tl.float32)
    total, result = tl.zeros([1], tl.float32), tl.zeros([BLOCK_DIM], tl.float32)
    for start in range(0, length, BLOCK_TOKENS):
        tokens = start + tl.arange(0, BLOCK_TOKENS)
        seen = tokens < length
        pages = tl.load(tables + row * table_stride + tokens // PAGE, mask=seen, other=0)
        offsets = (pages * PAGE + tokens % PAGE)[:, None] * DIM + i[None, :]
        used = seen[:, None] & (i < DIM)[None, :]
        k = tl.load(keys + offsets, mask=used, other=0.0).to(tl.float32)
        v = tl.load(values + offsets, mask=used, other=0.0).to(tl.float32)
        scores = tl.where(seen, tl.sum(k * query[None, :], axis=1), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=0))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, axis=0)
        result = result * fade + tl.sum(weights[:, None] * v, axis=0)
        peak = higher
    tl.store(out + (row * HEADS + head) * DIM + i, result / total, mask=i < DIM)
