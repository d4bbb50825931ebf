"""The paged KV cache's tensors, and attention over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from service.engine.pages import PAGE_SIZE
from service.model.decoder import Decoder


@dataclass(frozen=True)
class Chunk:
    """Several rows of one sequence, and the slots of all its positions up to the last of them."""

    rows: slice
    slots: Tensor


def bytes_per_token(decoder: Decoder) -> int:
    return len(decoder.layers) * 2 * decoder.kv_heads * decoder.head_dim * decoder.dtype.itemsize


class KVCache:
    """Content models of one shape share it, each with pages of its own."""

    def __init__(self, decoder: Decoder, pages: int):
        shape = 2, decoder.kv_heads, (pages + 1) * PAGE_SIZE, decoder.head_dim
        self._layers = [
            torch.empty(shape, dtype=decoder.dtype, device=decoder.device) for _ in decoder.layers
        ]
        self._kernels = import_module(f"service.model.kernels.paged_{decoder.device.type}")

    def release(self) -> None:
        self._layers.clear()

    def attention(
        self,
        decoder: Decoder,
        positions: Tensor,
        slots: Tensor,
        tables: Tensor,
        chunks: Sequence[Chunk],
        layer: int,
        qkv: Tensor,
    ) -> Tensor:
        """With the first five arguments bound, an `Attention`.

        The leading rows are sequences of one row each, with their pages in `tables`; `chunks`
        cover the rest.
        """
        cache, heads = self._layers[layer], decoder.heads
        self._kernels.store(qkv, decoder.rope, positions, slots, cache)
        out = qkv.new_empty(qkv.shape[0], heads, qkv.shape[2])
        if tables.shape[0]:
            self._kernels.attend(qkv, positions, tables, PAGE_SIZE, cache, out)
        for chunk in chunks:
            queries = qkv[None, chunk.rows, :heads].transpose(1, 2)
            keys, values = cache.index_select(2, chunk.slots).split(1)
            causal = causal_lower_right(queries.shape[2], keys.shape[2])
            read = F.scaled_dot_product_attention(queries, keys, values, causal, enable_gqa=True)
            out[chunk.rows] = read[0].transpose(0, 1)
        return out.flatten(1)
