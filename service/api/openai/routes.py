"""The routes under /v1."""

import json
from collections.abc import AsyncIterator, Iterable

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import format_sse_event

from service.api.failures import error_json
from service.api.openai.bodies import ChatBody, CompletionBody
from service.api.openai.replies import ChatReply, CompletionReply, Json, Reply
from service.api.relay import Relay
from service.api.state import Ready
from service.api.work import OwnWork, Work, event_stream
from service.errors import InvalidInput, SidegateError
from service.schemas import GenerateRequest, Token

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.get("/models")
def list_models(service: Ready) -> Json:
    """The active gate, the other gates, and then the content model alone."""
    content, stored = service.engine.info().checkpoints.content, service.store.checkpoints()
    models = [
        {
            "id": name,
            "object": "model",
            "created": int(stored[name].published.timestamp()) if name in stored else 0,
            "owned_by": "sidegate",
            "kind": "content" if name == content else "gate",
        }
        for name in [*service.gate_names(), content]
    ]
    return {"object": "list", "data": models}


@router.get("/models/{model:path}")
def get_model(model: str, service: Ready) -> Json:
    for found in list_models(service)["data"]:
        if found["id"] == model:
            return found
    raise _unknown(model)


@router.post("/chat/completions")
async def chat(body: ChatBody, work: OwnWork, request: Request) -> Response:
    """System and developer messages are the context, and the other turns are the content."""
    return await _respond(body, ChatReply(body, work.visit.id), work, request)


@router.post("/completions")
async def complete(body: CompletionBody, work: OwnWork, request: Request) -> Response:
    """Continue raw text."""
    return await _respond(body, CompletionReply(body, work.visit.id), work, request)


async def _respond(
    body: ChatBody | CompletionBody, reply: Reply, work: Work, request: Request
) -> Response:
    each, history = body.translate()
    bare = body.model == work.engine.info().checkpoints.content
    steering: Json = {"context_mode": "prompt"} if bare else {"gate": body.model}
    tokens = Relay[Token]() if body.stream else None
    try:
        future = await work.generate(
            [GenerateRequest(**f | steering) for f in each], history, tokens
        )
    except InvalidInput as error:
        if error.code == "unknown_gate":
            raise _unknown(body.model) from error
        raise
    if not tokens:
        return JSONResponse(reply.whole(await work.result(future)))

    async def events() -> AsyncIterator[bytes]:
        async for arrived in tokens.batches():
            yield _data(reply.chunks(arrived))
        try:
            closing = _data(reply.closing(await work.result(future)))
            yield closing + format_sse_event(data_str="[DONE]")
        except SidegateError as error:
            yield format_sse_event(data_str=error_json(error, request.scope))

    return event_stream(events())


def _data(chunks: Iterable[Json]) -> bytes:
    return b"".join(format_sse_event(data_str=json.dumps(chunk)) for chunk in chunks)


def _unknown(model: str) -> InvalidInput:
    message = f"There is no model named {model[:100]!r}; GET /v1/models lists them."
    return InvalidInput(message, code="model_not_found", status=404)
