"""Runs the app on uvicorn while the models load."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from service.api.app import create_app
from service.api.guard import Keys
from service.api.state import State
from service.engine.activator import Activator

_DRAIN_SECONDS = 30


class _Server(uvicorn.Server):
    def __init__(self, state: State, keys: Keys):
        app = create_app(state, keys)
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
        )
        self._state = state

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._state.draining = True
        super().handle_exit(sig, frame)


def serve(
    listener: socket.socket,
    keys: Keys,
    start: Callable[[], Activator],
    on_ready: Callable[[], None],
) -> None:
    """Serve until a signal, then let running requests finish. Raises what `start` does."""
    state, failures = State(), list[Exception]()
    server = _Server(state, keys)

    def load() -> None:
        try:
            state.activator = start()
            on_ready()
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    threading.Thread(target=load, name="sidegate-load", daemon=True).start()
    # uvicorn raises the signal again once it has drained, and that ends a load in progress too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(server.serve([listener]))
    if state.activator:
        state.activator.engine.loop.close()
    if failures:
        raise failures[0]
