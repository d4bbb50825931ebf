"""The gate's weights. `Steering` applies them to one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from service.model.memory import Features, Memory
from service.model.ragged import Ragged, attend, hiding
from service.options import Design

_POINTER_WIDTH = 128
_OVERLAP_SPAN = 9


@dataclass(frozen=True)
class GateConfig:
    design: Design
    content_width: int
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
    def single(cls, content_width: int, context_width: int, heads: int, kv_heads: int) -> Self:
        return cls("single", content_width, context_width, (), heads, kv_heads, 64, 256)

    @classmethod
    def deep(cls, content_width: int, context_width: int, depth: int) -> Self:
        layers = sorted({depth * eighths // 8 for eighths in range(3, 8)})
        return cls("deep", content_width, context_width, tuple(layers), 8, 8, 32, 64)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


def _unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _mlp(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
    )


class CrossAttention(nn.Module):
    """Reads the context, and returns a gated update for the content stream."""

    def __init__(self, config: GateConfig, memory_width: int):
        super().__init__()
        self.config = config
        content, kv_width = config.content_width, config.kv_heads * config.head_dim
        self.q_proj = nn.Linear(content, config.width, bias=False)
        self.k_proj = nn.Linear(memory_width, kv_width, bias=False)
        self.v_proj = nn.Linear(memory_width, kv_width, bias=False)
        self.o_proj = nn.Linear(config.width, content, bias=False)
        self.gate_down = nn.Linear(content, config.bottleneck, bias=False)
        self.gate_up = nn.Linear(config.bottleneck, content, bias=False)
        self.mlp = _mlp(config.width) if config.design == "deep" else None
        nn.init.zeros_(self.o_proj.weight)

    def project_memory(self, states: Tensor) -> Tensor:
        kv = torch.stack([self.k_proj(states), self.v_proj(states)], dim=1)
        return kv.unflatten(2, (self.config.kv_heads, -1))

    def forward(self, x: Tensor, kv: Tensor, bias: Tensor, ragged: Ragged) -> tuple[Tensor, Tensor]:
        """The update for `x` [rows, content_width], and the gate's value at each entry."""
        state = _unit(x) if self.mlp else x
        query = self.q_proj(state)
        heads = ragged.pad(query).unflatten(2, (self.config.heads, -1)).transpose(1, 2)
        keys, values = kv.permute(2, 0, 3, 1, 4)  # Each [contexts, kv_heads, rows, head_dim]
        read = attend(heads, keys, values, bias)
        read = ragged.pack(read.transpose(1, 2)).flatten(1)
        opening = torch.sigmoid(self.gate_up(F.gelu(self.gate_down(state))))
        if not self.mlp:
            return opening * self.o_proj(read), opening
        size = torch.linalg.vector_norm(x, dim=1, keepdim=True) * x.shape[1] ** -0.5
        return opening * self.o_proj(read + self.mlp(read + query)) * size, opening


class ContextEncoder(nn.Module):
    """Mixes each context token's frozen features with its neighbours' and the whole context's."""

    def __init__(self, config: GateConfig):
        super().__init__()
        width, self.heads = config.width, config.heads
        self.features = nn.Linear(2 * config.context_width + config.content_width, width)
        self.neighbours = nn.Linear(3 * width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = _mlp(width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, states: Tensor, embeddings: Tensor, used: Tensor, ragged: Ragged) -> Tensor:
        x = self.dropout(self.features(torch.cat([states, _unit(embeddings)], dim=1)))
        padded = F.pad(ragged.pad(x), (0, 0, 2, 1))
        near = torch.cat([padded[:, :-3], padded[:, 1:-2], padded[:, 3:]], dim=2)
        x = x + self.neighbours(ragged.pack(near))
        q, k, v = ragged.pad(self.qkv(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = attend(q, k, v, hiding(~used[:, None, None], q.dtype))
        x = x + self.out(ragged.pack(mixed.transpose(1, 2)).flatten(1))
        encoded: Tensor = self.norm(x + self.mlp(x))
        return encoded


class Pointer(nn.Module):
    """Raises the logits of the context tokens that it attends to, so rare words can be copied."""

    def __init__(self, config: GateConfig):
        super().__init__()
        self.query = nn.Linear(config.content_width, _POINTER_WIDTH + 1)
        self.row_key = nn.Linear(config.width, _POINTER_WIDTH)
        self.token_key = nn.Linear(config.content_width, _POINTER_WIDTH, bias=False)
        self.strength = nn.Linear(config.content_width, 1, bias=False)
        nn.init.zeros_(self.strength.weight)

    def keys(self, rows: Tensor, embeddings: Tensor) -> Tensor:
        keys: Tensor = self.row_key(rows) + self.token_key(_unit(embeddings))
        return keys

    def forward(
        self, x: Tensor, tokens: Tensor, memory: Memory, bias: Tensor, ragged: Ragged
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's candidate tokens, its attention over them, and the logit that it hands out."""
        state = _unit(x)
        query, follow = ragged.pad(self.query(state)).split([_POINTER_WIDTH, 1], dim=2)
        candidates, previous, rows = memory.copies[:, None].unbind(
            3
        )  # Each [contexts, 1, candidates]
        scores = (query @ memory.copy_keys.mT).float() * _POINTER_WIDTH**-0.5
        scores = scores + bias.gather(2, rows.clamp(min=0))
        scores = scores + (follow + 2) * (previous == ragged.pad(tokens)[:, :, None])
        attention = scores.masked_fill(candidates < 0, -1e9).softmax(dim=2)
        candidates = ragged.pack(candidates.clamp(min=0).expand_as(attention))
        return candidates, ragged.pack(attention), self.strength(state).float()


class Gate(nn.Module):
    """Joins the two streams. A new gate is the identity."""

    def __init__(self, config: GateConfig):
        super().__init__()
        self.config = config
        deep = config.design == "deep"
        memory_width = config.width if deep else config.context_width
        self.blocks = nn.ModuleList(
            CrossAttention(config, memory_width) for _ in range(len(config.layers) + 1)
        )
        self.encoder = ContextEncoder(config) if deep else None
        self.pointer = Pointer(config) if deep else None
        self.overlap = nn.Linear(_OVERLAP_SPAN, config.heads + 1, bias=False) if deep else None
        self.norm = nn.RMSNorm(config.content_width, eps=1e-6) if config.final_norm else None

    @property
    def is_identity(self) -> bool:
        outputs = ("o_proj.weight", "strength.weight")
        return not any(p.any() for name, p in self.named_parameters() if name.endswith(outputs))

    def encode(self, contexts: Sequence[Features], embed: Callable[[Tensor], Tensor]) -> Memory:
        """Each context's keys and values. `embed` is the content model's embedding."""
        states = torch.cat([context.states for context in contexts])
        lengths = [len(context.tokens) for context in contexts]
        ragged = Ragged(lengths, states.device)
        tokens = pad_sequence([c.tokens for c in contexts], batch_first=True, padding_value=-1)
        copies = pad_sequence([c.copies for c in contexts], batch_first=True, padding_value=-1)
        copy_keys = states.new_zeros(len(contexts), 0, _POINTER_WIDTH)
        if self.encoder and self.pointer:
            states = self.encoder(states, embed(ragged.pack(tokens)), tokens >= 0, ragged)
            owners = torch.arange(len(contexts), device=states.device)[:, None]
            candidates, _, rows = copies.clamp(min=0).unbind(2)
            copy_keys = self.pointer.keys(ragged.pad(states)[owners, rows], embed(candidates))
        blocks = [block for block in self.blocks if isinstance(block, CrossAttention)]
        kv = torch.stack([block.project_memory(states) for block in blocks], dim=1)
        return Memory(ragged.pad(kv), tokens, copy_keys, copies)

    def attention_bias(self, memory: Memory, overlap: Tensor) -> Tensor:
        """[contexts, heads + 1, 1, rows], the last for the pointer. It hides padding, and favours
        rows near those that occur in the prompt. This keeps content out of the keys and values."""
        flags = overlap.to(memory.kv.dtype)
        if self.overlap:
            spans = F.pad(flags, (_OVERLAP_SPAN - 3, 2)).unfold(1, _OVERLAP_SPAN, 1)
            bias: Tensor = 4 * self.overlap(spans).mT
        else:
            bias = torch.zeros_like(flags)[:, None].expand(-1, self.config.heads + 1, -1)
        return (bias + hiding(memory.tokens[:, None] < 0, bias.dtype)).contiguous()[:, :, None]
