"""The pointer in three kernels, in place of seventy. `pointer.Pointer` defines the result."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from service.model import pointer, ragged, spelling
from service.model.kernels.dense_cuda import dot, project_unit
from service.model.kernels.launch import overlapping, wait_for_inputs

KEY, SHORTLIST, HIDDEN = map(tl.constexpr, (pointer.KEY_WIDTH, pointer.SHORTLIST, ragged.HIDDEN))
FORMS, SPELT = tl.constexpr(spelling.FORMS), tl.constexpr(1 + spelling.LONGEST)
FIRST, LATER, TRUST, REST = (tl.constexpr(pointer.KEY_WIDTH + n) for n in (0, 8, 16, 19))
STRENGTH = tl.constexpr(REST.value + 3)
"""Where each part lies among a row's projected features, after the query."""
_WORDS = 64


class Pointer:
    most_words = 1 << 14

    def __init__(self, module: Any):
        self._weight = torch.cat(
            [module.query.weight, module.choices.weight, module.strength.weight]
        )
        self._bias = torch.cat([module.query.bias, module.choices.bias, module.query.bias[:1] * 0])

    def __call__(
        self, x: Tensor, tokens: Tensor, logits: Tensor, memory: Any, owners: Tensor
    ) -> None:
        """Raise the logits in place."""
        words, options = memory.spellings.shape[1], overlapping(x.device)
        best, scores = logits.amax(dim=1), logits.new_empty(len(x), 2, words)
        state = project_unit(x, self._weight), self._bias, tokens, owners
        listed = memory.word_keys.contiguous(), memory.spellings.contiguous(), words
        shared = *state, logits, logits.stride(0), best, *listed, scores
        _score[len(x), triton.cdiv(words, _WORDS)](*shared, _WORDS, **options)
        _boost[len(x),](*shared, max(triton.next_power_of_2(words), 1024), num_warps=8, **options)


@triton.jit
def _feature(features: tl.tensor, bias: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tl.load(features + tl.program_id(0) * (STRENGTH + 2) + at) + tl.load(bias + at)


@triton.jit(do_not_specialize=["word_count"], do_not_specialize_on_alignment=["tokens", "logits"])
def _score(
    features: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    owners: tl.tensor,
    logits: tl.tensor,
    logit_stride: tl.tensor,
    best: tl.tensor,
    keys: tl.tensor,
    spellings: tl.tensor,
    word_count: tl.tensor,
    scores: tl.tensor,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each word's score, and its rank for the shortlist."""
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    wait_for_inputs(OVERLAP)
    word = (tl.load(owners + row) * word_count + tl.minimum(n, word_count - 1))[:, None]
    i, form, plain = tl.arange(0, 64), tl.arange(0, FORMS), tl.arange(0, 2)
    query = _feature(features, bias, tl.minimum(i, KEY))
    fits = dot(tl.load(keys + word * KEY + i, mask=(i < KEY)[None, :], other=0.0), query)
    ends = tl.load(spellings + (word * FORMS + form) * SPELT)
    starts = tl.load(spellings + (word * FORMS + plain) * SPELT + 1)
    liking = tl.load(logits + row * logit_stride + tl.maximum(starts, 0)) - tl.load(best + row)
    score = fits * KEY**-0.5 + dot(liking, tl.sigmoid(_feature(features, bias, TRUST + plain)))
    score = tl.where(tl.sum(starts * plain[None, :], axis=1) < 0, HIDDEN, score)
    next_up = tl.max((ends == tl.load(tokens + row)).to(tl.float32), axis=1)
    rank = score + next_up * (_feature(features, bias, REST + 1) + 2)
    tl.store(scores + 2 * row * word_count + n, score, mask=n < word_count)
    tl.store(scores + (2 * row + 1) * word_count + n, rank, mask=n < word_count)


@triton.jit(do_not_specialize=["word_count"], do_not_specialize_on_alignment=["tokens", "logits"])
def _boost(
    features: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    owners: tl.tensor,
    logits: tl.tensor,
    logit_stride: tl.tensor,
    best: tl.tensor,
    keys: tl.tensor,
    spellings: tl.tensor,
    word_count: tl.tensor,
    scores: tl.tensor,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, n, places = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, SPAN),
        tl.zeros([SHORTLIST], tl.int32),
    )
    wait_for_inputs(OVERLAP)
    ranks = tl.load(
        scores + (2 * row + 1) * word_count + n, mask=n < word_count, other=-float("inf")
    )
    for slot in range(SHORTLIST):
        place = tl.argmax(ranks, axis=0)
        places = tl.where(tl.arange(0, SHORTLIST) == slot, place, places)
        ranks = tl.where(n == place, -float("inf"), ranks)

    listed = (tl.arange(0, SHORTLIST) < word_count)[
        :, None, None
    ]  # [words, forms, tokens] from here.
    places = tl.minimum(places, word_count - 1)[:, None, None]
    form, step = tl.arange(0, FORMS)[None, :, None], tl.arange(0, 8)[None, None, :]
    word, used = tl.load(owners + row) * word_count + places, listed & (step < SPELT - 1)
    at = spellings + (word * FORMS + form) * SPELT + step
    spelt, follows = tl.load(at + 1, used, -1), tl.load(at, used, -1) == tl.load(tokens + row)
    next_up = tl.max(tl.where(step == 0, follows.to(tl.float32), 0.0), axis=1, keep_dims=True)
    spaced = tl.load(keys + word * KEY + KEY - 1).to(tl.float32) * (form % 2 * 2 - 1)
    going_on, spacing = (
        _feature(features, bias, REST + 1) + 2,
        _feature(features, bias, REST + 2) + 2,
    )
    begun = _feature(features, bias, FIRST + form) + next_up * (going_on + spacing * spaced)
    within = tl.where(follows, _feature(features, bias, LATER + form), HIDDEN) + 4
    score = tl.load(scores + 2 * row * word_count + places) + tl.where(step == 0, begun, within)
    candidates = logits + row * logit_stride + tl.maximum(spelt, 0)
    trust = tl.sigmoid(_feature(features, bias, TRUST + 2))
    score = tl.where(spelt < 0, HIDDEN, score) + (tl.load(candidates) - tl.load(best + row)) * trust
    nothing = _feature(features, bias, REST) + 2 - 8
    peak = tl.maximum(tl.max(score), nothing)
    weights = tl.exp(score - peak)
    boost = (
        weights / (tl.sum(weights) + tl.exp(nothing - peak)) * _feature(features, bias, STRENGTH)
    )
    tl.atomic_add(candidates, boost, mask=weights > 0, sem="relaxed")
