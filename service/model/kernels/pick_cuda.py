"""Picks a token from each row of logits, in Triton. `pick_cpu` documents the interface."""

import triton
import triton.language as tl
from torch import Tensor


def pick(logits: Tensor, orders: Tensor) -> Tensor:
    out = orders.new_empty(len(logits), 2)
    if len(logits):
        _pick[len(logits),](logits.contiguous(), orders, out, logits.shape[1], 4096, num_warps=32)
    return out


@triton.jit
def _pick(
    logits: tl.tensor, orders: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, order = logits + row * SIZE, orders + row * 4
    given, temperature = tl.load(order).to(tl.int32), tl.load(order + 1).to(tl.float32)
    seed, floor = tl.load(order + 2).to(tl.int64), tl.load(order + 3).to(tl.float32)
    peaks, totals = tl.full([SPAN], -1e30, tl.float32), tl.zeros([SPAN], tl.float32)
    best, tokens = tl.full([SPAN], -float("inf"), tl.float32), tl.zeros([SPAN], tl.int32)
    for start in range(0, SIZE, SPAN):
        i = start + tl.arange(0, SPAN)
        scores = tl.load(logits + i, mask=i < SIZE, other=-float("inf"))
        higher = tl.maximum(peaks, scores)
        peaks, totals = higher, totals * tl.exp(peaks - higher) + tl.exp(scores - higher)
        if temperature > 0:
            # Winning draws are the smallest ones, where float32 is densest.
            draw = ((tl.randint(seed, i).to(tl.uint32) >> 1).to(tl.float32) + 0.5) * 2.0**-31
            time = tl.where(draw < 1e-3, draw + draw * draw / 2, -tl.log(1 - draw))
            scores = tl.where(scores >= floor, scores - temperature * tl.log(time), -float("inf"))
        best, tokens = tl.maximum(best, scores), tl.where(scores > best, i, tokens)
    token = tl.min(tl.where(best == tl.max(best), tokens, SIZE - 1))
    token, peak = tl.where(given < 0, token, given), tl.max(peaks)
    total = tl.sum(totals * tl.exp(peaks - peak))
    tl.store(out + 2 * row, token.to(tl.float64))
    tl.store(out + 2 * row + 1, (tl.load(logits + token) - peak - tl.log(total)).to(tl.float64))
