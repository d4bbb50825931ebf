"""The states that no gate can change."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from service.model.features import read_features
from service.model.gate import GateConfig
from service.model.pair import ModelPair
from service.training.branches import Branch, Branches
from service.training.cache import StateCache, Tensors
from service.training.examples import Example, Group


class ContextStates(NamedTuple):
    features: Tensor
    instruction: Tensor
    """The content model's keys and values for it, from the gate's first layer on."""


class GroupStates(NamedTuple):
    past: Tensor
    """The prompt's keys and values from the gate's first layer on, without the shared opening."""
    entering: Tensor
    """The answer positions' residual stream where it meets the gate's first block."""
    taught: Tensor
    """The teacher's output from the last layer, for the examples that have one."""


class FrozenStates:
    def __init__(self, models: ModelPair, config: GateConfig, cache: StateCache):
        self.models, self._design, self.cache = models, config.design, cache
        self.decoder, self.first_layer = models.content.decoder, config.first_layer
        self.opening = models.content.prompts.opening
        self._opening: list[Tensor] = []
        self._opening = [kv.clone() for kv in self._read([self.opening])[0]]
        self._upper_opening = self._opening[0][self.first_layer :]

    def expect(self, passes: Iterable[Sequence[Group]]) -> None:
        """Announce passes to come, so that the cache keeps what they share."""
        for groups in passes:
            self.cache.expect([*groups, *_contexts_of(groups)])

    def of_contexts(self, groups: Sequence[Group]) -> dict[str, ContextStates]:
        texts = _contexts_of(groups)
        found = self.cache.get(texts, self._read_contexts)
        return {text: ContextStates(*one) for text, one in zip(texts, found, strict=True)}

    def of_groups(self, groups: Sequence[Group]) -> list[GroupStates]:
        return [GroupStates(*one) for one in self.cache.get(groups, self._read_groups)]

    def past(self, group: Group, states: GroupStates) -> list[Tensor]:
        """All keys and values before the group's answers, from the gate's first layer on."""
        return [self._upper_opening] * len(self._shared(group.prompt)) + [states.past]

    def _shared(self, tokens: list[int]) -> list[Tensor]:
        """The opening's keys and values, if more tokens follow it here."""
        return self._opening if tokens[:-1][: len(self.opening)] == self.opening else []

    def _embed(self, sequences: Iterable[list[int]]) -> Tensor:
        flat = [token for sequence in sequences for token in sequence]
        return self.decoder.embed(torch.tensor(flat, device=self.decoder.device))

    @torch.no_grad()
    def _read(self, sequences: Sequence[list[int]]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Each sequence's keys and values, and its last layer's output, after any opening."""
        pasts = [self._shared(tokens) for tokens in sequences]
        rests = [s[len(self.opening) * len(p) :] for s, p in zip(sequences, pasts, strict=True)]
        branches = [Branch(len(rest), past) for rest, past in zip(rests, pasts, strict=True)]
        attention = Branches(self.decoder, branches, range(len(self.decoder.layers)))
        x = self.decoder.run(self._embed(rests), attention)
        return attention.keys_and_values(), x.split(list(map(len, rests)))

    def _kept(self, x: Tensor) -> Tensor:
        """A copy. Half precision halves the cache, and its rounding is far below quantisation's."""
        exact = self.models.content.placement.quantization == "none" or x.itemsize == 2
        dtype = x.dtype if exact else torch.float16
        return x.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def _read_contexts(self, texts: list[str]) -> list[Tensors]:
        content, first = self.models.content, self.first_layer
        features = read_features(content, self.models.context, self._design, texts)
        kvs: Sequence[Tensor] = self._opening * len(texts)  # `single` keeps no layer of them.
        if first < len(self.decoder.layers):
            tokens = [content.prompts.instruction(text) for text in texts]
            own = zip(self._read(tokens)[0], tokens, strict=True)
            kvs = [kv[:, :, :, len(self.opening) - len(t) :] for kv, t in own]
        return [
            (self._kept(f), self._kept(kv[first:])) for f, kv in zip(features, kvs, strict=True)
        ]

    @torch.no_grad()
    def _read_groups(self, groups: list[Group]) -> list[Tensors]:
        decoder, first, depth = self.decoder, self.first_layer, len(self.decoder.layers)
        # Reading the last prompt token too keeps one-token prompts from being a special case.
        pasts = [kv[:, :, :, :-1] for kv in self._read([group.prompt for group in groups])[0]]
        before = {g: [*self._shared(g.prompt), kv] for g, kv in zip(groups, pasts, strict=True)}

        # Examples with one prompt and one answer share everything below the gate.
        answers = {(g, tuple(tokens)): tokens for g in groups for tokens in g.inputs}
        lengths = [len(tokens) for tokens in answers.values()]
        lower = Branches(decoder, [Branch(len(t), before[g]) for g, t in answers], range(first))
        x = decoder.run(self._embed(answers.values()), lower, stop=first)
        entering = dict(zip(answers, x.split(lengths), strict=True))

        members = [
            (g, e, tuple(t)) for g in groups for e, t in zip(g.examples, g.inputs, strict=True)
        ]
        bare = dict.fromkeys((g, t) for g, e, t in members if e.teacher == "bare")
        taught: dict[object, Tensor] = {}
        if bare:
            above = {g: [kv[first:] for kv in before[g]] for g, _ in bare}
            upper = Branches(
                decoder, [Branch(len(t), above[g]) for g, t in bare], range(first, depth)
            )
            x = decoder.run(torch.cat([entering[key] for key in bare]), upper, start=first)
            taught.update(zip(bare, x.split([len(t) for _, t in bare]), strict=True))
        if prompted := [(e, t) for _, e, t in members if e.teacher == "prompted"]:
            outputs = self._read([[*self._prompted(e), *t[1:]] for e, t in prompted])[1]
            taught.update(
                {(e, t): x[-len(t) :] for (e, t), x in zip(prompted, outputs, strict=True)}
            )

        states: list[Tensors] = []
        for group, past in zip(groups, pasts, strict=True):
            own = list(zip(group.examples, map(tuple, group.inputs), strict=True))
            rows = torch.cat([entering[group, t] for _, t in own])
            lessons = [taught[group if e.teacher == "bare" else e, t] for e, t in own if e.teacher]
            states.append((self._kept(past[first:]), rows, torch.cat([rows[:0], *lessons])))
        return states

    def _prompted(self, example: Example) -> list[int]:
        prompts = self.models.content.prompts
        return prompts.prompt(example.content, example.mode, example.context, example.history)


def _contexts_of(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(example.context for group in groups for example in group.examples))
