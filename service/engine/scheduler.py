"""Decides which tokens each step computes. It knows nothing of tensors."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from service.engine.pages import PAGE_SIZE, PagePool, pages_for, prefix_keys


class Text:
    """Tokens to compute, and the pages that hold their keys and values."""

    def __init__(self, tokens: list[int], keys: list[bytes]):
        self.tokens, self.keys = tokens, keys
        """The keys are those of the leading pages, which others may share."""
        self.pages: list[int] = []
        self.computed = 0


class Sequence(Text):
    """A prompt and its answer, and the instruction that the answer attends to."""

    def __init__(self, prompt: list[int], salt: bytes = b"", instruction: list[int] | None = None):
        """Sequences share cached pages only with those of the same `salt`."""
        self.boundary = len(prompt) - 1
        """The first answer position. KV from here on depends on the gate, so it is never shared."""
        super().__init__(
            list(prompt), prefix_keys(prompt[: self.boundary // PAGE_SIZE * PAGE_SIZE], salt)
        )
        self.instruction = Text(instruction or [], prefix_keys(instruction or [], salt))
        self.length = len(prompt)
        """The most positions that it can come to hold."""
        self.admissions = 0
        self.cached = 0
        """How many prompt tokens the prefix cache supplied at first admission."""

    @property
    def most_pages(self) -> int:
        return pages_for(self.length) + pages_for(len(self.instruction.tokens))

    def guess(self, limit: int) -> list[int]:
        """Up to `limit` tokens that are likely to come next."""
        return []


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Work(Generic[S]):
    """Compute the positions from `start` to `stop`, and the instruction's in `reading`."""

    sequence: S
    start: int
    stop: int
    reading: range = range(0)
    draft: tuple[int, ...] = ()
    """The last positions' tokens, if they are guesses."""

    @property
    def answer_start(self) -> int:
        """The first of these positions that is an answer position; `stop` if none is."""
        return min(max(self.start, self.sequence.boundary), self.stop)


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the newest sequence gives its own up."""

    def __init__(self, pool: PagePool, max_running: int, chunk_tokens: int, free_rows: int = 0):
        """Guesses fill a step of up to `free_rows`, which costs little more than a step of one."""
        self.pool, self._max_running, self._chunk_tokens = pool, max_running, chunk_tokens
        self._free_rows = free_rows
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0

    def schedule(self) -> list[Work[S]]:
        """One token and any guesses for each decoding sequence, and `chunk_tokens` for the rest."""
        step: list[Work[S]] = []
        budget = self._chunk_tokens
        while len(step) < len(self.running) or (budget and self._admit()):
            sequence = self.running[len(step)]
            if not self._grow(sequence, len(sequence.tokens)):
                self._preempt()
                self.preemptions += 1
                continue
            instruction = sequence.instruction
            reading = self._advance(
                instruction, min(len(instruction.tokens) - instruction.computed, budget)
            )
            budget -= len(reading)
            count = len(sequence.tokens) - sequence.computed
            if instruction.computed < len(instruction.tokens):
                count = 0
            elif count > 1:
                count = min(count, budget)
                budget -= count
            own = self._advance(sequence, count)
            step.append(Work(sequence, own.start, own.stop, reading))
        return [self._extend(work) for work in step if work.reading or work.stop > work.start]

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
        for text in (sequence.instruction, sequence):
            acquired = self.pool.acquire(pages_for(len(text.tokens)), text.keys)
            if acquired is None:
                self._release(sequence)
                return False
            text.pages, text.computed = acquired[0], min(acquired[1] * PAGE_SIZE, len(text.tokens))
        if not sequence.admissions:
            sequence.cached = sequence.computed
        sequence.admissions += 1
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: S, length: int) -> bool:
        if (missing := pages_for(length) - len(sequence.pages)) > 0:
            acquired = self.pool.acquire(missing)
            if acquired is None:
                return False
            sequence.pages += acquired[0]
        return True

    def _extend(self, work: Work[S]) -> Work[S]:
        """Add guesses to a decoding sequence, and room for one more step, if pages abound."""
        sequence, running = work.sequence, len(self.running)
        room = sequence.length - work.stop
        if room <= 0 or work.stop != len(sequence.tokens) or self.pool.available <= 2 * running:
            return work
        draft = sequence.guess(min(self._free_rows // running - 1, room, PAGE_SIZE - 1))
        self._grow(sequence, work.stop + min(len(draft) + 1, room))
        return (
            Work(sequence, work.start, work.stop + len(draft), work.reading, (*draft,))
            if draft
            else work
        )

    def _advance(self, text: Text, count: int) -> range:
        start, stop = text.computed, text.computed + count
        text.computed = stop
        # A layer stores the whole step's keys before any row attends, so a sequence that is
        # admitted later in this same step can already share these pages.
        filled = pages_for(stop) if stop == len(text.tokens) else stop // PAGE_SIZE
        for index in range(start // PAGE_SIZE, min(filled, len(text.keys)) if count else 0):
            self.pool.publish(text.pages[index], text.keys[index])
        return range(start, stop)

    def _preempt(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: S) -> None:
        for text in (sequence, sequence.instruction):
            self.pool.release(text.pages)
            text.pages, text.computed = [], 0
