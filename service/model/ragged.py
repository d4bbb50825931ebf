"""Padded batches: moving packed rows in and out of them, and attention over them."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

HIDDEN = -3e4
"""An attention bias that hides an entry, in any float type."""


class Ragged:
    """The layout of sequences of these `lengths`, stored one after another."""

    def __init__(self, lengths: Sequence[int], device: torch.device):
        self.shape = len(lengths), max(lengths)
        self._device, self._slots = device, None
        if min(lengths) < max(lengths):
            used = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
            self._slots = used.flatten().nonzero()[:, 0].to(device)

    def pad(self, x: Tensor, fill: float = 0) -> Tensor:
        """[rows, ...] to [sequences, longest, ...]."""
        if self._slots is not None:
            padded = x.new_full((self.shape[0] * self.shape[1], *x.shape[1:]), fill)
            x = padded.index_copy_(0, self._slots, x)
        return x.unflatten(0, self.shape)

    def pack(self, x: Tensor) -> Tensor:
        """[sequences, longest, ...] to [rows, ...]."""
        x = x.flatten(0, 1)
        return x if self._slots is None else x.index_select(0, self._slots)

    @cached_property
    def owners(self) -> Tensor:
        """Each row's sequence."""
        if self._slots is None:
            return torch.arange(self.shape[0] * self.shape[1], device=self._device) // self.shape[1]
        return self._slots // self.shape[1]

    def spread(self, x: Tensor) -> Tensor:
        """[sequences, ...] to [rows, ...], each row taking its sequence's entry."""
        return x if self.shape[1] == 1 else x.index_select(0, self.owners)

    def windows(self, x: Tensor, before: int, after: int) -> Tensor:
        """Each row of `x` [rows, width] between its neighbours in its own sequence."""
        padded, longest = F.pad(self.pad(x), (0, 0, before, after)), self.shape[1]
        shifted = [padded[:, i : i + longest] for i in range(before + 1 + after)]
        return self.pack(torch.cat(shifted, dim=2))


def unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Grouped-query attention over a padded batch; q, k and v are [batch, heads, rows, dim]."""
    small = q.shape[:3].numel() * k.shape[2] <= 2**22
    if not (small and q.is_cpu and torch.is_autocast_enabled("cpu")):
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
    # At these sizes, torch's fused CPU kernel takes four times as long to train in bfloat16.
    folded = (*k.shape[:2], -1)
    scores = (q * q.shape[3] ** -0.5).reshape(*folded, q.shape[3]) @ k.mT
    weights = (scores.view(*q.shape[:3], -1) + bias.to(scores.dtype)).softmax(dim=3)
    return (weights.view(*folded, k.shape[2]) @ v).view(q.shape)
