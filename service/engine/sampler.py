"""Chooses each row's token with that request's own settings and random stream."""

import hashlib
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from service.engine.rules import Rules
from service.model.kernels import for_device
from service.model.placement import upload
from service.schemas import GenerateRequest

_GREEDY_BELOW = 1e-3
_USUAL_NUCLEUS = 256


class Sampling:
    def __init__(
        self, request: GenerateRequest, vocabulary: int, index: int = 0, rules: Rules | None = None
    ):
        """`index` tells the request's answers apart."""
        self.top_k = min(request.top_k or vocabulary, vocabulary)
        self.top_p, self.min_p = 1.0 if request.top_p is None else request.top_p, request.min_p
        greedy = request.temperature < _GREEDY_BELOW or self.top_k == 1 or not self.top_p
        self.temperature = 0.0 if greedy else request.temperature
        self.filtered = not greedy and (self.top_k < vocabulary or self.top_p < 1)
        self.listed, self.rules = request.top_logprobs, rules
        self._seed = secrets.randbits(64) if request.seed is None else request.seed, index

    def stream(self, position: int) -> int:
        """The seed of one token's draws, short enough for a float64 to hold."""
        return int.from_bytes(hashlib.sha256(f"{self._seed} {position}".encode()).digest()[:6])


Choice = int | tuple[Sampling, int]
"""A given token, or how to sample one and at which position of the answer."""


def choose(logits: Tensor, choices: Sequence[Choice]) -> Tensor:
    """In float64, each row's token and log-probability, then the same for its likeliest tokens,
    as many as any row lists. Log-probabilities are from before any rule or filter.

    Sampling is by the Gumbel-max trick, so rounding in the logits changes a token only when two
    candidates nearly tie.
    """
    orders = [
        (choice, 0, 0, -np.inf)
        if isinstance(choice, int)
        else (-1, choice[0].temperature, choice[0].stream(choice[1]), -np.inf)
        for choice in choices
    ]
    table = upload(np.array(orders, np.float64).reshape(-1, 4), logits.device)
    sampled = {row: c[0] for row, c in enumerate(choices) if not isinstance(c, int)}
    ruled = {row: one.rules for row, one in sampled.items() if one.rules}
    scores = logits.clone() if ruled else logits
    for row, rules in ruled.items():
        rules.apply(scores[row])
    for floors, wanted in (
        (_lowest_kept, {row: one for row, one in sampled.items() if one.filtered}),
        (_lowest_likely, {row: one for row, one in sampled.items() if one.min_p}),
    ):
        if wanted:
            rows = upload(np.array(list(wanted)), logits.device)
            table[rows, 3] = table[rows, 3].maximum(floors(scores[rows], [*wanted.values()]))

    pick = for_device("pick", logits.device).pick
    chosen = pick(scores, table)
    if ruled:
        table[:, 0] = chosen[:, 0]
        chosen = pick(logits, table)
    if listed := max((one.listed for one in sampled.values()), default=0):
        values, tokens = logits.topk(listed)
        logprobs = values.double() - logits.gather(1, chosen[:, :1].long()) + chosen[:, 1:]
        return torch.cat([chosen, torch.stack([tokens.double(), logprobs], 2).flatten(1)], dim=1)
    return chosen


def _lowest_likely(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    reach = np.array([one.temperature * np.log(one.min_p) for one in settings])
    return logits.amax(dim=1) + upload(reach, logits.device)


def _lowest_kept(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Each row's lowest logit that survives top-k and then top-p."""
    vocabulary = logits.shape[1]
    numbers = np.array([(one.top_k, one.top_p, one.temperature) for one in settings], np.float32)
    top_k, top_p, temperature = upload(numbers, logits.device).split(1, dim=1)
    needed = [one.top_k if one.top_k < vocabulary else _USUAL_NUCLEUS for one in settings]
    unbounded = any(one.top_k == vocabulary for one in settings)
    # Sorting the whole vocabulary is slow on a CPU, and seldom needed. A GPU must not wait.
    width = vocabulary if unbounded and not logits.is_cpu else max(needed)
    while True:
        width = min(width, vocabulary)
        top = logits.topk(width).values
        within = (top / temperature).masked_fill(
            torch.arange(width, device=top.device) >= top_k, -torch.inf
        )
        total = torch.where(
            top_k <= width, within.logsumexp(1, True), (logits / temperature).logsumexp(1, True)
        )
        nucleus = ((within - total).exp().cumsum(dim=1) < top_p).sum(dim=1, keepdim=True) + 1
        kept = torch.where(top_p < 1, nucleus.minimum(top_k.long()), top_k.long())
        if width == vocabulary or not unbounded or kept.max() <= width:
            return top.gather(1, kept - 1)[:, 0]
        width *= 16
