"""The paged KV cache's tensors, and attention over them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from service.engine.pages import PAGE_SIZE
from service.model.attention import CLOSED, Places
from service.model.decoder import Decoder
from service.model.kernels import for_device
from service.model.steering import Steering


def bytes_per_token(decoder: Decoder) -> int:
    return len(decoder.layers) * 2 * decoder.kv_heads * decoder.head_dim * decoder.dtype.itemsize


class KVCache:
    """Content models of one shape share it, each with pages of its own."""

    def __init__(self, decoder: Decoder, pages: int):
        shape = 2, decoder.kv_heads, (pages + 1) * PAGE_SIZE, decoder.head_dim
        self._layers = [
            torch.empty(shape, dtype=decoder.dtype, device=decoder.device) for _ in decoder.layers
        ]
        self._attend = for_device("paged", decoder.device).attend

    def release(self) -> None:
        self._layers.clear()

    def attention(
        self, rope: Tensor, places: Places, steering: Sequence[Steering], layer: int, qkv: Tensor
    ) -> Tensor:
        """With the first three arguments bound, an `Attention`."""
        opened = [(one.rows, one.openness[layer]) for one in steering if layer in one.openness]
        openness = opened[0][1] if opened else None
        if openness is not None and (len(opened) > 1 or opened[0][0].start):
            openness = openness.new_full((opened[-1][0].stop, openness.shape[1]), CLOSED)
            for rows, values in opened:
                openness[rows] = values
        return self._attend(qkv, rope, places, self._layers[layer], openness).flatten(1)
