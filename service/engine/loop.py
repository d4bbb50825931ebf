"""The thread that owns the device."""

import logging
import math
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

import torch

from service.engine.batch import Step
from service.engine.contexts import ContextCache
from service.engine.futures import settle
from service.engine.jobs import AnyJob, Generation, Row, Scoring
from service.engine.kv_cache import KVCache
from service.engine.pages import PAGE_SIZE, PagePool
from service.engine.runner import Runner
from service.engine.scheduler import Scheduler, Work
from service.engine.sizing import kv_pages
from service.errors import OutOfMemory, Overloaded, SidegateError, TooLong, Unavailable
from service.model.content import ContentModel
from service.model.pair import ModelPair
from service.options import EngineOptions
from service.schemas import Load

_log = logging.getLogger(__name__)
_STEP_ROWS = {"cpu": (256, 12), "cuda": (2048, 32)}
"""The usual chunk, and the rows that a step can fill with guesses at little cost."""


class Loop:
    """Each step is schedule, run, deliver. Any thread may submit, drain and close.

    It runs jobs on any content model of the first one's shape, and keeps none of them alive.
    """

    def __init__(self, models: ModelPair, options: EngineOptions):
        decoder = models.content.decoder
        self._device, self.options = decoder.device, options
        pool = PagePool(kv_pages(models, options))
        self.kv_tokens = pool.size * PAGE_SIZE
        usual_chunk, free_rows = _STEP_ROWS[decoder.device.type]
        rows = options.chunk_tokens or usual_chunk, free_rows * options.speculate
        self._scheduler: Scheduler[AnyJob] = Scheduler(pool, options.max_running, *rows)
        self._cache = KVCache(decoder, pool.size)
        self._runners: WeakKeyDictionary[ContentModel, Runner] = WeakKeyDictionary()
        self._contexts = ContextCache(models.context, options.context_cache_bytes)

        self._changed = threading.Condition()
        self._jobs: set[AnyJob] = set()  # Everything submitted that still holds a place.
        self._arrived: list[AnyJob] = []
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="sidegate-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def load(self) -> Load:
        pool, running = self._scheduler.pool, len(self._scheduler.running)
        return Load(
            running=running,
            waiting=max(len(self._jobs) - running, 0),
            kv_pages_used=pool.size - pool.available,
            kv_pages=pool.size,
        )

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    @property
    def resident_bytes(self) -> int:
        """Of the content models that are deployed, or that running jobs still hold."""
        with self._changed:
            return sum(model.decoder.nbytes for model in self._runners)

    def runner(self, model: ContentModel) -> Runner:
        """For the loop's own thread."""
        with self._changed:
            if model not in self._runners:
                self._runners[model] = Runner(model, self._cache)
                self._contexts.keep_only({live.key for live in self._runners})
            return self._runners[model]

    def submit(self, jobs: Sequence[AnyJob], always: bool = False) -> None:
        """Accept all of a request's jobs, or none. `always` overrides the queue's bound."""
        if (longest := max(job.most_pages for job in jobs) * PAGE_SIZE) > self.kv_tokens:
            raise TooLong(
                f"The request needs {longest} tokens, and the KV cache holds {self.kv_tokens}."
            )
        with self._changed:
            if self._closed:
                raise Unavailable("The engine has stopped.")
            if not always and len(self._jobs) >= self.options.capacity:
                raise Overloaded()
            self._jobs.update(jobs)
            self._arrived += jobs
            self._changed.notify_all()

    def held(self) -> AbstractContextManager[object]:
        """Jobs that are submitted within this block arrive together."""
        return self._changed

    def drain(self) -> None:
        """Wait until no job is left."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not self._jobs)

    def close(self) -> None:
        """Stop after the current step; unfinished jobs fail."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        with self._changed:  # Let go of the device's memory, whoever still holds this object.
            self._runners.clear()
            self._cache.release()

    @torch.inference_mode()
    def _work(self) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            while self._take_arrivals():
                self._step(self._scheduler.schedule())
        except Exception:
            _log.exception("The engine has stopped.")
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
            for job in self._jobs:
                settle(job.future, Unavailable("The engine stopped before this request finished."))

    def _take_arrivals(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            self._scheduler.waiting += self._arrived
            self._arrived.clear()
            for job in [job for job in self._jobs if job.future.cancelled()]:
                self._retire(job)
            return not self._closed

    def _step(self, step: Step) -> None:
        try:
            self._deliver(step, self._run(step))
            return
        except _StepFailed:
            if self._device.type == "cuda":
                torch.cuda.synchronize()  # A fault that has ruined the device ends the engine.
        for work in step:  # Alone, each job shows whether the failure was its own.
            try:
                self._deliver([work], self._run([work]))
            except _StepFailed as failure:
                self._fail(work.sequence, failure.__cause__)
                self._scheduler.restart()  # Its pages were shared, but never written.
                return

    def _run(self, step: Step) -> dict[AnyJob, list[Row]]:
        try:
            by_model: dict[ContentModel, list[Work[AnyJob]]] = {}
            self._contexts.bind(work.sequence for work in step)
            for work in step:
                by_model.setdefault(work.sequence.model, []).append(work)
            results: dict[AnyJob, list[Row]] = {}
            for model, part in by_model.items():
                results |= self.runner(model).run(part)
            return results
        except Exception as error:
            raise _StepFailed from error

    def _deliver(self, step: Step, results: dict[AnyJob, list[Row]]) -> None:
        for work in step:
            job = work.sequence
            try:
                result = _accept(work, results[job])
            except Exception as error:
                self._fail(job, error)
                continue
            if result is not None:
                self._retire(job)
                settle(job.future, result)

    def _fail(self, job: AnyJob, error: BaseException | None) -> None:
        self._retire(job)
        if not isinstance(error, SidegateError):
            _log.error("A request failed in the engine.", exc_info=error)
            advice = "Send a shorter request, or lower the server's --chunk-tokens or --kv-tokens."
            error = (
                OutOfMemory(f"{self._device} ran out of memory for this request. {advice}")
                if OutOfMemory.caused(error)
                else SidegateError(f"The engine could not run this request: {error!r}")
            )
        settle(job.future, error)

    def _retire(self, job: AnyJob) -> None:
        self._scheduler.remove(job)
        with self._changed:
            self._jobs.discard(job)
            self._changed.notify_all()


class _StepFailed(Exception):
    pass


def _accept(work: Work[AnyJob], rows: list[Row]) -> object:
    job = work.sequence
    if not all(math.isfinite(row.logprob) for row in rows):
        raise SidegateError("The model's logits are not finite.", code="non_finite_logits")
    if isinstance(job, Scoring) and rows:
        return job.accept(work.answer_start, [row.logprob for row in rows])
    if isinstance(job, Generation) and rows and work.stop >= len(job.tokens):
        for row, guessed in zip(rows[-1 - len(work.draft) :], [*work.draft, None], strict=True):
            if (done := job.accept(row)) or row.token != guessed:
                return done
    return None
