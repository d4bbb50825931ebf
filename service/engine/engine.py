"""The engine's public face."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from service.engine.ablation import Comparison
from service.engine.deployment import Deployment
from service.engine.futures import when_all
from service.engine.jobs import join
from service.engine.loop import Loop
from service.engine.requests import JobBuilder
from service.errors import SidegateError, Unavailable
from service.model.pair import ModelPair
from service.model.prompts import Turn
from service.options import EngineOptions
from service.schemas import AblateRequest, Ablation, Done, GenerateRequest, Info, Token
from service.store.gates import Checkpoint


class Engine:
    """Its methods are thread-safe, and refuse a bad request before any work starts.

    Cancelling a returned future frees the request's place within a step. A request keeps the
    deployment that it arrived under, whatever is deployed while it runs. Requests share cache
    entries only with those of the same `caller`.
    """

    def __init__(self, models: ModelPair, options: EngineOptions | None = None):
        self.loop = Loop(models, options or EngineOptions())
        self._turns = threading.Condition()
        self._building = threading.Lock()  # Many threads at once would starve others of the GIL.
        self._arriving = 0
        self.paused = False
        self.deploy(Deployment(models))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.close()

    @property
    def alive(self) -> bool:
        return self.paused or self.loop.alive

    @property
    def deployment(self) -> Deployment:
        if self._deployment is None:
            raise Unavailable("No content model is loaded.")
        return self._deployment

    def generate(
        self,
        request: GenerateRequest,
        on_token: Callable[[Token], object] | None = None,
        history: Sequence[Turn] = (),
        caller: str = "",
    ) -> Future[Done]:
        """`on_token` runs on the engine's thread, so it must return quickly. `history` is the
        turns before the content."""
        with self._arrival() as deployment:
            gate = deployment.find_gate(request.gate)
            builder = JobBuilder(deployment.models, caller)
            with self._building:
                jobs = builder.generations(request, gate, on_token, history, self.loop.kv_tokens)
            self.loop.submit(jobs)
        parts = [job.future for job in jobs]
        if len(parts) == 1:
            return parts[0]
        return when_all(parts, lambda: join([part.result() for part in parts]))

    def score(self, item: AblateRequest, history: Sequence[Turn] = ()) -> Future[list[float]]:
        """The log-probability of each token that `ablate` would score, with no controls."""
        with self._arrival() as deployment:
            gate = deployment.find_gate(item.gate)
            job = JobBuilder(deployment.models).scoring(item, item.context, gate, history)
            self.loop.submit([job])
        return job.future

    def ablate(self, items: Sequence[AblateRequest], caller: str = "") -> Future[list[Ablation]]:
        with self._arrival() as deployment:
            builder, comparisons = JobBuilder(deployment.models, caller), []
            for index, item in enumerate(items):
                try:
                    gate = deployment.find_gate(item.gate)
                    with self._building:
                        comparisons.append(builder.comparison(item, gate))
                except SidegateError as error:
                    if len(items) > 1:
                        error.args = (f"items.{index}: {error}",)
                    raise
            return self.compare(comparisons)

    def compare(
        self, comparisons: list[Comparison], always: bool = False
    ) -> Future[list[Ablation]]:
        jobs = list(dict.fromkeys(job for one in comparisons for job in one.jobs))
        self.loop.submit(jobs, always)
        return when_all([job.future for job in jobs], lambda: [c.result() for c in comparisons])

    def info(self) -> Info:
        return self._describe(self.loop)

    def activate(self, checkpoint: Checkpoint) -> None:
        """Make a gate the default, trusting it to fit; `canary.check` tells whether it does."""
        checkpoint.gate.place(self.deployment.models.content.placement)
        self.deploy(replace(self.deployment, gate=checkpoint))

    def deploy(self, deployment: Deployment) -> None:
        """Serve new requests from `deployment`, whose content model must suit the loop."""
        self._deployment: Deployment | None = deployment
        self._describe = deployment.describer()

    @contextmanager
    def unloaded(self) -> Iterator[None]:
        """Hold new requests, let running ones finish, and free the content model and the loop.

        The block must put a new `loop` and a new deployment in their place.
        """
        try:
            with self._turns:
                self.paused = True
                self._turns.wait_for(lambda: not self._arriving)
            self.loop.drain()
            self.loop.close()
            self._deployment = None
            yield
        finally:
            with self._turns:
                self.paused = False
                self._turns.notify_all()

    @contextmanager
    def _arrival(self) -> Iterator[Deployment]:
        with self._turns:
            self._turns.wait_for(lambda: not self.paused)
            self._arriving += 1
        try:
            yield self.deployment
        finally:
            with self._turns:
                self._arriving -= 1
                self._turns.notify_all()
