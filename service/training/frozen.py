"""The states that no gate can change, computed once and kept while they fit."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from service.model.features import read_features
from service.model.gate import GateConfig
from service.model.memory import Features
from service.model.pair import ModelPair
from service.training.branches import BranchAttention
from service.training.examples import Group

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class GroupStates:
    past: Tensor
    """The prompt's keys and values, from the first gated layer on."""
    entering: Tensor
    """The answer positions' residual stream where it meets the gate's first block."""
    bare: Tensor
    """Their output from the last layer with no gate. Empty except in replay."""

    @property
    def nbytes(self) -> int:
        return self.past.nbytes + self.entering.nbytes + self.bare.nbytes


class FrozenStates:
    """Keeps states up to `capacity` bytes, first come first kept, and recomputes the rest.

    Epochs visit everything equally often, so evicting would never add a hit.
    """

    def __init__(self, models: ModelPair, config: GateConfig, capacity: int):
        self.models, self._design = models, config.design
        self.decoder = models.content.decoder
        self.first_layer = min(config.layers, default=len(self.decoder.layers))
        self._room = capacity
        self._kept: dict[Hashable, Any] = {}

    def of_contexts(self, texts: Sequence[str], keep: Callable[[str], bool]) -> list[Features]:
        return self._get(texts, self._read_contexts, keep)

    def of_groups(self, groups: Sequence[Group], keep: bool) -> list[GroupStates]:
        return self._get(groups, self._read_groups, lambda _: keep)

    def _get(
        self,
        keys: Sequence[_Key],
        compute: Callable[[list[_Key]], list[Any]],
        keep: Callable[[_Key], bool],
    ) -> list[Any]:
        missing = [key for key in keys if key not in self._kept]
        fresh = dict(zip(missing, compute(missing), strict=True)) if missing else {}
        for key, value in fresh.items():
            if keep(key) and value.nbytes <= self._room:
                self._kept[key] = value
                self._room -= value.nbytes
        return [fresh.get(key) or self._kept[key] for key in keys]

    def _read_contexts(self, texts: list[str]) -> list[Features]:
        return read_features(self.models.content, self.models.context, self._design, texts)

    @torch.no_grad()
    def _read_groups(self, groups: list[Group]) -> list[GroupStates]:
        decoder, first = self.decoder, self.first_layer

        def embed(sequences: list[list[int]]) -> Tensor:
            flat = [token for sequence in sequences for token in sequence]
            return decoder.embed(torch.tensor(flat, device=decoder.device))

        # Reading the last prompt token too keeps one-token prompts from being a special case.
        reading = BranchAttention(decoder, [[len(group.prompt)] for group in groups])
        decoder.run(embed([group.prompt for group in groups]), reading)
        past = [kv[:, :, :, :-1] for kv in reading.keys_and_values()]

        attention = BranchAttention(decoder, [list(map(len, g.answers)) for g in groups], past)
        entering = decoder.run(embed([x for g in groups for x in g.inputs]), attention, stop=first)
        replay = any(group.replay for group in groups)
        bare = decoder.run(entering, attention, start=first) if replay else entering[:, :0]

        # Half precision halves the cache, and its rounding is far below quantisation's.
        exact = self.models.content.placement.quantization == "none"
        kept = decoder.dtype if exact or decoder.dtype.itemsize == 2 else torch.float16
        rows = [group.rows for group in groups]
        return [
            GroupStates(kv[first:].to(kept, copy=True), x.clone(), y.clone())
            for kv, x, y in zip(past, entering.split(rows), bare.split(rows), strict=True)
        ]
