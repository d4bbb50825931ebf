"""Ties the engine's work to one HTTP request: a disconnect or the response's end cancels it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse

from service.api.metrics import Metrics
from service.api.relay import Relay
from service.api.state import State, Visit
from service.engine.engine import Engine
from service.engine.futures import when_all
from service.errors import SidegateError
from service.model.prompts import Turn
from service.schemas import AblateRequest, Ablation, Done, GenerateRequest, Token

T = TypeVar("T")


class Work:
    def __init__(self, request: Request, engine: Engine):
        self._request, self.engine, self.visit = request, engine, Visit.of(request.scope)
        self._metrics: Metrics = request.app.state.metrics
        self.owned: list[Future[Any] | asyncio.Task[None]] = []

    async def ablate(self, items: Sequence[AblateRequest]) -> list[Ablation]:
        future = await self._submit(partial(self.engine.ablate, items))
        return await self.result(self._watched(future))

    async def generate(
        self,
        requests: Sequence[GenerateRequest],
        history: Sequence[Turn] = (),
        tokens: Relay[Token] | None = None,
    ) -> Future[list[Done]]:
        """With several requests, a token's `index` counts through all of their answers."""

        def deliver(first: int, observe: Callable[[Token], None], token: Token) -> None:
            observe(token)
            if tokens and first:
                tokens.put(token.model_copy(update={"index": first + (token.index or 0)}))
            elif tokens:
                tokens.put(token)

        parts = []
        for number, request in enumerate(requests):
            on_token = partial(deliver, number * request.n, self._metrics.watch(self.visit))
            submit = partial(self.engine.generate, request, on_token, history)
            parts.append(await self._submit(submit))
        whole = self._watched(when_all(parts, lambda: [self._count(p.result()) for p in parts]))
        if tokens:
            whole.add_done_callback(lambda _: tokens.close())
        return whole

    async def result(self, future: Future[T]) -> T:
        await asyncio.wait([waiting := asyncio.wrap_future(future)])
        if waiting.cancelled():
            raise SidegateError("The client disconnected.", code="disconnected", status=499)
        return waiting.result()

    async def _submit(self, submit: Callable[..., Future[T]]) -> Future[T]:
        future = await run_in_threadpool(submit, caller=self.visit.caller)  # Tokenising is slow.
        self.owned.append(future)
        return future

    def _watched(self, future: Future[T]) -> Future[T]:
        state: State = self._request.app.state.service
        future.add_done_callback(lambda _: state.release(self.visit))
        self.owned += [future, asyncio.create_task(self._cancel_on_disconnect(future))]
        return future

    def _count(self, done: Done) -> Done:
        self._metrics.finish(self.visit, done)
        self.visit.usage.update(done.usage.model_dump())
        return done

    async def _cancel_on_disconnect(self, future: Future[T]) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        if future.cancel():
            self.visit.error = "disconnected"


async def _work(request: Request) -> AsyncIterator[Work]:
    engine = request.app.state.service.activator.engine  # `Guard` has admitted the request.
    while engine.paused:  # The engine would hold the request too, but in a thread.
        await asyncio.sleep(0.02)
    work = Work(request, engine)
    try:
        yield work
    finally:
        for item in work.owned:
            item.cancel()


OwnWork = Annotated[Work, Depends(_work)]


def event_stream(events: AsyncIterator[bytes]) -> EventSourceResponse:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(events, headers=headers)
