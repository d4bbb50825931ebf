"""Runs the app on uvicorn while the models load, and drains it when told to stop."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
import uvloop

from service import logs
from service.api.app import create_app
from service.api.keys import Keys
from service.api.state import State
from service.engine.activator import Activator

_READER_SECONDS = 10  # For clients to read what has been generated, once all work is done.
_KEEP_ALIVE_SECONDS = 75  # Longer than clients' own, so that none reuses a closing connection.
_ACCEPTS = 16  # uvloop accepts one connection a turn for each handle on the listening socket.


class _Server(uvicorn.Server):
    """It goes on listening while it drains, so that /ready and new requests get a 503."""

    def __init__(self, state: State, keys: Keys, drain_seconds: float):
        config = uvicorn.Config(
            create_app(state, keys),
            log_config=None,
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_READER_SECONDS,
        )
        super().__init__(config)
        self._state, self._drain_seconds, self._deadline = state, drain_seconds, 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the wait."""
        if not self._state.activator:
            os._exit(0)  # Loading cannot be interrupted, and leaves nothing half written.
        self._deadline = 0 if self._state.draining else time.monotonic() + self._drain_seconds
        self._state.draining = True

    async def on_tick(self, counter: int) -> bool:
        state = self._state
        drained = not state.admitted or time.monotonic() > self._deadline
        if state.draining and drained and state.activator:
            await asyncio.to_thread(state.activator.engine.loop.close)  # Streams get an error.
            self.should_exit = True
        return await super().on_tick(counter)


def serve(
    listener: socket.socket,
    keys: Keys,
    start: Callable[[], Activator],
    on_ready: Callable[[], None],
    drain_seconds: float,
) -> None:
    """Serve until a signal, then let running requests finish. Raises what `start` does."""
    state, failures = State(), list[Exception]()
    server = _Server(state, keys, drain_seconds)
    logs.start()

    def load() -> None:
        try:
            state.activator = start()
            on_ready()
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    threading.Thread(target=load, name="sidegate-load", daemon=True).start()
    handles = [listener.dup() for _ in range(_ACCEPTS)]
    uvloop.run(server.serve(handles))  # asyncio's own loop gives up the GIL at each socket call.
    if failures:
        raise failures[0]
