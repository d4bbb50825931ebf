"""The examples in the OpenAPI docs."""

from typing import Any

from fastapi.openapi.models import Example

_RECORD = "name: Ines, city: Porto, job: florist"
_ASK = {"context": "Return the city. Answer in JSON.", "content": _RECORD}

GENERATE = {
    "stream": Example(summary="Stream a steered answer", value=_ASK | {"temperature": 0}),
    "plain": Example(
        summary="One JSON object, with log-probabilities",
        value=_ASK | {"temperature": 0, "stream": False, "logprobs": True},
    ),
    "raw": Example(
        summary="Continue raw text with the bare model",
        value={"content": "def add(a, b):", "template": False, "max_new_tokens": 16, "seed": 1},
    ),
}

GENERATE_RESPONSE: dict[str, Any] = {
    "description": "Server-sent events, or the `done` object alone if `stream` is false.",
    "content": {
        "text/event-stream": {
            "schema": {"type": "string"},
            "example": 'event: token\ndata: {"text":"Port","id":16870}\n\n'
            'event: done\ndata: {"text":"Porto","finish_reason":"stop",...}\n\n',
        }
    },
}

ABLATE = {
    "target": Example(summary="Score an answer", value=_ASK | {"target": '{"city": "Porto"}'}),
    "items": Example(
        summary="Compare two contexts on one content",
        value={
            "items": [
                {"context": f"Return the {field}.", "content": _RECORD, "target": "florist"}
                for field in ("job", "name")
            ]
        },
    ),
}
