"""Teacher-forced passes over groups of examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from service.model.gate import Gate
from service.model.ragged import Ragged
from service.model.steering import Steering
from service.training.branches import Branch, Branches
from service.training.examples import Example, Group
from service.training.frozen import FrozenStates

_PASS_TOKENS = 3072
_LONGEST_PASS = 1024  # Answer positions, each with a row of logits and their gradients.


def split_into_passes(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Batch groups whose contexts are alike in length, which bounds both memory and padding."""

    def kind(group: Group) -> int:
        return (group.longest_context // 96).bit_length()

    current: list[Group] = []
    tokens = rows = 0
    for group in sorted(groups, key=kind):
        size = len(group.prompt) + group.rows + len(group.examples) * group.longest_context // 2
        tokens, rows = tokens + size, rows + group.rows
        full = tokens > _PASS_TOKENS or rows > _LONGEST_PASS
        if current and (full or kind(group) != kind(current[0])):
            yield current
            current, tokens, rows = [], size, group.rows
        current.append(group)
    if current:
        yield current


@dataclass(frozen=True)
class Pass:
    """The gate's output at every answer position of some groups, example after example."""

    examples: list[Example]
    lengths: list[int]
    labels: Tensor
    logprobs: Tensor
    losses: Tensor
    """Cross-entropy, or the divergence from the teacher where there is one."""
    pointed: tuple[Tensor, Tensor] | None


class Inputs:
    """What the frozen models supply for one pass."""

    def __init__(self, frozen: FrozenStates, groups: Sequence[Group]):
        self._frozen, self._groups, self._decoder = frozen, groups, frozen.decoder
        self._contexts, self._states = frozen.of_contexts(groups), frozen.of_groups(groups)
        self._examples = [example for group in groups for example in group.examples]
        self._lengths = [len(answer) for group in groups for answer in group.answers]

    def run(self, gate: Gate) -> Pass:
        logits, steering = self._logits(gate)
        logprobs = logits.log_softmax(dim=1)
        labels = self._tensor([t for g in self._groups for answer in g.answers for t in answer])
        flags = [bool(e.teacher) for e in self._examples]
        taught = self._tensor(flags).repeat_interleave(self._tensor(self._lengths)).nonzero()[:, 0]
        losses = F.nll_loss(logprobs, labels, reduction="none")
        if len(taught):
            teacher = self._decoder.logits(torch.cat([states.taught for states in self._states]))
            likely = teacher.log_softmax(dim=1)
            divergence = (likely.exp() * (likely - logprobs[taught])).sum(dim=1)
            losses = losses.index_copy(0, taught, divergence)
        return Pass(self._examples, self._lengths, labels, logprobs, losses, steering.pointed)

    def _logits(self, gate: Gate) -> tuple[Tensor, Steering]:
        frozen, decoder, groups = self._frozen, self._decoder, self._groups
        index = {text: number for number, text in enumerate(self._contexts)}
        memory = gate.encode([c.features.to(decoder.dtype) for c in self._contexts.values()])
        memory = memory.select(self._tensor([index[e.context] for e in self._examples]))
        words = [frozen.models.content.speller(e.context, e.content) for e in self._examples]
        memory = gate.add_words(memory, words, decoder.embed)

        tokens = self._tensor([t for group in groups for inputs in group.inputs for t in inputs])
        ragged = Ragged(self._lengths, decoder.device)
        steering = Steering(gate, memory, ragged, slice(0, len(tokens)), tokens)
        branches = [
            Branch(
                len(answer),
                frozen.past(group, states),
                self._contexts[example.context].instruction,
                len(frozen.opening),
            )
            for group, states in zip(groups, self._states, strict=True)
            for example, answer in zip(group.examples, group.answers, strict=True)
        ]
        layers = range(frozen.first_layer, len(decoder.layers))
        x = torch.cat([states.entering for states in self._states])
        x = decoder.run(x, Branches(decoder, branches, layers, steering), [steering], layers.start)
        return decoder.logits(x, [steering]), steering

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self._decoder.device)


@dataclass(frozen=True)
class Score:
    loss: float
    """What training lowers, per token."""
    logprobs: list[float]
    exact: bool
    """Every answer token is the most likely one, so greedy decoding writes exactly the target."""

    @property
    def target_loss(self) -> float:
        return -sum(self.logprobs) / len(self.logprobs)


@torch.no_grad()
def score(frozen: FrozenStates, gate: Gate, groups: Sequence[Group]) -> dict[Example, Score]:
    scores = {}
    for part in split_into_passes(groups):
        done = Inputs(frozen, part).run(gate)
        chosen = done.logprobs.gather(1, done.labels[:, None])[:, 0]
        columns = done.losses, chosen, done.logprobs.argmax(dim=1) == done.labels
        each = (column.cpu().split(done.lengths) for column in columns)
        for example, losses, logprobs, hits in zip(done.examples, *each, strict=True):
            scores[example] = Score(losses.mean().item(), logprobs.tolist(), bool(hits.all()))
    return scores
