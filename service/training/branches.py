"""Attention for sequences that go on from text which has already been read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from service.model.attention import Places, Row, attend_densely, position_after
from service.model.decoder import Decoder
from service.model.kernels import paged_cpu
from service.model.steering import Steering


@dataclass(frozen=True)
class Branch:
    """`length` new tokens. Keys and values are [layers, 2, kv_heads, tokens, head_dim]."""

    length: int
    past: Sequence[Tensor] = ()
    """The keys and values of all that precedes them, in order."""
    instruction: Tensor | None = None
    """Those of the instruction, without the `opening` tokens that begin it."""
    opening: int = 0


class Branches:
    """An `Attention` over `layers`, differentiable in the new tokens. The branches' keys and values
    must begin with the first of those layers. Branches that hold the same tensor share its slots."""

    def __init__(
        self,
        decoder: Decoder,
        branches: Sequence[Branch],
        layers: range,
        steering: Steering | None = None,
    ):
        self._rope, self._layers, self._steering = decoder.rope, layers, steering
        parts = {id(kv): kv for b in branches for kv in (*b.past, b.instruction) if kv is not None}
        edges = [0, *accumulate(kv.shape[3] for kv in parts.values())]
        slots = {key: range(*edges[i : i + 2]) for i, key in enumerate(parts)}
        self._lengths, self._known = [branch.length for branch in branches], edges[-1]

        shape = len(layers), 2, decoder.kv_heads, self._known + sum(self._lengths), decoder.head_dim
        self._cache = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)
        for key, kv in parts.items() if layers else ():
            self._cache[:, :, :, slots[key].start : slots[key].stop] = kv[: len(layers)]

        rows: list[Row] = []
        tables = []
        for table, branch in enumerate(branches):
            instruction = slots.get(id(branch.instruction), range(0))
            past = [slot for kv in branch.past for slot in slots[id(kv)]]
            own = range(self._known + len(rows), self._known + len(rows) + branch.length)
            tables.append([*instruction, *past, *own])
            for step, slot in enumerate(own):
                after = position_after(branch.opening + len(instruction), step, decoder.window)
                rows.append((slot, len(past) + step, table, 0, len(instruction), after))
        padded = np.zeros((len(tables), max(map(len, tables))), np.int64)
        for target, listed in zip(padded, tables, strict=True):
            target[: len(listed)] = listed
        a, b = (torch.as_tensor(x, device=decoder.device) for x in (np.array(rows), padded))
        self._places = Places(a, b, page_size=1)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        cache = self._cache[layer - self._layers.start]
        openness = self._steering.openness[layer] if self._steering else None
        if cache.is_cpu and cache.dtype == torch.float32:
            openness = None if openness is None else openness.float()
            out = _OnCpu.apply(qkv.float(), self._rope, self._places, cache, openness)
        else:
            out, stored = attend_densely(qkv, self._rope, self._places, cache, openness)
            cache.copy_(stored.detach())
        return out.flatten(1).to(qkv.dtype)

    def keys_and_values(self) -> tuple[Tensor, ...]:
        """Of each branch's own tokens, after the pass that this object served."""
        return self._cache[:, :, :, self._known :].split(self._lengths, dim=3)


class _OnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.inputs = [x.detach() if isinstance(x, Tensor) else x for x in inputs]
        return paged_cpu.attend(*ctx.inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, rope, places, cache, openness = ctx.inputs
        first, last = paged_cpu.attend_backward(qkv, rope, places, cache, openness, grads[0])
        return first, None, None, None, last
