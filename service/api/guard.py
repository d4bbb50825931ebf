"""Checks keys before a body is read, and bounds the body."""

import hmac
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.failures import error_response
from service.errors import SidegateError
from service.schemas import MAX_BODY_BYTES

_OPEN_PATHS = ("/health", "/ready", "/docs", "/openapi.json")


@dataclass(frozen=True, repr=False)
class Keys:
    admin: str
    api: str | None = None


class Guard:
    """Plain ASGI middleware: Starlette's `BaseHTTPMiddleware` would hide disconnects."""

    def __init__(self, app: ASGIApp, keys: Keys):
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers, path = dict(scope["headers"]), scope["path"]
            if refusal := self._refusal(path, headers.get(b"authorization", b"")):
                app = error_response(refusal)
            elif not path.startswith("/checkpoints/blobs/"):  # Uploads stream to disk.
                receive = _bounded(receive, int(headers.get(b"content-length", 0)))
        await app(scope, receive, send)

    def _refusal(self, path: str, authorization: bytes) -> SidegateError | None:
        admin = path.startswith("/checkpoints")
        key = self._keys.admin if admin else self._keys.api
        if not admin and (not key or path in _OPEN_PATHS):
            return None
        scheme, _, given = authorization.partition(b" ")
        if key and scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key.encode()):
            return None
        which = "admin key (--admin-key, or admin.key in the store)" if admin else "API key"
        message = f"Send the {which} as `Authorization: Bearer KEY`."
        return SidegateError(message, code="unauthorized", status=401)


def _bounded(receive: Receive, declared: int) -> Receive:
    received = 0

    async def bounded_receive() -> Message:
        nonlocal received
        if declared <= MAX_BODY_BYTES:
            message = await receive()
            received += len(message.get("body", b""))
            if received <= MAX_BODY_BYTES:
                return message
        raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")

    return bounded_receive
