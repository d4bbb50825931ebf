"""Contexts as tensors, before and after a gate encodes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Features:
    """One context as the frozen models have read it."""

    states: Tensor
    """[rows, features]. For `deep` a row is a content-model token, else a context-model token."""
    tokens: Tensor
    """[rows]: each row's token."""
    copies: Tensor
    """[candidates, 3]: a content-model token that may be copied, the one before it, its row."""

    @property
    def nbytes(self) -> int:
        return self.states.nbytes + self.tokens.nbytes + self.copies.nbytes


class Memory(NamedTuple):
    """A padded batch of encoded contexts. It never depends on the content, so it can be cached."""

    kv: Tensor
    """[contexts, rows, blocks, 2, kv_heads, head_dim]"""
    tokens: Tensor
    """[contexts, rows]; -1 marks padding."""
    copy_keys: Tensor
    """[contexts, candidates, width]"""
    copies: Tensor
    """[contexts, candidates, 3], as in `Features`; -1 marks padding."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)

    def blank(self, contexts: int, rows: int, candidates: int) -> "Memory":
        """A memory of the same gate with these sizes, all padding."""
        sizes = rows, rows, candidates, candidates
        kv, *rest = (
            part.new_full((contexts, size, *part.shape[2:]), _padding(part))
            for part, size in zip(self, sizes, strict=True)
        )
        # Stored with each head's rows side by side, in the order that attention reads them.
        return Memory(kv.movedim(1, 4).contiguous().movedim(4, 1), *rest)

    def write(self, index: int, one: "Memory") -> None:
        """Replace the context at `index` with `one`, in place."""
        for part, source in zip(self, one, strict=True):
            part[index, : source.shape[1]] = source[0]
            part[index, source.shape[1] :] = _padding(part)

    def select(self, indices: Tensor) -> "Memory":
        return Memory(*(part.index_select(0, indices) for part in self))


def find_overlap(tokens: Tensor, prompt: Sequence[int]) -> Tensor:
    """Which of a context's `tokens` also occur in the prompt."""
    return torch.isin(tokens, torch.tensor(prompt, device=tokens.device))


def _padding(part: Tensor) -> int:
    return 0 if part.is_floating_point() else -1
