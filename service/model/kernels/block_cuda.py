"""A `deep` gate's block for a few rows, in five kernels. `block_cpu` has the same interface."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from service.model.kernels.dense_cuda import dot, project_unit, rows_of
from service.model.kernels.launch import overlapping, wait_for_inputs

_EACH = 16


class Block:
    most_rows = 16

    def __init__(self, block: Any):
        norm, widen, _, narrow = block.mlp
        self._inward = torch.cat([block.q_proj.weight, block.gate_down.weight])
        self._widen = norm.weight, norm.bias, widen.weight, widen.bias
        self._narrow = narrow.weight, narrow.bias
        self._outward = block.o_proj.weight, block.gate_up.weight, *block.volume.parameters()
        self._opener = tuple(block.openness.parameters()) if block.openness else (None, None)
        self._opens = block.openness.out_features if block.openness else 0
        self._sizes = block.config.width, block.config.bottleneck

    def __call__(self, x: Tensor, kv: Tensor, bias: Tensor, owners: Tensor) -> tuple[Tensor, ...]:
        (rows, content), (width, _), options = x.shape, self._sizes, overlapping(x.device)
        inward, x = project_unit(x, self._inward), x.contiguous()
        read, mixed, hidden = (inward.new_empty(rows, n) for n in (width, width, 2 * width))
        memory = kv, *kv.stride()[:4], bias, bias.stride(0), kv.shape[1], owners
        _read[rows, kv.shape[3]](inward, *memory, read, kv.shape[4], *self._sizes, **options)
        grid = rows, triton.cdiv(2 * width, _EACH)
        _widen[grid](inward, read, *self._widen, hidden, _EACH, *self._sizes, **options)
        _narrow[rows, width // 4](read, hidden, *self._narrow, mixed, 4, width, **options)
        results = torch.empty_like(x), torch.empty_like(x), x.new_empty(rows, self._opens)
        grid = rows, triton.cdiv(max(content, self._opens), _EACH)
        sizes = content, self._opens, _EACH, *self._sizes
        _update[grid](x, inward, mixed, *self._outward, *self._opener, *results, *sizes, **options)
        return results


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return x * (0.5 + 0.5 * tl.erf(x * 0.5**0.5))


@triton.jit(do_not_specialize=["bias_stride", "length"], do_not_specialize_on_alignment=["bias"])
def _read(
    inward: tl.tensor,
    kv: tl.tensor,
    context_stride: tl.tensor,
    row_stride: tl.tensor,
    value_stride: tl.tensor,
    head_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    length: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    NECK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, head, i = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    wait_for_inputs(OVERLAP)
    query = tl.load(inward + row * (WIDTH + NECK + 1) + head * DIM + i) * DIM**-0.5
    owner = tl.load(owners + row)
    peak, total, result = -1e30, 0.0, tl.zeros([DIM], tl.float32)
    for start in range(0, length, 256):
        n = start + tl.arange(0, 256)
        keys = kv + owner * context_stride + head * head_stride + n[:, None] * row_stride + i
        k = tl.load(keys, mask=(n < length)[:, None], other=0.0)
        v = tl.load(keys + value_stride, mask=(n < length)[:, None], other=0.0)
        hidden = tl.load(bias + owner * bias_stride + n, mask=n < length, other=-float("inf"))
        scores = dot(k, query) + hidden
        higher = tl.maximum(peak, tl.max(scores))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        result = result * fade + tl.sum(weights[:, None] * v, axis=0)
        peak, total = higher, total * fade + tl.sum(weights)
    tl.store(out + row * WIDTH + head * DIM + i, result / total)


@triton.jit
def _widen(
    inward: tl.tensor,
    read: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    NECK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, n, i = tl.program_id(0), tl.program_id(1) * EACH + tl.arange(0, EACH), tl.arange(0, WIDTH)
    weights, biases = rows_of(weight, n, 2 * WIDTH, WIDTH), tl.load(bias + n)
    gains, shifts = tl.load(gain + i), tl.load(shift + i)
    wait_for_inputs(OVERLAP)
    x = tl.load(inward + row * (WIDTH + NECK + 1) + i) + tl.load(read + row * WIDTH + i)
    x -= tl.sum(x) / WIDTH
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + 1e-5) * gains + shifts
    tl.store(out + row * 2 * WIDTH + n, _gelu(dot(weights, x) + biases))


@triton.jit
def _narrow(
    read: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, n = tl.program_id(0), tl.program_id(1) * EACH + tl.arange(0, EACH)
    weights, biases = rows_of(weight, n, WIDTH, 2 * WIDTH), tl.load(bias + n)
    wait_for_inputs(OVERLAP)
    x = tl.load(hidden + row * 2 * WIDTH + tl.arange(0, 2 * WIDTH))
    tl.store(out + row * WIDTH + n, tl.load(read + row * WIDTH + n) + dot(weights, x) + biases)


@triton.jit
def _update(
    x: tl.tensor,
    inward: tl.tensor,
    mixed: tl.tensor,
    o_proj: tl.tensor,
    gate_up: tl.tensor,
    loudness: tl.tensor,
    loudness_bias: tl.tensor,
    opener: tl.tensor,
    opener_bias: tl.tensor,
    out: tl.tensor,
    opening: tl.tensor,
    openness: tl.tensor,
    CONTENT: tl.constexpr,
    OPENS: tl.constexpr,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    NECK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, n, i = tl.program_id(0), tl.program_id(1) * EACH + tl.arange(0, EACH), tl.arange(0, WIDTH)
    outward, upward = rows_of(o_proj, n, CONTENT, WIDTH), rows_of(gate_up, n, CONTENT, NECK)
    louder, loud = tl.load(loudness + i), tl.load(loudness_bias).to(tl.float32) + 2
    wait_for_inputs(OVERLAP)
    read, neck = tl.load(mixed + row * WIDTH + i), inward + row * (WIDTH + NECK + 1) + WIDTH
    loud += tl.sum(read * louder)
    volume = tl.minimum(loud, 0.0) - tl.log(1 + tl.exp(-tl.abs(loud)))
    value = tl.sigmoid(dot(upward, _gelu(tl.load(neck + tl.arange(0, NECK))))) * tl.exp(volume)
    at, change = row * CONTENT + n, value * dot(outward, read) * tl.load(neck + NECK)
    tl.store(out + at, tl.load(x + at, mask=n < CONTENT) + change, mask=n < CONTENT)
    tl.store(opening + at, value, mask=n < CONTENT)
    if opener is not None:
        opened = dot(rows_of(opener, n, OPENS, WIDTH), read) + tl.load(
            opener_bias + n, mask=n < OPENS
        )
        tl.store(openness + row * OPENS + n, opened + volume, mask=n < OPENS)
