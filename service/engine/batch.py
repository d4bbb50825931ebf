"""Lays a step's work out as tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from torch import Tensor

from service.engine.jobs import AnyJob
from service.engine.pages import PAGE_SIZE, SCRATCH_PAGE
from service.engine.scheduler import Text, Work
from service.model.attention import SHORT_RUN, Places, Row, position_after, tiles
from service.model.content import ContentModel
from service.model.gate import Gate
from service.model.memory import Memory
from service.model.placement import upload
from service.model.ragged import Ragged

Step = Sequence[Work[AnyJob]]
STACK_BYTES = 1 << 30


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
        self.memory = like.blank(*sizes)
        self._serials = [-1] * sizes[0]

    def fill(self, memories: Sequence[tuple[int, Memory]]) -> None:
        for index, (serial, memory) in enumerate(memories):
            if self._serials[index] != serial:
                self._serials[index] = -1
                self.memory.write(index, memory)
                self._serials[index] = serial


@dataclass
class _Layout:
    window: int
    opening: int
    tokens: list[int] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)
    short: list[tuple[int, int]] = field(default_factory=list)
    long: list[tuple[int, int]] = field(default_factory=list)

    def add(self, text: Text, start: int, tokens: Sequence[int], job: AnyJob | None = None) -> None:
        """A run of rows. With `job` they are its answer positions, and see its instruction."""
        first, table, pages = len(self.rows), len(self.tables), text.pages
        end = len(job.instruction.tokens) if job else 0
        opening, boundary = min(self.opening, end), job.boundary if job else 0
        self.tokens += tokens
        self.tables.append(job.instruction.pages + pages if job else pages)
        for position in range(start, start + len(tokens)):
            slot = pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            after = position_after(end, position - boundary, self.window)
            self.rows.append((slot, position, table, opening, end, after))
        (self.short if len(tokens) <= SHORT_RUN else self.long).extend(tiles(first, len(tokens)))

    def pad(self, count: int) -> None:
        """Rows that belong to no tile, so that nothing attends from them."""
        self.tokens += [0] * count
        self.rows += [(SCRATCH_PAGE * PAGE_SIZE, 0, 0, 0, 0, 0)] * count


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
        layout, spans, steered = _Layout(self._window, self._opening), {}, []
        groups: dict[tuple[Gate | None, bool], list[Work[AnyJob]]] = {}
        for work in step:
            spans[work.sequence], steer = slice(0, 0), work.sequence.steer
            if (count := work.stop - work.answer_start) > 0:
                key = steer.checkpoint.gate if steer else None, count > SHORT_RUN
                groups.setdefault(key, []).append(work)
        for (gate, _), members in sorted(groups.items(), key=lambda item: id(item[0][0])):
            first, lengths = len(layout.rows), [w.stop - w.answer_start for w in members]
            if padded:
                lengths = [_round_up(max(lengths))] * _round_up(len(members))
            for work, length in zip(members, lengths, strict=False):
                job, start, row = work.sequence, work.answer_start, len(layout.rows)
                # A step that runs ahead has its token only on the device.
                layout.add(job, start, [*job.tokens[start : work.stop], *work.draft] or [0], job)
                spans[job] = slice(row, len(layout.rows))
                layout.pad(row + length - len(layout.rows))
            layout.pad(first + sum(lengths) - len(layout.rows))
            layout.short += [(0, 0)] * (len(lengths) - len(members))
            layout.tables += [[]] * (len(lengths) - len(members))
            if gate:
                memory = self._stack(gate, members, len(steered), len(lengths), padded)
                rows = slice(first, len(layout.rows))
                steered.append(Steered(gate, memory, Ragged(lengths, self._device), rows))
        answers = len(layout.rows)
        for work in step:
            job, reading = work.sequence, work.reading
            if reading:
                layout.add(
                    job.instruction,
                    reading.start,
                    job.instruction.tokens[reading.start : reading.stop],
                )
            if work.answer_start > work.start:
                layout.add(job, work.start, job.tokens[work.start : work.answer_start])
        return self._upload(layout, answers, steered), spans

    def _stack(self, gate: Gate, step: Step, place: int, count: int, padded: bool) -> Memory:
        memories = [(job.serial, job.bound.memory) for work in step if (job := work.sequence).bound]
        if count == 1 and not padded:
            return memories[0][1]
        rows, words = (max(memory[part].shape[1] for _, memory in memories) for part in (1, 2))
        sizes = _round_up(count), *(_round_up(max(n, 256 if padded else 32)) for n in (rows, words))
        key = gate.config, place, sizes
        if key not in self._stacks:
            self._stacks[key] = _Stack(memories[0][1], (sizes[0], sizes[1], sizes[2]))
        stack = self._stacks[key]
        stack.fill(memories)
        return (
            stack.memory if count == sizes[0] else Memory(*(part[:count] for part in stack.memory))
        )

    def _upload(self, layout: _Layout, answers: int, steered: list[Steered]) -> Batch:
        width = _round_up(max(64, *map(len, layout.tables)))
        tables = np.zeros((len(layout.tables), width), np.int64)
        for row, pages in zip(tables, layout.tables, strict=True):
            row[: len(pages)] = pages
        lists = layout.tokens, layout.rows, layout.short, layout.long
        arrays = [np.asarray(x, np.int64).ravel() for x in (*lists, tables)]
        # Each part starts on a 16-byte boundary, or Triton would compile a kernel for each case.
        arrays = [part for x in arrays for part in (x, np.zeros(len(x) % 2, np.int64))]
        numbers = upload(np.concatenate(arrays), self._device)
        tokens, rows, short, long, pages = numbers.split([len(x) for x in arrays])[::2]
        runs = short.view(-1, 2), long.view(-1, 2)
        places = Places(rows.view(-1, 6), pages.view(-1, width), PAGE_SIZE, *runs)
        return Batch(numbers, tokens, places, answers, steered)


def is_decoding(work: Work[AnyJob]) -> bool:
    """Whether the work is one answer position, and any guesses after it."""
    return not work.reading and work.answer_start == work.start == work.stop - len(work.draft) - 1


def _round_up(count: int) -> int:
    return 1 << (count - 1).bit_length()
