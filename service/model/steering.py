"""One gate applied to the answer positions of one forward pass."""

import torch
from torch import Tensor

from service.model.gate import Gate
from service.model.memory import Memory
from service.model.ragged import Ragged


class Steering:
    """Steers a run of sequences, each with its own context. It lives for one forward pass.

    `rows` are the sequences' answer positions among the batch's `tokens`, and among its logits.
    """

    def __init__(self, gate: Gate, memory: Memory, ragged: Ragged, rows: slice, tokens: Tensor):
        self._gate, self._memory, self._ragged = gate, memory, ragged
        self.rows, self._tokens = rows, tokens[rows]
        self.layers = gate.config.layers
        self._openings: list[Tensor] = []
        self.openness: dict[int, Tensor] = {}
        """By layer, once its block has run: how far each row's heads look at the instruction."""
        self.pointed: tuple[Tensor, Tensor] | None = None
        """The pointer's candidate tokens and its attention over them, for each row."""

    @property
    def openings(self) -> Tensor:
        """Each row's mean gate value, over all blocks."""
        return torch.cat(self._openings, dim=1).mean(dim=1, dtype=torch.float32)

    def before_layer(self, layer: int, x: Tensor) -> Tensor:
        if layer not in self.layers:
            return x
        steered, openness = self._block(self.layers.index(layer), x[self.rows])
        self.openness.update(enumerate(openness, layer))
        return _replace(x, self.rows, steered)

    def before_head(self, x: Tensor) -> Tensor:
        steered, _ = self._block(-1, x[self.rows])
        return _replace(x, self.rows, self._gate.norm(steered) if self._gate.norm else steered)

    def after_head(self, x: Tensor, logits: Tensor) -> Tensor:
        if not self._gate.pointer:
            return logits
        own = logits if len(self._tokens) == len(logits) else logits[self.rows]
        kernel = self._gate.pointer.kernel
        if kernel and self._memory.spellings.shape[1] <= kernel.most_words:
            kernel(x[self.rows], self._tokens, own, self._memory, self._ragged.owners)
            return logits
        candidates, attention, boost = self._gate.pointer(
            x[self.rows], self._tokens, own, self._memory, self._ragged
        )
        self.pointed = candidates, attention
        if own.requires_grad:  # The pointer's gradient needs the logits as they were.
            return _replace(logits, self.rows, own.scatter_add(1, candidates, boost))
        own.scatter_add_(1, candidates, boost)
        return logits

    def _block(self, index: int, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        kv, bias = self._memory.kv[:, :, index], self._memory.bias
        steered, opening, openness = self._gate.blocks[index](x, kv, bias, self._ragged)
        self._openings.append(opening)
        return steered, openness


def _replace(x: Tensor, rows: slice, values: Tensor) -> Tensor:
    return values if len(values) == len(x) else x.slice_scatter(values, 0, rows.start, rows.stop)
