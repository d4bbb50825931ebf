"""One gate applied to the answer positions of one forward pass."""

import torch
from torch import Tensor

from service.model.gate import Gate
from service.model.memory import Memory
from service.model.ragged import Ragged


class Steering:
    """Steers a run of sequences, each with its own context. It lives for one forward pass.

    `rows` are the sequences' answer positions in the packed batch and `outputs` the same among
    the rows that get logits; both are contiguous. `tokens` are the inputs at those positions.
    """

    def __init__(
        self,
        gate: Gate,
        memory: Memory,
        overlap: Tensor,
        ragged: Ragged,
        tokens: Tensor,
        rows: slice,
        outputs: slice,
    ):
        self._gate, self._memory, self._ragged, self._tokens = gate, memory, ragged, tokens
        self._rows, self.outputs = rows, outputs
        self._bias = gate.attention_bias(memory, overlap)
        self._openings: list[Tensor] = []
        self.pointed: tuple[Tensor, Tensor] | None = None
        """The pointer's candidate tokens and its attention over them, for each row."""

    @property
    def openings(self) -> Tensor:
        """Each row's mean gate value, over all blocks."""
        return torch.cat(self._openings, dim=1).float().mean(dim=1)

    def before_layer(self, layer: int, x: Tensor) -> Tensor:
        layers = self._gate.config.layers
        if layer not in layers:
            return x
        return _replace(x, self._rows, self._block(layers.index(layer), x[self._rows]))

    def before_head(self, x: Tensor) -> Tensor:
        steered = self._block(-1, x[self.outputs])
        return _replace(x, self.outputs, self._gate.norm(steered) if self._gate.norm else steered)

    def after_head(self, x: Tensor, logits: Tensor) -> Tensor:
        if not self._gate.pointer:
            return logits
        candidates, attention, strength = self._gate.pointer(
            x[self.outputs], self._tokens, self._memory, self._bias[:, -1], self._ragged
        )
        self.pointed = candidates, attention
        own = logits if len(candidates) == len(logits) else logits[self.outputs]
        own.scatter_add_(1, candidates, attention * strength)
        return logits

    def _block(self, index: int, x: Tensor) -> Tensor:
        kv, bias = self._memory.kv[:, :, index], self._bias[:, :-1]
        update, opening = self._gate.blocks[index](x, kv, bias, self._ragged)
        self._openings.append(opening)
        steered: Tensor = x + update
        return steered


def _replace(x: Tensor, rows: slice, values: Tensor) -> Tensor:
    return values if len(values) == len(x) else x.slice_scatter(values, 0, rows.start, rows.stop)
