"""The routes. They hand requests to the engine, and its results back."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Body, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, format_sse_event
from pydantic import BaseModel, Discriminator, Tag

from service.api import examples
from service.api.failures import SHAPES, error_json
from service.api.relay import Relay
from service.api.state import ready_activator, working_engine
from service.engine.activator import Activator
from service.engine.engine import Engine
from service.errors import SidegateError, Unavailable
from service.schemas import (
    AblateBatch,
    AblateRequest,
    Ablation,
    Ablations,
    Done,
    GenerateRequest,
    Info,
    Token,
)

T = TypeVar("T")
router = APIRouter()


class Status(BaseModel):
    status: str


class _Owner:
    """Ties the engine's work to one HTTP request: a disconnect or the response's end cancels it."""

    def __init__(self, request: Request):
        self._request = request
        self.owned: list[Future[Any] | asyncio.Task[None]] = []

    async def start(self, submit: Callable[..., Future[T]], *arguments: object) -> Future[T]:
        future = await run_in_threadpool(submit, *arguments)  # Tokenising can take a while.
        self.owned += [future, asyncio.create_task(self._cancel_on_disconnect(future))]
        return future

    async def result(self, future: Future[T]) -> T:
        await asyncio.wait([waiting := asyncio.wrap_future(future)])
        if waiting.cancelled():
            raise SidegateError("The client disconnected.", code="disconnected", status=499)
        return waiting.result()

    async def _cancel_on_disconnect(self, future: Future[T]) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        future.cancel()


async def _owner(request: Request) -> AsyncIterator[_Owner]:
    owner = _Owner(request)
    try:
        yield owner
    finally:
        for item in owner.owned:
            item.cancel()


Ready = Annotated[Activator, Depends(ready_activator)]
WorkingEngine = Annotated[Engine, Depends(working_engine)]
Owner = Annotated[_Owner, Depends(_owner)]


@router.post("/generate", response_model=Done, responses={200: examples.GENERATE_RESPONSE})
async def generate(
    body: Annotated[GenerateRequest, Body(openapi_examples=examples.GENERATE)],
    engine: WorkingEngine,
    owner: Owner,
) -> Done | Response:
    """Generate an answer. The stream is `token` events, then exactly one `done` or `error`."""
    if not body.stream:
        return await owner.result(await owner.start(engine.generate, body))

    tokens = Relay[Token]()
    future = await owner.start(engine.generate, body, tokens.put)
    future.add_done_callback(lambda _: tokens.close())

    async def events() -> AsyncIterator[bytes]:
        async for arrived in tokens.batches():
            yield b"".join(
                format_sse_event(event="token", data_str=t.model_dump_json()) for t in arrived
            )
        try:
            done = await owner.result(future)
            yield format_sse_event(event="done", data_str=done.model_dump_json())
        except SidegateError as error:
            yield format_sse_event(event="error", data_str=error_json(error))

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(events(), headers=headers)


def _shape(body: object) -> str:
    return SHAPES[isinstance(body, dict) and "items" in body]


@router.post("/ablate")
async def ablate(
    body: Annotated[
        Annotated[AblateRequest, Tag(SHAPES[0])] | Annotated[AblateBatch, Tag(SHAPES[1])],
        Body(discriminator=Discriminator(_shape), openapi_examples=examples.ABLATE),
    ],
    engine: WorkingEngine,
    owner: Owner,
) -> Ablation | Ablations:
    """Measure what the context contributes: the loss with it, without it, and with a decoy."""
    items = body.items if isinstance(body, AblateBatch) else [body]
    results = await owner.result(await owner.start(engine.ablate, items))
    return Ablations(items=results) if isinstance(body, AblateBatch) else results[0]


@router.get("/health")
async def health(request: Request) -> Status:
    """The process lives."""
    service = request.app.state.service.activator
    if service and not service.engine.alive:
        raise Unavailable("The engine has stopped; restart the server.")
    return Status(status="ok")


@router.get("/ready")
async def ready(_: Ready) -> Status:
    """The models are loaded, and the server is not draining."""
    return Status(status="ready")


@router.get("/info")
async def info(service: Ready) -> Info:
    """The models, the gates, the limits and the current load."""
    return service.engine.info()
