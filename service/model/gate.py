"""The gate's weights. `Steering` applies them to one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from service.model.attention import CLOSED
from service.model.kernels import for_device
from service.model.memory import Memory
from service.model.placement import Placement
from service.model.pointer import OVERLAP_WIDTH, Pointer
from service.model.projection import Int8Projection
from service.model.ragged import HIDDEN, Ragged, attend, unit
from service.model.spelling import Words
from service.options import Design

_OVERLAP_BIAS = 2.0  # So that a new gate notices that row among the context's many.


@dataclass(frozen=True)
class GateConfig:
    design: Design
    content_width: int
    content_layers: int
    content_heads: int
    context_width: int
    layers: tuple[int, ...]
    """The content layers that a block precedes. One more block always precedes the head."""
    heads: int
    kv_heads: int
    head_dim: int
    bottleneck: int
    final_norm: bool = False
    """Only imported gates have this norm: no weight can cancel it, so it is never the identity."""

    @classmethod
    def of(
        cls, design: Design, width: int, depth: int, heads: int, kv_heads: int, context_width: int
    ) -> Self:
        """A new gate's shape, given the content model's and the context model's width."""
        models = design, width, depth, heads, context_width
        if design == "single":
            return cls(*models, (), heads, kv_heads, 64, 256)
        return cls(*models, tuple(sorted({depth * n // 32 for n in (12, 18, 24)})), 8, 8, 32, 64)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def first_layer(self) -> int:
        """Nothing below this content layer depends on the gate or the context."""
        return min(self.layers, default=self.content_layers)


class Linear(nn.Linear):
    """A layer of a block. Every step reads it whole, so on the CPU it is served in int8."""

    rounded: Int8Projection | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.rounded(x) if self.rounded else super().forward(x)


def _mlp(width: int, linear: type[nn.Linear]) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), linear(width, 2 * width), nn.GELU(), linear(2 * width, width)
    )


class CrossAttention(nn.Module):
    """Reads the context and updates the content stream.

    It also sets how far each head of the next `span` content layers looks at the instruction.
    """

    kernel: Any = None
    """Once the gate is placed, what serves a few rows in place of torch's many small steps."""

    def __init__(self, config: GateConfig, memory_width: int, span: int):
        super().__init__()
        self.config, self.span = config, span
        content, kv_width = config.content_width, config.kv_heads * config.head_dim
        self.q_proj = Linear(content, config.width, bias=False)
        self.k_proj = nn.Linear(memory_width, kv_width, bias=False)
        self.v_proj = nn.Linear(memory_width, kv_width, bias=False)
        self.o_proj = Linear(config.width, content, bias=False)
        self.gate_down = Linear(content, config.bottleneck, bias=False)
        self.gate_up = Linear(config.bottleneck, content, bias=False)
        self.mlp = _mlp(config.width, Linear) if config.design == "deep" else None
        self.openness = Linear(config.width, span * config.content_heads) if span else None
        self.volume = nn.Linear(config.width, 1) if self.mlp else None
        nn.init.zeros_(self.o_proj.weight)
        if self.openness:
            nn.init.zeros_(self.openness.weight)
            nn.init.constant_(self.openness.bias, CLOSED)

    def project_memory(self, states: Tensor) -> Tensor:
        kv = torch.stack([self.k_proj(states), self.v_proj(states)], dim=1)
        return kv.unflatten(2, (self.config.kv_heads, -1))

    def forward(
        self, x: Tensor, kv: Tensor, bias: Tensor, ragged: Ragged
    ) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """`x` [rows, content_width] updated, the gate's value at each entry, and the openness."""
        if self.kernel and len(x) <= self.kernel.most_rows:
            x, opening, openness = self.kernel(x, kv, bias, ragged.owners)
            return x, opening, openness.chunk(self.span, dim=1) if self.span else ()
        state = unit(x) if self.mlp else x
        query = self.q_proj(state)
        heads = ragged.pad(query).unflatten(2, (self.config.heads, -1)).transpose(1, 2)
        keys, values = kv.permute(2, 0, 3, 1, 4)  # Each [contexts, kv_heads, rows, head_dim]
        read = ragged.pack(
            attend(heads, keys, values, bias[:, None, None]).transpose(1, 2)
        ).flatten(1)
        opening = torch.sigmoid(self.gate_up(F.gelu(self.gate_down(state))))
        if not (self.mlp and self.volume):
            return x + opening * self.o_proj(read), opening, ()
        read = read + self.mlp(read + query)
        volume = F.logsigmoid(
            self.volume(read) + 2
        )  # One way to fall silent, when nothing applies.
        opening = opening * volume.exp()
        size = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        x = x.addcmul(opening * self.o_proj(read), size, value=x.shape[1] ** -0.5)
        if not self.openness:
            return x, opening, ()
        return x, opening, (self.openness(read) + volume).chunk(self.span, dim=1)


class ContextEncoder(nn.Module):
    """Mixes each context token's frozen features with its neighbours' and the whole context's."""

    def __init__(self, config: GateConfig):
        super().__init__()
        width, self.heads = config.width, config.heads
        self.features = nn.Linear(3 * config.context_width, width)
        self.neighbours = nn.Linear(4 * width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = _mlp(width, nn.Linear)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.1)
        self.blanks = nn.Dropout1d(0.1)  # Whole tokens.

    def forward(self, states: Tensor, bias: Tensor, ragged: Ragged) -> Tensor:
        x = self.dropout(self.blanks(self.features(states)))
        x = x + self.neighbours(ragged.windows(x, 2, 1))
        q, k, v = ragged.pad(self.qkv(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = attend(q, k, v, bias[:, None, None])
        x = x + self.out(ragged.pack(mixed.transpose(1, 2)).flatten(1))
        encoded: Tensor = self.norm(x + self.mlp(x))
        return encoded


class Gate(nn.Module):
    """Joins the two streams. A new gate is the identity."""

    _placement: Placement | None = None

    def __init__(self, config: GateConfig):
        super().__init__()
        self.config = config
        deep = config.design == "deep"
        memory_width = config.width if deep else config.context_width
        spans = [b - a for a, b in pairwise([*config.layers, config.content_layers])]
        self.blocks = nn.ModuleList(CrossAttention(config, memory_width, n) for n in [*spans, 0])
        self.encoder = ContextEncoder(config) if deep else None
        self.pointer = Pointer(config.content_width) if deep else None
        row = len(self.blocks) * 2 * config.kv_heads * config.head_dim
        self.overlap = nn.Linear(OVERLAP_WIDTH, row) if deep else None
        self.norm = nn.RMSNorm(config.content_width, eps=1e-6) if config.final_norm else None

    @property
    def is_untrained(self) -> bool:
        outputs = ("o_proj.weight", "strength.weight")
        return not any(p.any() for name, p in self.named_parameters() if name.endswith(outputs))

    def place(self, placement: Placement) -> None:
        """Make it ready to serve beside a content model."""
        if placement == self._placement:  # Running requests and their graphs hold its tensors.
            return
        self.to(placement.device, placement.dtype)
        rounded, on_gpu = (
            placement.quantization in ("int5", "int8"),
            placement.device.type == "cuda",
        )
        for layer in (one for one in self.modules() if isinstance(one, Linear)):
            layer.rounded = Int8Projection(layer.weight.detach(), layer.bias) if rounded else None
        fused = self.pointer and (rounded or on_gpu)
        for block in (one for one in self.blocks if isinstance(one, CrossAttention)):
            block.kernel = for_device("block", placement.device).Block(block) if fused else None
        if self.pointer and on_gpu:
            self.pointer.kernel = for_device("pointer", placement.device).Pointer(self.pointer)
        self._placement = placement

    def open(self) -> None:
        """Let the content model see the instruction as it sees its prompt, as training starts."""
        for name, parameter in self.named_parameters():
            if name.endswith("openness.bias"):
                nn.init.zeros_(parameter)

    def encode(self, contexts: Sequence[Tensor]) -> Memory:
        """Keys and values from each context's features. No content has a part in them."""
        states = torch.cat(list(contexts))
        ragged = Ragged(list(map(len, contexts)), states.device)
        bias = ragged.pad(states.new_zeros(len(states)), HIDDEN)
        if self.encoder:
            states = self.encoder(states, bias, ragged)
        blocks = [block for block in self.blocks if isinstance(block, CrossAttention)]
        kv = torch.stack([block.project_memory(states) for block in blocks], dim=1)
        no_words = bias[:, :0, None]
        return Memory(ragged.pad(kv), bias, no_words, no_words)

    def add_words(
        self, memory: Memory, each: Sequence[Words], embed: Callable[[Tensor], Tensor]
    ) -> Memory:
        """A request's own memory. `embed` is the content model's embedding.

        It gains the words that the pointer may copy, and one row that tells the blocks what the
        two texts share. Without that row, only a content's wording says if the context applies.
        """
        if not (self.pointer and self.overlap):
            return memory
        keys, spellings, overlap = self.pointer.encode(each, embed)
        row = self.overlap(overlap).view_as(memory.kv[:, :1]).to(memory.kv.dtype)
        bias = F.pad(memory.bias, (1, 0), value=_OVERLAP_BIAS)
        return Memory(torch.cat([row, memory.kv], dim=1), bias, keys, spellings)
