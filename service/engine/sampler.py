"""Chooses each row's token with that request's own settings and random stream."""

import hashlib
import secrets
from collections.abc import Sequence

import torch
from torch import Tensor

from service.schemas import GenerateRequest

_GREEDY_BELOW = 1e-3
_USUAL_NUCLEUS = 256


class Sampling:
    def __init__(self, request: GenerateRequest, vocabulary: int):
        self.temperature = request.temperature
        self.top_k = min(request.top_k or vocabulary, vocabulary)
        self.top_p = request.top_p or 1.0
        self.greedy = self.temperature < _GREEDY_BELOW or self.top_k == 1
        self._seed = secrets.randbits(64) if request.seed is None else request.seed

    def draw(self, position: int, out: Tensor) -> None:
        """Fill `out` with uniform draws that depend only on the seed and the position."""
        # Hashing also keeps all 64 bits in play; torch's CPU generator reads only 32.
        digest = hashlib.sha256(f"{self._seed} {position}".encode()).digest()
        out.uniform_(generator=torch.Generator(out.device).manual_seed(int.from_bytes(digest[:8])))


def sample(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """A token for each row of `logits`, by the Gumbel-max trick.

    Rounding in the logits then changes a token only when two candidates nearly tie.
    """
    tokens = logits.argmax(dim=1)
    rows = [row for row, one in enumerate(settings) if not one.greedy]
    if not rows:
        return tokens
    chosen = [settings[row] for row in rows]
    scores = logits[rows] / logits.new_tensor([[one.temperature] for one in chosen])
    if any(one.top_k < logits.shape[1] or one.top_p < 1 for one in chosen):
        scores.masked_fill_(scores < _lowest_kept(scores, chosen), -torch.inf)
    noise = torch.empty_like(scores)
    for out, row in zip(noise, rows, strict=True):
        settings[row].draw(positions[row], out)
    # Winning draws are the smallest ones, where float32 is densest.
    races = noise.neg_().log1p_().neg_().clamp_(min=2**-25)
    tokens[rows] = (scores - races.log_()).argmax(dim=1)
    return tokens


def _lowest_kept(scores: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Each row's lowest score that survives top-k and then top-p."""
    vocabulary = scores.shape[1]
    top_k = torch.tensor([[one.top_k] for one in settings], device=scores.device)
    top_p = scores.new_tensor([[one.top_p] for one in settings])
    unfiltered = (top_k == vocabulary) & (top_p == 1)
    width = max([_USUAL_NUCLEUS, *(one.top_k for one in settings if one.top_k < vocabulary)])
    while True:  # Sorting the whole vocabulary is slow on a CPU, and seldom needed.
        width = min(width, vocabulary)
        top = scores.topk(width).values
        within = top.masked_fill(torch.arange(width, device=top.device) >= top_k, -torch.inf)
        total = torch.where(top_k <= width, within.logsumexp(1, True), scores.logsumexp(1, True))
        nucleus = ((within - total).exp().cumsum(dim=1) < top_p).sum(dim=1, keepdim=True) + 1
        kept = torch.where(top_p < 1, nucleus.minimum(top_k), top_k).masked_fill(unfiltered, 1)
        if kept.max() <= width:
            return top.gather(1, kept - 1).masked_fill(unfiltered, -torch.inf)
        width *= 16
