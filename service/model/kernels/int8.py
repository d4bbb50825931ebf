"""int8 matrix products on the CPU, fused with the steps on either side of them.

Weights have one scale per output. Activations have one per token and group of 64 inputs, so an
outlier costs only its own group's precision, and no token's result depends on another's.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from service.model.kernels.jit import Array, exp, f32, kernel, peak
from service.model.kernels.tiles import BLOCK, GROUP, NARROW, OFFSETS, SPREAD_BYTES, expand, tile
from service.model.kernels.vectors import PANEL, TILE_ROWS

_ROW_BLOCK = 128  # Rows whose codes stay in the L2 cache while the weights stream past.


def pack(codes: Tensor) -> Tensor:
    """Lay int8 `codes` [outputs, inputs] out as `tile` reads them, shifted to unsigned."""
    outputs, inputs = codes.shape
    padded = F.pad(codes, (0, -inputs % GROUP, 0, -outputs % PANEL)).contiguous()
    quads = padded.view(torch.uint8).bitwise_xor(128).view(torch.int32)
    panels = quads.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
    return panels.view(torch.uint8).unflatten(2, (PANEL, 4))


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The int8 codes in the result of `pack` or `int5.pack`."""
    if packed.ndim == 3:
        packed = torch.from_numpy(_expand_all(packed.numpy()))
    rows = packed.transpose(1, 2).flatten(2).flatten(0, 1)
    return rows.bitwise_xor(128).view(torch.int8)[:outputs, :inputs]


@kernel()
def _expand_all(weights: Array) -> Array:
    out = np.empty((len(weights), weights.shape[1] * BLOCK // 4, PANEL, 4), np.uint8)
    for panel in range(len(weights)):
        expand(weights, out[panel : panel + 1], panel)
    return out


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
    else:
        squares = f32(0)
        for i in range(width):
            squares += x[i] * x[i]
            row[i] = x[i]
        if eps >= 0:
            factor = f32(1) / np.sqrt(squares / f32(width) + f32(eps))
    for i in range(gain.size):
        row[i] *= gain[i]

    for group in range(scales.size):
        values, rounded = row[group * GROUP :], codes[group * GROUP :]
        largest = peak(values, GROUP)
        inverse = f32(127) / largest if largest > f32(1e-30) else f32(0)
        for i in range(GROUP):
            rounded[i] = np.int32(np.rint(values[i] * inverse))
        scales[group], offsets[group, 0] = largest * factor / f32(127), 0
        for block in range(GROUP // BLOCK):
            total, upper = np.int32(0), np.int32(0)
            for i in range(BLOCK):
                code = np.int32(rounded[block * BLOCK + i])
                total, upper = np.int32(total + code), np.int32(upper + (code if i & 2 else 0))
            offsets[group, 0] -= 128 * total
            offsets[group, 1 + block] = (16 * (upper - total) & 0xFFFF) | (-16 * upper << 16)


@kernel()
def _spread_panel(inputs: int) -> Array:
    return np.empty((1, inputs // BLOCK * SPREAD_BYTES), np.uint8)


@kernel()
def _int8_panel(inputs: int) -> Array:
    return np.empty((1, inputs // 4, PANEL, 4), np.uint8)


_scratch = _spread_panel if NARROW else _int8_panel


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
    reused = weights.ndim == 3 and rows > TILE_ROWS  # Then a panel is rebuilt once, in the cache.
    scratch = _scratch(reused * codes.shape[1])
    for block in range(0, rows, _ROW_BLOCK):
        for panel in range(first, last):
            if reused:
                expand(weights, scratch, panel)
            start = np.uint64(panel * PANEL)
            count = np.uint64(min(PANEL, outputs - panel * PANEL))
            for row in range(block, min(block + _ROW_BLOCK, rows), TILE_ROWS):
                if reused:
                    tile(codes, scales, offsets, scratch, sums, row, 0)
                else:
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
    """out = residual + (f(x) * gain) @ weights.T, where f is SwiGLU, an RMS norm, or nothing.

    An empty `gain` or `residual` is left out, and so is the norm if `eps` is negative.
    """
    rows, panels = x.shape[0], weights.shape[0]
    width = weights.shape[1] * (BLOCK if weights.ndim == 3 else 4)
    codes = np.empty((rows, width), np.int8)
    scales = np.empty((rows, width // GROUP), f32)
    offsets = np.empty((rows, width // GROUP, OFFSETS), np.int32)
    if rows <= TILE_ROWS:
        for r in range(rows):
            _quantize_row(x[r], gain, eps, swiglu, codes[r], scales[r], offsets[r])
    else:
        for r in prange(rows):
            _quantize_row(x[r], gain, eps, swiglu, codes[r], scales[r], offsets[r])
    for part in prange(threads):
        first, last = panels * part // threads, panels * (part + 1) // threads
        _multiply_panels(codes, scales, offsets, weights, weight_scales, residual, out, first, last)
