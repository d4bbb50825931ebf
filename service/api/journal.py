"""Gives each request an id, and records how it ended in the log and the metrics."""

import logging
import re
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.failures import error_response
from service.api.guard import PROBES
from service.api.metrics import Metrics
from service.api.state import Visit
from service.errors import SidegateError

_log = logging.getLogger(__name__)
_ID = re.compile(rb"[\w.:-]{1,64}")


class Journal:
    def __init__(self, app: ASGIApp, metrics: Metrics):
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        visit = Visit(given.decode() if _ID.fullmatch(given) else secrets.token_hex(12))
        scope["sidegate"], status = visit, 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", visit.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            _log.exception("A request failed.", extra={"fields": {"request_id": visit.id}})
            failure = SidegateError(f"The server failed; its log has the cause, under {visit.id}.")
            response = error_response(failure, scope)
            if not status:  # Else the response stays unfinished, and the connection is cut.
                await response(scope, receive, send_with_id)
        finally:
            if status != 200 or scope["path"] not in (*PROBES, "/metrics"):
                self._record(scope, visit, status)

    def _record(self, scope: Scope, visit: Visit, status: int) -> None:
        route = getattr(scope.get("route"), "path", None)  # The path itself is the user's text.
        self._metrics.responses.labels(visit.caller, route or "", status).inc()
        fields = {
            "request_id": visit.id,
            "method": scope["method"],
            "route": route,
            "status": status,
            "error": visit.error,
            "seconds": round(time.perf_counter() - visit.started, 4),
            "key": visit.caller or None,
        }
        _log.info("request", extra={"fields": fields | dict(visit.usage)})
