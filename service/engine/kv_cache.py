"""The paged KV cache's tensor, and attention over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from service.engine.pages import PAGE_SIZE
from service.model.attention import CLOSED, Places
from service.model.decoder import Decoder
from service.model.kernels import for_device, layers_cpu
from service.model.steering import Steering


def bytes_per_token(decoder: Decoder) -> int:
    return len(decoder.layers) * 2 * decoder.kv_heads * decoder.head_dim * decoder.dtype.itemsize


class KVCache:
    """Content models of one shape share it, each with pages of its own."""

    def __init__(self, decoder: Decoder, pages: int):
        shape = len(decoder.layers), 2, decoder.kv_heads, (pages + 1) * PAGE_SIZE, decoder.head_dim
        self.layers = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)
        self.attend = for_device("paged", decoder.device).attend

    def release(self) -> None:
        self.layers = torch.empty(0)


@dataclass(frozen=True)
class PagedAttention:
    """One step's `Attention`."""

    cache: KVCache
    decoder: Decoder
    places: Places
    steering: Sequence[Steering]

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        where = self.decoder.rope, self.places, self.cache.layers[layer]
        return self.cache.attend(qkv, *where, self._openness(layer)).flatten(1)

    def through(self, x: Tensor, layers: range) -> Tensor:
        """The `Through` of a decoder that has stacks."""
        each = [one for one in map(self._openness, layers) if one is not None]
        openness = torch.stack(each) if each else torch.empty(len(layers), 0, 0)
        where = self.decoder.rope, self.places, self.cache.layers
        return layers_cpu.run(x, self.decoder.stacks, layers, *where, openness)

    def _openness(self, layer: int) -> Tensor | None:
        opened = [(one.rows, one.openness[layer]) for one in self.steering if layer in one.openness]
        openness = opened[0][1] if opened else None
        if openness is not None and (len(opened) > 1 or opened[0][0].start):
            openness = openness.new_full((opened[-1][0].stop, openness.shape[1]), CLOSED)
            for rows, values in opened:
                openness[rows] = values
        return openness
