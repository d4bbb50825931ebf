"""Teacher-forced passes over groups of examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from service.model.gate import Gate
from service.model.memory import Features, find_overlap
from service.model.ragged import Ragged
from service.model.steering import Steering
from service.training.branches import BranchAttention
from service.training.examples import Example, Group
from service.training.frozen import FrozenStates, GroupStates

_PASS_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    states: list[GroupStates]
    contexts: dict[str, Features]

    @classmethod
    def read(
        cls,
        frozen: FrozenStates,
        groups: list[Group],
        keep_groups: bool = False,
        keep_context: Callable[[str], bool] = lambda _: False,
    ) -> "Batch":
        texts = list(dict.fromkeys(e.context for group in groups for e in group.examples))
        contexts = dict(zip(texts, frozen.of_contexts(texts, keep_context), strict=True))
        return cls(groups, frozen.of_groups(groups, keep_groups), contexts)

    def labels(self) -> Tensor:
        flat = [token for group in self.groups for answer in group.answers for token in answer]
        return torch.tensor(flat, device=self.states[0].entering.device)


def split_into_passes(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Batch groups of like shape, which bounds both memory and padding."""

    def kind(group: Group) -> tuple[bool, int]:
        return group.replay, (group.longest_context // 64).bit_length()

    def size(group: Group) -> int:
        return len(group.prompt) + group.rows + len(group.examples) * group.longest_context // 4

    current: list[Group] = []
    for group in sorted(groups, key=lambda group: (kind(group), size(group))):
        if current and (
            kind(group) != kind(current[0]) or size(group) * (len(current) + 1) > _PASS_TOKENS
        ):
            yield current
            current = []
        current.append(group)
    if current:
        yield current


def steered_logits(frozen: FrozenStates, gate: Gate, batch: Batch) -> tuple[Tensor, Steering]:
    """Logits at every answer position of the batch, example after example."""
    decoder, groups = frozen.decoder, batch.groups
    index = {text: number for number, text in enumerate(batch.contexts)}
    owners = [index[example.context] for group in groups for example in group.examples]
    memory = gate.encode(list(batch.contexts.values()), decoder.embed)
    memory = memory.select(torch.tensor(owners, device=decoder.device))
    per_group = memory.tokens.split([len(group.examples) for group in groups])
    overlap = torch.cat([find_overlap(t, g.prompt) for t, g in zip(per_group, groups, strict=True)])

    inputs = [tokens for group in groups for tokens in group.inputs]
    tokens = torch.tensor([token for tokens in inputs for token in tokens], device=decoder.device)
    ragged, everything = Ragged(list(map(len, inputs)), decoder.device), slice(0, len(tokens))
    steering = Steering(gate, memory, overlap, ragged, tokens, everything, everything)

    branches = [list(map(len, group.answers)) for group in groups]
    past = [states.past for states in batch.states]
    attention = BranchAttention(decoder, branches, past, frozen.first_layer)
    x = torch.cat([states.entering for states in batch.states])
    x = decoder.run(x, attention, [steering], start=frozen.first_layer)
    return decoder.logits(x, [steering]), steering


@dataclass(frozen=True)
class Score:
    logprobs: list[float]
    exact: bool
    """Every answer token is the most likely one, so greedy decoding writes exactly the target."""

    @property
    def loss(self) -> float:
        return -sum(self.logprobs) / len(self.logprobs)


@torch.no_grad()
def score(frozen: FrozenStates, gate: Gate, groups: Sequence[Group]) -> dict[Example, Score]:
    scores = {}
    for part in split_into_passes(groups):
        batch = Batch.read(frozen, part)
        logits, labels = steered_logits(frozen, gate, batch)[0], batch.labels()
        lengths = [len(answer) for group in part for answer in group.answers]
        logprobs = (-F.cross_entropy(logits, labels, reduction="none")).split(lengths)
        hits = (logits.argmax(dim=1) == labels).split(lengths)
        examples = [example for group in part for example in group.examples]
        for example, values, hit in zip(examples, logprobs, hits, strict=True):
            scores[example] = Score(values.tolist(), bool(hit.all()))
    return scores
