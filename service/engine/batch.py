"""Lays a step's work out as tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from service.engine.jobs import AnyJob, Bound
from service.engine.kv_cache import Chunk
from service.engine.pages import PAGE_SIZE, SCRATCH_PAGE, pages_for
from service.engine.scheduler import Work
from service.model.decoder import Decoder
from service.model.gate import Gate
from service.model.memory import Memory

Step = Sequence[Work[AnyJob]]
STACK_BYTES = 1 << 30


@dataclass(frozen=True)
class Steered:
    """Sequences under one gate, with equally many answer positions each."""

    gate: Gate
    memory: Memory
    overlap: Tensor
    rows: slice
    outputs: slice


@dataclass(frozen=True)
class Batch:
    """Single rows come first, grouped by gate; chunks of several rows follow."""

    inputs: Tensor
    """[3, rows]: tokens, positions and slots."""
    tables: Tensor
    """[single rows, pages]"""
    outputs: Tensor
    """The rows that get logits: all single rows, and the chunks' answer positions."""
    chunks: list[Chunk]
    steered: list[Steered]


class _Stack:
    """The contexts of jobs that decode together. It is rewritten only where the jobs change."""

    def __init__(self, like: Memory, sizes: tuple[int, int, int]):
        self.memory = like.blank(*sizes)
        self.overlap = torch.zeros_like(self.memory.tokens, dtype=torch.bool)
        self._serials = [-1] * sizes[0]

    def fill(self, jobs: Sequence[tuple[int, Bound]]) -> None:
        for index, (serial, bound) in enumerate(jobs):
            if self._serials[index] != serial:
                self._serials[index] = -1
                self.memory.write(index, bound.memory)
                self.overlap[index] = False
                self.overlap[index, : bound.overlap.shape[1]] = bound.overlap[0]
                self._serials[index] = serial


@dataclass
class _Layout:
    inputs: list[tuple[int, int, int]] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    steered: list[Steered] = field(default_factory=list)
    spans: dict[AnyJob, slice] = field(default_factory=dict)

    def add_single(self, token: int, position: int, pages: list[int]) -> None:
        self.outputs.append(len(self.inputs))
        slot = pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        self.inputs.append((token, position, slot))
        self.tables.append(pages)


class Batcher:
    def __init__(self, decoder: Decoder):
        self._device, self._table_width = decoder.device, pages_for(decoder.window)
        self._stacks: LRUCache[Hashable, _Stack] = LRUCache(
            STACK_BYTES, lambda stack: min(max(stack.memory.nbytes, STACK_BYTES // 32), STACK_BYTES)
        )

    def build(self, step: Step, padded: bool) -> tuple[Batch, dict[AnyJob, slice]]:
        """The batch, and where each job's answer positions lie among its outputs.

        `padded` rounds row counts up, so that few shapes recur.
        """
        layout = _Layout()
        singles: dict[Gate | None, list[Work[AnyJob]]] = {}
        for work in filter(is_single, step):
            steer = work.sequence.steer
            singles.setdefault(steer.checkpoint.gate if steer else None, []).append(work)
        for gate in sorted(singles, key=id):
            count = len(singles[gate])
            self._add_singles(layout, gate, singles[gate], _round_up(count) if padded else count)
        for work in step:
            if not is_single(work):
                self._add_chunk(layout, work)

        tables = np.zeros((len(layout.tables), self._table_width), np.int64)
        for row, pages in zip(tables, layout.tables, strict=True):
            row[: len(pages)] = pages
        inputs = np.array(layout.inputs, np.int64).T.copy()
        arrays = inputs, tables, np.array(layout.outputs, np.int64)
        a, b, c = (torch.from_numpy(array).to(self._device) for array in arrays)
        return Batch(a, b, c, layout.chunks, layout.steered), layout.spans

    def _add_singles(self, layout: _Layout, gate: Gate | None, step: Step, count: int) -> None:
        rows = slice(len(layout.inputs), len(layout.inputs) + count)
        for row, work in enumerate(step, rows.start):
            job = work.sequence
            layout.spans[job] = slice(row, row + 1)
            layout.add_single(job.tokens[work.start], work.start, job.pages)
        for _ in range(count - len(step)):
            layout.add_single(0, 0, [SCRATCH_PAGE])
        if gate is None:
            return
        jobs = [(job.serial, job.bound) for work in step if (job := work.sequence).bound]
        longest = max(bound.memory.tokens.shape[1] for _, bound in jobs)
        candidates = max(bound.memory.copies.shape[1] for _, bound in jobs)
        length = _round_up(max(longest, (candidates + 1) // 2, 32))
        key = gate.config, rows.start, count, length
        if key not in self._stacks:
            sizes = count, length, 2 * length if candidates else 0
            self._stacks[key] = _Stack(jobs[0][1].memory, sizes)
        stack = self._stacks[key]
        stack.fill(jobs)
        layout.steered.append(Steered(gate, stack.memory, stack.overlap, rows, rows))

    def _add_chunk(self, layout: _Layout, work: Work[AnyJob]) -> None:
        job, first = work.sequence, len(layout.inputs)
        slots = (np.array(job.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[
            : work.stop
        ]
        tokens, positions = job.tokens[work.start : work.stop], range(work.start, work.stop)
        layout.inputs += zip(tokens, positions, slots[work.start :].tolist(), strict=True)
        end = len(layout.inputs)
        layout.chunks.append(Chunk(slice(first, end), torch.from_numpy(slots).to(self._device)))

        answers = work.stop - work.answer_start
        outputs = layout.spans[job] = slice(len(layout.outputs), len(layout.outputs) + answers)
        layout.outputs += range(end - answers, end)
        if answers and job.steer and job.bound:
            gate, rows = job.steer.checkpoint.gate, slice(end - answers, end)
            layout.steered.append(Steered(gate, job.bound.memory, job.bound.overlap, rows, outputs))


def is_single(work: Work[AnyJob]) -> bool:
    """Whether the work is one answer position, as in decoding."""
    return work.answer_start == work.start == work.stop - 1


def _round_up(count: int) -> int:
    return 1 << (count - 1).bit_length()
