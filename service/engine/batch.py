"""Lays a step's work out as tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from cachetools import LRUCache
from torch import Tensor

from service.engine.jobs import AnyJob
from service.engine.pages import PAGE_SIZE, SCRATCH_PAGE
from service.engine.scheduler import Work
from service.model.attention import SHORT_RUN, Instruction, Layout, Places
from service.model.content import ContentModel
from service.model.gate import Gate
from service.model.memory import Memory
from service.model.ragged import Ragged

Step = Sequence[Work[AnyJob]]
STACK_BYTES = 1 << 30
_SPARE_ROWS = 16  # So that the request's own row does not double a context of a round size.


class Steered(NamedTuple):
    """The answer positions of the sequences under one gate."""

    gate: Gate
    memory: Memory
    ragged: Ragged
    rows: slice


@dataclass(frozen=True)
class Batch:
    """Answer positions come first, grouped by gate. Prompts and instructions follow."""

    numbers: Tensor
    """The one buffer that holds `tokens` and `places`."""
    tokens: Tensor
    places: Places
    answers: int
    steered: list[Steered]


class _Stack:
    """The contexts of jobs that run together. It is rewritten only where the jobs change."""

    def __init__(self, like: Memory, sizes: tuple[int, int, int]):
        self.memory, self.sizes = like.blank(*sizes), sizes
        self._serials = [-1] * sizes[0]

    def fill(self, memories: Sequence[tuple[int, Memory]]) -> None:
        for index, (serial, memory) in enumerate(memories):
            if self._serials[index] != serial:
                self._serials[index] = -1
                self.memory.write(index, memory)
                self._serials[index] = serial


class Batcher:
    def __init__(self, model: ContentModel):
        self._device, self._window = model.decoder.device, model.decoder.window
        self._opening = len(model.prompts.opening)
        self._stacks: LRUCache[Hashable, _Stack] = LRUCache(
            STACK_BYTES, lambda stack: min(max(stack.memory.nbytes, STACK_BYTES // 32), STACK_BYTES)
        )

    def build(self, step: Step, padded: bool) -> tuple[Batch, dict[AnyJob, slice]]:
        """The batch, and where each job's answer positions lie in it.

        `padded` rounds a decoding step's sizes up, so that few shapes recur.
        """
        layout, spans = Layout(PAGE_SIZE, self._window), {w.sequence: slice(0, 0) for w in step}
        tokens: list[int] = []
        steered: list[Steered] = []
        for gate, members in _answering(step):
            first, lengths = len(tokens), [work.stop - work.answer_start for work in members]
            if padded:
                lengths = [_round_up(max(lengths))] * _round_up(len(members))
            for length, work in zip_longest(lengths, members):
                top = len(tokens)
                if work:
                    job, own = work.sequence, range(work.answer_start, work.stop)
                    layout.add(job.pages, own, self._instruction(job))
                    tokens += [*job.tokens[own.start : own.stop], *work.draft]
                    spans[job] = slice(top, top + len(own))
                else:
                    layout.add([], range(0))
                layout.pad(top + length, SCRATCH_PAGE * PAGE_SIZE)
                tokens += [0] * (top + length - len(tokens))
            if gate:
                memory = self._stack(gate, members, len(steered), len(lengths), padded)
                ragged = Ragged(lengths, self._device)
                steered.append(Steered(gate, memory, ragged, slice(first, len(tokens))))
        answers = len(tokens)
        for work in step:
            job = work.sequence
            for text, own in (
                (job.instruction, work.reading),
                (job, range(work.start, work.answer_start)),
            ):
                if own:
                    layout.add(text.pages, own)
                    tokens += text.tokens[own.start : own.stop]
        return Batch(*layout.upload(tokens, self._device), answers, steered), spans

    def _instruction(self, job: AnyJob) -> Instruction:
        end = len(job.instruction.tokens)
        return Instruction(job.instruction.pages, min(self._opening, end), end, end - job.boundary)

    def _stack(self, gate: Gate, step: Step, place: int, count: int, padded: bool) -> Memory:
        memories = [(job.serial, job.bound.memory) for work in step if (job := work.sequence).bound]
        if count == 1 and not padded:
            return memories[0][1]
        rows, words = (max(memory[part].shape[1] for _, memory in memories) for part in (1, 2))
        least = 256 if padded else 16
        rows = _round_up(max(rows - _SPARE_ROWS, least)) + _SPARE_ROWS
        sizes = _round_up(count), rows, _round_up(max(words, least))
        key = gate.config, place, padded and sizes  # Only graphs need a stack of every shape kept.
        stack = self._stacks.get(key)
        if not stack or stack.sizes[0] < count or stack.sizes[1:] != sizes[1:]:
            stack = self._stacks[key] = _Stack(memories[0][1], sizes)
        stack.fill(memories)
        return stack.memory if padded else Memory(*(part[:count] for part in stack.memory))


def _answering(step: Step) -> list[tuple[Gate | None, Step]]:
    """The work with answer positions, by gate. Long runs go apart, or the rest would be padded."""
    groups: dict[tuple[Gate | None, bool], list[Work[AnyJob]]] = {}
    for work in step:
        if (count := work.stop - work.answer_start) > 0:
            gate = work.sequence.steer.checkpoint.gate if work.sequence.steer else None
            groups.setdefault((gate, count > SHORT_RUN), []).append(work)
    return sorted(
        ((gate, own) for (gate, _), own in groups.items()), key=lambda group: id(group[0])
    )


def is_decoding(work: Work[AnyJob]) -> bool:
    """Whether the work is one answer position, and any guesses after it."""
    return not work.reading and work.answer_start == work.start == work.stop - len(work.draft) - 1


def _round_up(count: int) -> int:
    return 1 << (count - 1).bit_length()
