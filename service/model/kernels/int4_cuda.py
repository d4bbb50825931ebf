"""Products with 4-bit weights in Triton: one kernel for a single row, and one for a few more.

The launch settings were chosen on an H100.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from service.model.kernels.int4 import BLOCK
from service.model.kernels.launch import (
    counters,
    is_last,
    overlapping,
    prefetch,
    processors,
    wait_for_inputs,
)

MOST_ROWS = 256
"""Beyond this, expanding the weights once for cuBLAS is faster."""


def project(
    x: Tensor,
    gain: Tensor,
    eps: float | None,
    swiglu: bool,
    codes: Tensor,
    scales: Tensor,
    residual: Tensor | None,
) -> Tensor:
    """residual + (f(x) * gain) @ weights.T; f is SwiGLU, an RMS norm given `eps`, or nothing."""
    rows, outputs, inputs = len(x), len(codes), x.shape[1] // (1 + swiglu)
    x, options = x.contiguous(), overlapping(x.device)
    fused = rows == 1 and not swiglu
    if not fused:
        source, x = x, x.new_empty(rows, inputs)
        width, warps = (1024, 4) if eps is None else (triton.next_power_of_2(inputs), 8)
        grid = rows, triton.cdiv(inputs, width)
        _prepare[grid](source, gain, x, eps, swiglu, inputs, width, num_warps=warps, **options)
    if rows > MOST_ROWS:
        weight = expand(codes, scales, inputs).T
        return x @ weight if residual is None else torch.addmm(residual, x, weight)

    out, blocks = x.new_empty(rows, outputs), triton.cdiv(inputs, BLOCK)
    sizes = outputs, inputs, blocks
    if rows == 1:
        # As many programs as fit at once, given the registers that their inputs take.
        each, warps, waves = (2, 2, 8) if blocks <= 16 else (2, 4, 3)
        programs = min(triton.cdiv(outputs, each), waves * processors(x.device))
        _one_row[programs,](
            x, gain if fused else None, codes.view(torch.int32), scales, residual, out, eps,
            *sizes, each, 32 * warps, num_warps=warps, num_stages=1, **options,
        )  # fmt: skip
        return out
    height = min(max(triton.next_power_of_2(rows), 16), 64)
    each, waves = (128, 4) if height == 16 else (64, 3)
    tiles = triton.cdiv(outputs, each), triton.cdiv(rows, height)
    parts = max(min(int(waves * processors(x.device)) // (tiles[0] * tiles[1]), blocks // 2), 1)
    partial = x.new_empty(parts, rows, outputs, dtype=torch.float32) if parts > 1 else None
    _rows[(*tiles, parts)](
        x, codes, scales, residual, out, partial, counters(x.device), rows, *sizes, each, height,
        num_stages=2, **options,
    )  # fmt: skip
    return out


def expand(codes: Tensor, scales: Tensor, inputs: int) -> Tensor:
    """The same as `int4.dequantize`."""
    out, blocks = scales.new_empty(len(codes), inputs), triton.cdiv(inputs, BLOCK)
    _expand[blocks, triton.cdiv(len(codes), 32)](codes, scales, out, len(codes), inputs, blocks)
    return out


@triton.jit
def _prepare(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SWIGLU: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    used = i < INPUTS
    gains, source = tl.load(gain + i, mask=used), x + row * (INPUTS + SWIGLU * INPUTS) + i
    wait_for_inputs(OVERLAP)
    values = tl.load(source, mask=used, other=0.0).to(tl.float32)
    if SWIGLU:
        values *= tl.sigmoid(values) * tl.load(source + INPUTS, mask=used)
    if eps is not None:
        values *= tl.rsqrt(tl.sum(values * values) / INPUTS + eps)
    tl.store(out + row * INPUTS + i, values * gains, mask=used)


@triton.jit
def _one_row(
    x: tl.tensor,
    gain: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    EACH: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each thread keeps its inputs in registers, and takes 16 bytes of EACH outputs at a time. A
    masked nibble, read as a float, is subnormal, so a weight costs one AND and one multiply-add."""
    first, stride = tl.program_id(0) * EACH, tl.num_programs(0) * EACH
    if OVERLAP:
        _fetch(words, scales, first, OUTPUTS, BLOCKS, EACH, THREADS)
    wait_for_inputs(OVERLAP)
    four, squares = tl.arange(0, 4)[None, None, :], tl.zeros([THREADS, 1], tl.float32)
    inputs = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, BLOCKS * 8, THREADS):
        piece = start + tl.arange(0, THREADS)[:, None, None]
        for plane in tl.static_range(4):
            at = piece // 8 * 128 + plane * 32 + piece % 8 * 4 + four
            even, odd = _pairs(x, at, at < INPUTS // 2)
            if gain is not None:
                squares += tl.sum(even * even + odd * odd, axis=2)
                gains = _pairs(gain, at, at < INPUTS // 2)
                even, odd = even * gains[0], odd * gains[1]
            shift = tl.sum(even + odd, axis=2) * 2.0**-49
            inputs += (even * 2.0 ** (100 - 4 * plane), odd * 2.0 ** (100 - 4 * plane), shift)
    factor = 2.0**49
    if eps is not None:
        factor *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)

    for top in range(first, OUTPUTS, stride):
        if OVERLAP:
            _fetch(words, scales, top + stride, OUTPUTS, BLOCKS, EACH, THREADS)
        n = top + tl.arange(0, EACH)
        row, total = (
            tl.minimum(n, OUTPUTS - 1)[None, :, None],
            tl.zeros([THREADS, EACH], tl.float32),
        )
        for turn in tl.static_range(len(inputs) // 12):
            own = turn * THREADS + tl.arange(0, THREADS)[:, None, None]
            low = tl.load(
                words + (row * BLOCKS * 8 + own) * 4 + four,
                mask=own < BLOCKS * 8,
                eviction_policy="evict_first",
            )
            fits = _pairs(scales, (row * BLOCKS + own // 8) * 4 + four, own < BLOCKS * 8)
            high = low >> 16
            for plane in tl.static_range(4):
                a = (low & (15 << 4 * plane)).to(tl.float32, bitcast=True)
                b = (high & (15 << 4 * plane)).to(tl.float32, bitcast=True)
                dot = tl.zeros([THREADS, EACH], tl.float32)
                for word in tl.static_range(4):
                    dot += _column(a, word) * _column(inputs[12 * turn + 3 * plane], word)
                    dot += _column(b, word) * _column(inputs[12 * turn + 3 * plane + 1], word)
                total += dot * _column(fits[0], plane)
                total += inputs[12 * turn + 3 * plane + 2] * _column(fits[1], plane)
        result = tl.sum(total, axis=0) * factor
        if residual is not None:
            result += tl.load(residual + n, mask=n < OUTPUTS)
        tl.store(out + n, result, mask=n < OUTPUTS)


@triton.jit
def _fetch(
    words: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    EACH: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Of EACH outputs from `top` on. A block's codes are one line of the cache."""
    if top + EACH <= OUTPUTS:
        for start in tl.static_range(0, EACH * BLOCKS, THREADS):
            block = top * BLOCKS + tl.minimum(start + tl.arange(0, THREADS), EACH * BLOCKS - 1)
            prefetch(words + block * 32)
            prefetch(scales + block * 8)


@triton.jit
def _pairs(base: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two 16-bit floats in each word at `index`, in float32."""
    word = tl.load(base.to(tl.pointer_type(tl.int32)) + index, mask=mask, other=0)
    if base.dtype.element_ty == tl.bfloat16:
        low, high = (
            (word << 16).to(tl.float32, bitcast=True),
            (word & -65536).to(tl.float32, bitcast=True),
        )
    else:
        low = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _column(x: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """x[:, :, INDEX] of four."""
    halves = tl.split(tl.reshape(x, [x.shape[0], x.shape[1], 2, 2]))
    return tl.split(halves[INDEX % 2])[INDEX // 2]


@triton.jit
def _weights(codes: tl.tensor, fits: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """One group's weights for each output. `fits` points at each one's step and offset."""
    word = tl.load(fits.to(tl.pointer_type(tl.int32)) + PLANE)[:, None]
    if fits.dtype.element_ty == tl.bfloat16:
        # Two at a time: 0x4300 | code is 128 + code.
        weights = tl.inline_asm_elementwise(
            """{
            .reg .b32 level, step, offset, one, base;
            mov.b32 one, 0x3F803F80;
            mov.b32 base, 0xC300C300;
            shr.b32 level, $1, $4;
            lop3.b32 level, level, 0x000F000F, 0x43004300, 0xEA;
            fma.rn.bf16x2 level, level, one, base;
            prmt.b32 step, $2, $3, 0x5410;
            prmt.b32 offset, $2, $3, 0x7632;
            fma.rn.bf16x2 $0, level, step, offset;
            }""",
            "=r,r,r,r,r,r",
            [codes, word, tl.full([1, 1], 4 * PLANE, tl.int32)],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        step = word.to(tl.int16).to(tl.float16, bitcast=True)
        offset = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True)
        weights = ((codes >> 4 * PLANE & 15).to(tl.float32) * step + offset).to(tl.float16)
    return weights


@triton.jit(do_not_specialize=["rows"])
def _rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    EACH: tl.constexpr,
    HEIGHT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The weights are the left operand, which the tensor cores read from registers."""
    n = tl.program_id(0) * EACH + tl.arange(0, EACH)
    m = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    part, parts, i = tl.program_id(2), tl.num_programs(2), tl.arange(0, 64)
    first, inputs = (
        tl.minimum(n, OUTPUTS - 1) * BLOCKS,
        x + tl.minimum(m, rows - 1)[None, :] * INPUTS,
    )
    total = tl.zeros([EACH, HEIGHT], tl.float32)
    wait_for_inputs(OVERLAP)
    for block in range(BLOCKS * part // parts, BLOCKS * (part + 1) // parts):
        packed = tl.load(codes + (first + block)[:, None] * 64 + i[None, :])
        for plane in tl.static_range(4):
            k = block * 256 + plane * 64 + i[:, None]
            values = (
                tl.load(inputs + k)
                if INPUTS % 256 == 0
                else tl.load(inputs + k, mask=k < INPUTS, other=0.0)
            )
            total = tl.dot(_weights(packed, scales + (first + block) * 8, plane), values, total)

    at, used = m[None, :] * OUTPUTS + n[:, None], (m < rows)[None, :] & (n < OUTPUTS)[:, None]
    last = True
    if partial is not None:
        tl.store(partial + part * rows * OUTPUTS + at, total, mask=used)
        last = is_last(counter + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), parts)
    if last:
        if partial is not None:
            total = tl.zeros([EACH, HEIGHT], tl.float32)
            for other in range(parts):
                total += tl.load(
                    partial + other * rows * OUTPUTS + at, mask=used, cache_modifier=".cg"
                )
        if residual is not None:
            total += tl.load(residual + at, mask=used)
        tl.store(out + at, total, mask=used)


@triton.jit
def _expand(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block, n, i = tl.program_id(0), tl.program_id(1) * 32 + tl.arange(0, 32), tl.arange(0, 64)
    first = tl.minimum(n, OUTPUTS - 1) * BLOCKS + block
    packed = tl.load(codes + first[:, None] * 64 + i[None, :])
    for plane in tl.static_range(4):
        k = block * 256 + plane * 64 + i[None, :]
        used = (n < OUTPUTS)[:, None] & (k < INPUTS)
        tl.store(
            out + n[:, None].to(tl.int64) * INPUTS + k,
            _weights(packed, scales + first * 8, plane),
            mask=used,
        )
