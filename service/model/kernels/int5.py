"""Rounds weights to a 5-bit code times a step of 1 to 8, which BLOCK inputs share.

The products are int8 weights that take a third fewer bytes to read; `int8.project` multiplies by
them. Each panel's block is four planes of low nibbles, a plane of top bits, and each output's step.
"""

import numpy as np
from numba import prange
from torch import Tensor

from service.model.kernels.jit import Array, f32, kernel, peak, threads
from service.model.kernels.tiles import BLOCK, BLOCK_BYTES, GROUP
from service.model.kernels.vectors import PANEL

_REACH = 15.5


def pack(weight: Tensor, sizes: Tensor) -> tuple[Array, Array]:
    """`weight` [outputs, inputs] over each input's size, packed; and each output's scale."""
    outputs, inputs = weight.shape
    shape = -(-outputs // PANEL), -(-inputs // GROUP) * GROUP // BLOCK, BLOCK_BYTES
    packed, scales = np.zeros(shape, np.uint8), np.empty(outputs, f32)
    threads()
    _pack(weight.contiguous().numpy(), sizes.numpy(), packed, scales)
    return packed, scales


@kernel(parallel=True)
def _pack(weight: Array, sizes: Array, packed: Array, scales: Array) -> None:
    for output in prange(len(weight)):
        panel, lane = divmod(np.int64(output), PANEL)
        scales[output] = _pack_row(weight[output], sizes, packed[panel], lane)


@kernel()
def _pack_row(weights: Array, sizes: Array, panel: Array, lane: int) -> np.float32:
    row, codes = np.zeros(len(panel) * BLOCK, f32), np.empty(BLOCK, np.uint8)
    for i in range(weights.size):
        row[i] = weights[i] / sizes[i]
    scale = max(peak(row, row.size), f32(1e-30)) / f32(8 * _REACH)
    quads, planes = codes.view(np.uint32), panel.view(np.uint32)
    for block in range(len(panel)):
        values = row[block * BLOCK : (block + 1) * BLOCK]
        step = min(max(np.ceil(peak(values, BLOCK) / scale / f32(_REACH)), f32(1)), f32(8))
        inverse = f32(1) / (step * scale)
        for i in range(BLOCK):
            codes[i] = np.int32(np.minimum(np.maximum(np.rint(values[i] * inverse), -16), 15)) + 16
        top = 0
        for quad in range(8):
            planes[block, quad // 2 * PANEL + lane] |= (quads[quad] & 0x0F0F0F0F) << quad % 2 * 4
            top |= (quads[quad] >> 4 & 0x01010101) << quad
        planes[block, 4 * PANEL + lane], panel[block, 20 * PANEL + lane] = top, step
    return scale
