"""Differentiable attention for several answers that branch off each prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from service.model.decoder import Decoder, rotate
from service.model.ragged import Ragged, attend, hiding


class BranchAttention:
    """An `Attention` in which a token sees its prompt's `past` and its own branch up to itself.

    `branches` gives each prompt's branch lengths. Each `past` is [layers, 2, kv_heads, tokens,
    head_dim] and covers the layers from `first_layer` on. Without `past` the branches are prompts
    themselves, and `keys_and_values` returns what later passes need.
    """

    def __init__(
        self,
        decoder: Decoder,
        branches: Sequence[Sequence[int]],
        past: Sequence[Tensor] = (),
        first_layer: int = 0,
    ):
        self._decoder, self._past, self._first_layer = decoder, past, first_layer
        self._lengths = [sum(lengths) for lengths in branches]
        self._ragged = Ragged(self._lengths, decoder.device)
        self._recorded: list[Tensor] = []

        steps = [torch.cat([torch.arange(n) for n in lengths]) for lengths in branches]
        starts = torch.tensor([kv.shape[3] for kv in past] or [0] * len(branches))
        positions = torch.cat([step + start for step, start in zip(steps, starts, strict=True)])
        self._rope = decoder.rope[positions.to(decoder.device)]

        depth = pad_sequence(steps, batch_first=True)  # How far each row is into its branch.
        behind = torch.arange(depth.shape[1])[:, None] - torch.arange(depth.shape[1])
        own = (behind >= 0) & (behind <= depth[:, :, None])
        self._longest_past = int(starts.max())
        prompt = torch.arange(self._longest_past) < starts[:, None, None]
        mask = torch.cat([prompt.expand(-1, depth.shape[1], -1), own], dim=2)
        self._bias = hiding(~mask[:, None].to(decoder.device), decoder.dtype)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        heads, kv_heads = self._decoder.heads, self._decoder.kv_heads
        qk, v = qkv.split([heads + kv_heads, kv_heads], dim=1)
        padded = self._ragged.pad(torch.cat([rotate(qk, self._rope), v], dim=1)).transpose(1, 2)
        q, kv = padded.split([heads, 2 * kv_heads], dim=1)
        kv = kv.unflatten(1, (2, kv_heads))  # [prompts, 2, kv_heads, tokens, head_dim]
        if self._past:
            before = kv.new_zeros(*kv.shape[:3], self._longest_past, kv.shape[4])
            for row, past in zip(before, self._past, strict=True):
                row[:, :, : past.shape[3]] = past[layer - self._first_layer]
            kv = torch.cat([before, kv], dim=3)
        else:
            self._recorded.append(kv.clone())
        keys, values = kv.unbind(1)
        out = attend(q, keys, values, self._bias)
        return self._ragged.pack(out.transpose(1, 2)).flatten(1).to(qkv.dtype)

    def keys_and_values(self) -> list[Tensor]:
        """Each prompt's `past`, from the pass that this object served."""
        return [
            torch.stack([kv[row, :, :, :length] for kv in self._recorded])
            for row, length in enumerate(self._lengths)
        ]
