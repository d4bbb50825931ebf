"""Sidegate's own routes. They hand requests to the engine, and its results back."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.sse import format_sse_event
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Discriminator, Tag

from service.api import examples
from service.api.failures import SHAPES, error_json
from service.api.relay import Relay
from service.api.state import Ready, Visit
from service.api.work import OwnWork, event_stream
from service.errors import SidegateError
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

router = APIRouter()


class Status(BaseModel):
    status: str


@router.post("/generate", response_model=Done, responses={200: examples.GENERATE_RESPONSE})
async def generate(
    body: Annotated[GenerateRequest, Body(openapi_examples=examples.GENERATE)],
    work: OwnWork,
    request: Request,
) -> Done | Response:
    """Generate an answer. The stream is `token` events, then exactly one `done` or `error`."""
    if not body.stream:
        return (await work.result(await work.generate([body])))[0]

    tokens = Relay[Token]()
    future = await work.generate([body], tokens=tokens)

    async def events() -> AsyncIterator[bytes]:
        async for arrived in tokens.batches():
            yield b"".join(
                format_sse_event(event="token", data_str=t.model_dump_json()) for t in arrived
            )
        try:
            (done,) = await work.result(future)
            yield format_sse_event(event="done", data_str=done.model_dump_json())
        except SidegateError as error:
            yield format_sse_event(event="error", data_str=error_json(error, request.scope))

    return event_stream(events())


def _shape(body: object) -> str:
    return SHAPES[isinstance(body, dict) and "items" in body]


@router.post("/ablate")
async def ablate(
    body: Annotated[
        Annotated[AblateRequest, Tag(SHAPES[0])] | Annotated[AblateBatch, Tag(SHAPES[1])],
        Body(discriminator=Discriminator(_shape), openapi_examples=examples.ABLATE),
    ],
    work: OwnWork,
) -> Ablation | Ablations:
    """Measure what the context contributes: the loss with it, without it, and with a decoy."""
    items = body.items if isinstance(body, AblateBatch) else [body]
    results = await work.ablate(items)
    return Ablations(items=results) if isinstance(body, AblateBatch) else results[0]


@router.get("/health")
async def health(request: Request) -> Status:
    """The process lives."""
    request.app.state.service.require_alive()
    return Status(status="ok")


@router.get("/ready")
async def ready(_: Ready) -> Status:
    """The models are loaded, and the server is not draining."""
    return Status(status="ready")


@router.get("/info")
async def info(service: Ready) -> Info:
    """The models, the gates, the limits and the current load."""
    return service.engine.info()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """For Prometheus."""
    page = request.app.state.metrics.page(Visit.of(request.scope).caller)
    return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)
