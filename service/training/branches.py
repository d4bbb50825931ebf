"""Attention for sequences that go on from text which has already been read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from service.model.attention import Instruction, Layout, attend_densely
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
    must begin with the first of those layers. Branches that hold one tensor share its slots."""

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

        layout = Layout(1, decoder.window)
        for branch in branches:
            seen = slots.get(id(branch.instruction), range(0))
            past, top = (
                [s for kv in branch.past for s in slots[id(kv)]],
                self._known + len(layout.rows),
            )
            instruction = Instruction(seen, 0, len(seen), branch.opening + len(seen) - len(past))
            own = range(len(past), len(past) + branch.length)
            layout.add([*past, *range(top, top + branch.length)], own, instruction)
        self._places = layout.upload([], decoder.device)[2]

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
