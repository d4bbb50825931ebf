"""int8 matrix products on the CPU, fused with the steps on either side of them.

Weights have one scale per output. Activations have one per token and group of 64 inputs, so an
outlier costs only its own group's precision, and no token's result depends on another's.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from service.model.kernels.intrinsics import (
    GROUP,
    PANEL,
    TILE_ROWS,
    float_from_bits,
    larger_magnitude,
    tile,
)
from service.model.kernels.jit import Array, exp, f32, kernel

_ROW_BLOCK = 128  # Rows whose codes stay in the L2 cache while the weights stream past.


def pack(codes: Tensor) -> Tensor:
    """Lay int8 `codes` [outputs, inputs] out as `tile` reads them, shifted to unsigned."""
    outputs, inputs = codes.shape
    padded = F.pad(codes, (0, -inputs % GROUP, 0, -outputs % PANEL)).contiguous()
    quads = padded.view(torch.uint8).bitwise_xor(128).view(torch.int32)
    panels = quads.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
    return panels.view(torch.uint8).unflatten(2, (PANEL, 4))


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The inverse of `pack`."""
    rows = packed.transpose(1, 2).flatten(2).flatten(0, 1)
    return rows.bitwise_xor(128).view(torch.int8)[:outputs, :inputs]


@kernel()
def _quantize_row(
    x: Array, gain: Array, eps: float, swiglu: bool, codes: Array, scales: Array, offsets: Array
) -> None:
    width = x.size // 2 if swiglu else x.size
    row = np.zeros(codes.size, f32)
    factor = f32(1)
    if swiglu:
        up = x[width:]
        for i in range(width):
            row[i] = x[i] / (f32(1) + exp(-x[i])) * up[i]
    elif gain.size:
        squares = f32(0)
        for i in range(width):
            squares += x[i] * x[i]
            row[i] = x[i] * gain[i]
        factor = f32(1) / np.sqrt(squares / f32(width) + f32(eps))
    else:
        for i in range(width):
            row[i] = x[i]

    for group in range(scales.size):
        values, rounded = row[group * GROUP :], codes[group * GROUP :]
        bits = np.int32(0)
        for i in range(GROUP):
            bits = larger_magnitude(bits, values[i])
        peak = float_from_bits(bits)
        inverse = f32(127) / peak if peak > f32(1e-30) else f32(0)
        total = np.int32(0)
        for i in range(GROUP):
            code = np.int32(np.rint(values[i] * inverse))
            rounded[i] = code
            total = np.int32(total + code)
        scales[group] = peak * factor / f32(127)
        offsets[group] = -128 * total  # Cancels the weights' shift to unsigned.


@kernel()
def _multiply_panels(
    codes: Array,
    scales: Array,
    offsets: Array,
    weights: Array,
    weight_scales: Array,
    residual: Array,
    out: Array,
    first: int,
    last: int,
) -> None:
    rows, outputs = out.shape
    sums = np.empty((TILE_ROWS, PANEL), f32)
    for block in range(0, rows, _ROW_BLOCK):
        for panel in range(first, last):
            start = np.uint64(panel * PANEL)
            count = np.uint64(min(PANEL, outputs - panel * PANEL))
            for row in range(block, min(block + _ROW_BLOCK, rows), TILE_ROWS):
                tile(codes, scales, offsets, weights, sums, row, panel)
                for r in range(min(TILE_ROWS, rows - row)):
                    for i in range(count):
                        out[row + r, start + i] = sums[r, i] * weight_scales[start + i]
                    if residual.size:
                        for i in range(count):
                            out[row + r, start + i] += residual[row + r, start + i]


@kernel(parallel=True)
def project(
    x: Array,
    gain: Array,
    eps: float,
    swiglu: bool,
    weights: Array,
    weight_scales: Array,
    residual: Array,
    out: Array,
    threads: int,
) -> None:
    """out = residual + f(x) @ weights.T, where f is SwiGLU, an RMS norm with `gain`, or nothing.

    An empty `gain` or `residual` is left out.
    """
    rows, panels, width = x.shape[0], weights.shape[0], 4 * weights.shape[1]
    codes = np.empty((rows, width), np.int8)
    scales = np.empty((rows, width // GROUP), f32)
    offsets = np.empty((rows, width // GROUP), np.int32)
    if rows <= TILE_ROWS:
        for r in range(rows):
            _quantize_row(x[r], gain, eps, swiglu, codes[r], scales[r], offsets[r])
    else:
        for r in prange(rows):
            _quantize_row(x[r], gain, eps, swiglu, codes[r], scales[r], offsets[r])
    for part in prange(threads):
        first, last = panels * part // threads, panels * (part + 1) // threads
        _multiply_panels(codes, scales, offsets, weights, weight_scales, residual, out, first, last)
