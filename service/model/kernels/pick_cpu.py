"""Picks a token from each row of logits, on the CPU."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from service.model.kernels.jit import Array, exp, f32, kernel, threads
from service.model.kernels.vectors import larger

_REACH = 26  # No draw lifts a token from further below the best one.


def pick(logits: Tensor, orders: Tensor) -> Tensor:
    """[rows, 2] in float64: the token and its log-probability, which is NaN if a logit is.

    A row of `orders` is a given token or -1; the temperature, where 0 is greedy; a seed; and the
    lowest logit that may be drawn.
    """
    threads()
    out = np.empty((len(logits), 2))
    _pick(logits.contiguous().numpy(), orders.numpy(), out)
    return torch.from_numpy(out)


@kernel(parallel=True)
def _pick(logits: Array, orders: Array, out: Array) -> None:
    for row in prange(len(logits)):
        _pick_row(logits[row], orders[row], out[row])


@kernel()
def _pick_row(logits: Array, order: Array, out: Array) -> None:
    peak, total = logits[0], f32(0)
    for i in range(logits.size):
        peak = larger(peak, logits[i])
    for i in range(logits.size):
        total += exp(logits[i] - peak)
    token, temperature, seed = int(order[0]), order[1], np.uint64(order[2])
    if token < 0 and not temperature:
        token = 0
        while token < logits.size - 1 and logits[token] < peak:
            token += 1
    elif token < 0:
        # A race: each token's time is an exponential draw over its probability. A uniform draw is
        # below the exponential one made from it, so it rules most tokens out without a logarithm.
        floor, sharpness = f32(max(order[3], peak - _REACH * temperature)), f32(1 / temperature)
        bounds = np.empty_like(logits)
        for i in range(logits.size):
            bound = _draw(seed, i) * exp((peak - logits[i]) * sharpness)
            bounds[i] = bound if logits[i] >= floor else f32(np.inf)
        token, best = 0, np.inf
        for i in range(logits.size):
            if bounds[i] < best:
                draw = np.float64(_draw(seed, i))
                time = -np.log1p(-draw) * bounds[i] / draw
                if time < best:
                    token, best = i, time
    out[0], out[1] = token, logits[token] - peak - np.log(total)


@kernel()
def _draw(seed: np.uint64, index: int) -> np.float32:
    """Uniform in (0, 1], by SplitMix64."""
    z = seed * np.uint64(0xD1342543DE82EF95) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (f32(np.int32(z >> np.uint64(33))) + f32(0.5)) * f32(2**-31)
