"""A `deep` gate's block for a few rows, in one call. `gate.CrossAttention` defines the result."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from service.model.kernels.gathers import gather_dots, gather_sum
from service.model.kernels.int8 import project
from service.model.kernels.jit import Array, exp, f32, kernel, threads

_Matrix = tuple[Array, Array]


class Block:
    most_rows = 32

    def __init__(self, block: Any):
        norm, widen, _, narrow = block.mlp
        self._opens = block.openness.out_features if block.openness else 0
        last = block.openness or block.q_proj  # Any matrix will do in place of one that is unused.
        layers = block.q_proj, block.gate_down, block.gate_up, widen, narrow, block.o_proj, last
        self._matrices = tuple(layer.rounded.matrix for layer in layers)
        volume = block.volume.weight[0], block.volume.bias
        vectors = (
            *norm.parameters(),
            widen.bias,
            narrow.bias,
            *volume,
            (block.openness or widen).bias,
        )
        self._vectors = tuple(vector.detach().numpy() for vector in vectors)

    def __call__(self, x: Tensor, kv: Tensor, bias: Tensor, owners: Tensor) -> tuple[Tensor, ...]:
        """The new `x`, the gate's values and the openness. `owners` has each row's context."""
        dim, strides = kv.shape[4], tuple(stride // kv.shape[4] for stride in kv.stride()[:4])
        count = 1 + sum((size - 1) * step for size, step in zip(kv.shape, strides, strict=False))
        memory = kv.as_strided((count, dim), (dim, 1)).numpy(), strides, bias.numpy()
        weights = self._matrices, self._vectors, self._opens
        results = _run(x.contiguous().numpy(), *memory, owners.numpy(), *weights, threads())
        return tuple(map(torch.from_numpy, results))


@kernel()
def _times(x: Array, matrix: _Matrix, eps: float, threads: int) -> Array:
    out = np.empty((len(x), len(matrix[1])), f32)
    project(x, np.empty(0, f32), eps, False, *matrix, np.empty((0, 0), f32), out, threads)
    return out


@kernel()
def _gelu(x: Array) -> Array:
    flat = x.reshape(-1)
    for i in range(flat.size):
        flat[i] *= f32(0.5) + f32(0.5) * math.erf(flat[i] * f32(0.5**0.5))
    return x


@kernel()
def _read_head(query: Array, kv: Array, first: int, strides: Any, bias: Array, out: Array) -> None:
    slots, weights = first + strides[1] * np.arange(bias.size), bias.copy()
    gather_dots(query * f32(query.size**-0.5), slots, kv, weights)
    peak, total = weights.max(), f32(0)
    for i in range(weights.size):
        weights[i] = exp(weights[i] - peak)
        total += weights[i]
    gather_sum(weights / total, slots + strides[2], kv, out)


@kernel(parallel=True)
def _read(query: Array, kv: Array, strides: Any, bias: Array, owners: Array, out: Array) -> None:
    for task in prange(len(query)):
        row, head = divmod(np.int64(task), len(query) // len(owners))
        first = owners[row] * strides[0] + head * strides[3]
        _read_head(query[task], kv, first, strides, bias[owners[row]], out[task])


@kernel()
def _run(
    x: Array,
    kv: Array,
    strides: Any,
    bias: Array,
    owners: Array,
    matrices: Any,
    vectors: Any,
    opens: int,
    threads: int,
) -> tuple[Array, Array, Array]:
    q_proj, gate_down, gate_up, widen, narrow, o_proj, opener = matrices
    gain, shift, widen_bias, narrow_bias, loudness, loudness_bias, opener_bias = vectors
    query = _times(x, q_proj, 1e-6, threads)
    read, dim = np.empty_like(query), kv.shape[1]
    _read(query.reshape(-1, dim), kv, strides, bias, owners, read.reshape(-1, dim))
    for r in range(len(x)):
        mixed = query[r] + read[r]
        mean, spread = f32(mixed.mean()), f32(np.sqrt(mixed.var() + 1e-5))
        for i in range(mixed.size):
            query[r, i] = (mixed[i] - mean) / spread * gain[i] + shift[i]
    hidden = _gelu(_times(query, widen, -1.0, threads) + widen_bias)
    read = read + _times(hidden, narrow, -1.0, threads) + narrow_bias
    opening = _times(_gelu(_times(x, gate_down, 1e-6, threads)), gate_up, -1.0, threads)
    out = _times(read, o_proj, -1.0, threads)
    openness = _times(read, opener, -1.0, threads) if opens else np.empty((len(x), 0), f32)
    for r in range(len(x)):
        loud = (read[r] * loudness).sum() + loudness_bias[0] + 2
        volume = min(loud, 0) - np.log1p(np.exp(-abs(loud)))
        factor, size = f32(np.exp(volume)), f32(np.sqrt((x[r] * x[r]).mean()))
        for i in range(x.shape[1]):
            opening[r, i] = factor / (f32(1) + exp(-opening[r, i]))
            out[r, i] = x[r, i] + opening[r, i] * out[r, i] * size
        for i in range(opens):
            openness[r, i] += opener_bias[i] + volume
    return out, opening, openness
