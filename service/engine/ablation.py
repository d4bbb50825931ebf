"""Combines an ablation's scoring jobs into its result."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

from service.engine.detokenizer import Detokenizer
from service.engine.jobs import Scoring, settle
from service.schemas import AblatedToken, Ablation

T = TypeVar("T")


@dataclass(frozen=True)
class Comparison:
    """One answer, scored with the context, without it, and with the decoy."""

    steered: Scoring
    bare: Scoring
    decoy: Scoring | None

    @property
    def jobs(self) -> list[Scoring]:
        return [job for job in (self.bare, self.steered, self.decoy) if job]

    def result(self) -> Ablation:
        answer = self.bare.answer
        steered, bare = (_losses(job) for job in (self.steered, self.bare))
        decoy = _losses(self.decoy) if self.decoy else None
        text = Detokenizer()
        return Ablation(
            loss_with_context=fmean(steered),
            loss_without_context=fmean(bare),
            loss_with_decoy_context=fmean(decoy) if decoy else None,
            contribution_pct=100 * (fmean(bare) - fmean(steered)) / max(fmean(bare), 1e-8),
            tokens=[
                AblatedToken(
                    text=text.push(self.bare.model.tokenizer.token_bytes(token)),
                    id=token,
                    loss_with_context=steered[index],
                    loss_without_context=bare[index],
                    loss_with_decoy_context=decoy[index] if decoy else None,
                )
                for index, token in enumerate(answer)
            ],
            checkpoints=self.steered.checkpoints,
        )


def _losses(job: Scoring) -> list[float]:
    return [0.0 - logprob for logprob in job.future.result()]


def when_all(parts: Sequence[Future[Any]], combine: Callable[[], T]) -> Future[T]:
    """A future for `combine()`. It fails with the first part; ending it cancels the rest."""
    whole: Future[T] = Future()
    pending, lock, finish = set(parts), threading.Lock(), [combine]

    def part_done(part: Future[Any]) -> None:
        with lock:
            pending.discard(part)
            last = not pending
        if not part.cancelled() and (error := part.exception()):
            settle(whole, error)
        elif last and not part.cancelled():
            for once in finish.copy():
                settle(whole, once())

    def whole_done(_: Future[T]) -> None:
        finish.clear()  # The callbacks form a cycle, which must not keep a model alive.
        for part in parts:
            part.cancel()

    whole.add_done_callback(whole_done)
    for part in parts:
        part.add_done_callback(part_done)
    return whole
