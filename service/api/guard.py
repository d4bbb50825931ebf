"""Refuses a request before its body is read, if it can, and bounds the body."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.admin_schemas import MAX_FILE_BYTES
from service.api.failures import error_response
from service.api.keys import ADMIN, Keys
from service.api.state import State, Visit
from service.errors import SidegateError
from service.machine import is_local_url
from service.schemas import MAX_BODY_BYTES

PROBES = ("/health", "/ready")
_OPEN_PATHS = (*PROBES, "/", "/docs", "/openapi.json")
_SILENT_SECONDS = 60


class Guard:
    """Plain ASGI middleware: Starlette's `BaseHTTPMiddleware` would hide disconnects."""

    def __init__(self, app: ASGIApp, state: State, keys: Keys):
        self._app, self._state, self._keys = app, state, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path, visit = dict(scope["headers"]), scope["path"], Visit.of(scope)
        try:
            visit.caller = self._caller(path, headers)
            if scope["method"] == "POST" and visit.caller != ADMIN:
                self._state.admit(visit)
        except SidegateError as refusal:
            return await error_response(refusal, scope)(scope, receive, send)
        upload = scope["method"] == "PUT" and path.startswith("/checkpoints/blobs/")
        limit = MAX_FILE_BYTES if upload else MAX_BODY_BYTES  # Uploads stream to disk.
        try:
            await self._app(scope, _bounded(receive, headers, limit), send)
        finally:
            self._state.release(visit)

    def _caller(self, path: str, headers: dict[bytes, bytes]) -> str:
        caller = self._keys.identify(headers.get(b"authorization", b""))
        if path.startswith("/checkpoints"):
            if caller != ADMIN:
                raise _unauthorized("admin key (--admin-key, or admin.key in the store)")
            return ADMIN
        if path == "/metrics" and caller == ADMIN:
            return ADMIN
        if not self._keys.required:
            if path not in PROBES:
                _require_local(headers)
            return ""
        if caller and caller != ADMIN:
            return caller
        if path in _OPEN_PATHS or path.startswith("/playground/"):
            return ""
        raise _unauthorized("API key")


def _unauthorized(which: str) -> SidegateError:
    message = f"Send the {which} as `Authorization: Bearer KEY`."
    return SidegateError(message, code="unauthorized", status=401)


def _require_local(headers: dict[bytes, bytes]) -> None:
    """A web page can send requests to loopback, and read the answers if it rebinds its own name."""
    host = headers.get(b"host", b"localhost").decode("latin-1").lower()
    origin = headers.get(b"origin", b"").decode("latin-1").lower()
    if not is_local_url(f"//{host}") or origin not in ("", f"http://{host}", f"https://{host}"):
        raise SidegateError(
            "A server with no API key answers only as localhost, and only to its own pages. "
            "Start it with --api-key to serve other names.",
            code="forbidden_origin",
            status=403,
        )


def _bounded(receive: Receive, headers: dict[bytes, bytes], limit: int) -> Receive:
    declared, received, reading = int(headers.get(b"content-length", 0)), 0, True

    async def bounded_receive() -> Message:
        nonlocal received, reading
        if declared <= limit:
            try:
                async with asyncio.timeout(_SILENT_SECONDS if reading else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The body stalled for {_SILENT_SECONDS} s.") from None
            received += len(message.get("body", b""))
            reading = message.get("more_body", False)
            if received <= limit:
                return message
        raise HTTPException(413, f"The body is larger than {limit} bytes.")

    return bounded_receive
