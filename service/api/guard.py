"""Checks the API key before a body is read, and bounds the body."""

import hmac

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.failures import error_response
from service.errors import SidegateError
from service.schemas import MAX_BODY_BYTES

_OPEN_PATHS = ("/health", "/ready", "/docs", "/openapi.json")


class Guard:
    """Plain ASGI middleware: Starlette's `BaseHTTPMiddleware` would hide disconnects."""

    def __init__(self, app: ASGIApp, api_key: str | None):
        self._app, self._key = app, api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        if self._key and scope["path"] not in _OPEN_PATHS:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._key):
                message = "Send the API key as `Authorization: Bearer KEY`."
                error = SidegateError(message, code="unauthorized", status=401)
                await error_response(error)(scope, receive, send)
                return

        declared, received = int(headers.get(b"content-length", 0)), 0

        async def bounded_receive() -> Message:
            nonlocal received
            if declared <= MAX_BODY_BYTES:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= MAX_BODY_BYTES:
                    return message
            raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")

        await self._app(scope, bounded_receive, send)
