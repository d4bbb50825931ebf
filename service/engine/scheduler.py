"""Decides which tokens each step computes. It knows nothing of tensors."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from service.engine.pages import PAGE_SIZE, PagePool, pages_for, prefix_keys


class Sequence:
    """Tokens to compute, and the pages that hold their keys and values."""

    def __init__(self, prompt: list[int], salt: bytes = b""):
        """Sequences share cached prefixes only with those of the same `salt`."""
        self.tokens = list(prompt)
        self.boundary = len(prompt) - 1
        """The first answer position. KV from here on depends on the gate, so it is never shared."""
        self.keys = prefix_keys(prompt[:-1], salt)
        self.pages: list[int] = []
        self.computed = 0
        self.cached: int | None = None
        """How many prompt tokens the prefix cache supplied at first admission."""


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Work(Generic[S]):
    """Compute the positions from `start` up to `stop`."""

    sequence: S
    start: int
    stop: int

    @property
    def answer_start(self) -> int:
        """The first of these positions that is an answer position; `stop` if none is."""
        return min(max(self.start, self.sequence.boundary), self.stop)


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the newest sequence gives its own up."""

    def __init__(self, pool: PagePool, max_running: int, chunk_tokens: int):
        self.pool, self._max_running, self._chunk_tokens = pool, max_running, chunk_tokens
        self.waiting: deque[S] = deque()
        self.running: list[S] = []

    def schedule(self) -> list[Work[S]]:
        """One token for each decoding sequence, and up to `chunk_tokens` for the rest."""
        step: list[Work[S]] = []
        budget = self._chunk_tokens
        while len(step) < len(self.running) or (budget and self._admit()):
            sequence = self.running[len(step)]
            if not self._grow(sequence):
                self._preempt()
                continue
            count = len(sequence.tokens) - sequence.computed
            if count > 1:
                count = min(count, budget)
                budget -= count
            step.append(self._advance(sequence, count))
        return [work for work in step if work.stop > work.start]

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def restart(self) -> None:
        """Distrust every page, after a step that did not finish."""
        while self.running:
            self._preempt()
        self.pool.forget()

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._max_running:
            return False
        sequence = self.waiting[0]
        acquired = self.pool.acquire(pages_for(len(sequence.tokens)), sequence.keys)
        if acquired is None:
            return False
        sequence.pages, sequence.computed = acquired[0], acquired[1] * PAGE_SIZE
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: S) -> bool:
        if len(sequence.tokens) > len(sequence.pages) * PAGE_SIZE:
            acquired = self.pool.acquire(1)
            if acquired is None:
                return False
            sequence.pages += acquired[0]
        return True

    def _advance(self, sequence: S, count: int) -> Work[S]:
        work = Work(sequence, sequence.computed, sequence.computed + count)
        sequence.computed = work.stop
        # A layer stores the whole step's keys before any row attends, so a sequence that is
        # admitted later in this same step can already share these pages.
        for index in range(
            work.start // PAGE_SIZE, min(work.stop // PAGE_SIZE, len(sequence.keys))
        ):
            self.pool.publish(sequence.pages[index], sequence.keys[index])
        return work

    def _preempt(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
