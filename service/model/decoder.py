"""The content model's one forward pass, shared by generation, ablation and training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from service.model.kernels.layers_cpu import Stack
from service.model.projection import Norm, Projection
from service.model.steering import Steering

Attention = Callable[[int, Tensor], Tensor]
"""Takes a layer's index and its q, k and v heads [tokens, heads + 2 * kv_heads, head_dim], before
RoPE, and returns [tokens, heads * head_dim]. It alone knows the tokens' sequences and positions."""
Through = Callable[[Tensor, range], Tensor]
"""Passes the residual stream through some layers at once, attention and all."""


@dataclass(frozen=True)
class Layer:
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection
    qk_norm: tuple[Norm, Norm] | None


@dataclass(frozen=True)
class Decoder:
    """A frozen Llama-family model over packed tokens."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    head: Projection
    """Cut to the tokenizer's size, so that surplus rows are never scored or sampled."""
    rope: Tensor
    """cos and sin: [window, 2, head_dim / 2], float32."""
    heads: int
    kv_heads: int
    head_dim: int
    stacks: tuple[Stack, ...] = ()
    """The layers' four projections, if one CPU kernel can run them."""

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @property
    def window(self) -> int:
        return len(self.rope)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.gain.dtype

    @property
    def nbytes(self) -> int:
        parts = [p for x in self.layers for p in (x.qkv, x.out, x.gate_up, x.down)]
        return self.embedding.nbytes + self.head.nbytes + sum(part.nbytes for part in parts)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].to(self.dtype)

    def run(
        self,
        x: Tensor,
        attention: Attention,
        steering: Sequence[Steering] = (),
        start: int = 0,
        stop: int | None = None,
        through: Through | None = None,
    ) -> Tensor:
        """Pass the residual stream `x` [tokens, width] through layers `start` to `stop`."""
        layers = range(len(self.layers))[start:stop]
        blocks = {index for group in steering for index in group.layers if index in layers}
        for first, end in pairwise(sorted({layers.start, layers.stop, *blocks})):
            for group in steering:
                x = group.before_layer(first, x)
            if through and self.stacks:
                x = through(x, range(first, end))
                continue
            for index in range(first, end):
                x = self._layer(index, x, attention)
        return x

    def _layer(self, index: int, x: Tensor, attention: Attention) -> Tensor:
        layer = self.layers[index]
        qkv = layer.qkv(x).unflatten(1, (-1, self.head_dim))
        if layer.qk_norm:
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
            qkv = torch.cat([layer.qk_norm[0](q), layer.qk_norm[1](k), v], dim=1)
        x = layer.out(attention(index, qkv), residual=x)
        return layer.down(layer.gate_up(x), residual=x)

    def logits(self, x: Tensor, steering: Sequence[Steering] = ()) -> Tensor:
        """Float32 logits from the last layer's output rows."""
        x = self.norm(x)
        for group in steering:
            x = group.before_head(x)
        logits = self.head(x).float()
        for group in steering:
            logits = group.after_head(x, logits)
        return logits
