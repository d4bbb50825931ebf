"""Runs the app on uvicorn while the models load."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from service.api.app import create_app
from service.api.routes import State
from service.engine.engine import Engine

_DRAIN_SECONDS = 30


class _Server(uvicorn.Server):
    def __init__(self, state: State, api_key: str | None):
        app = create_app(state, api_key)
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
        )
        self._state = state

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._state.draining = True
        super().handle_exit(sig, frame)


def serve(
    listener: socket.socket,
    api_key: str | None,
    start_engine: Callable[[], Engine],
    on_ready: Callable[[], None],
) -> None:
    """Serve until a signal, then let running requests finish. Raises what `start_engine` does."""
    state, failures = State(), list[Exception]()
    server = _Server(state, api_key)

    def load() -> None:
        try:
            state.engine = start_engine()
            on_ready()
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    # Loading gets a thread that ends, taking its OpenMP workers along. With more workers than
    # cores, OpenMP stops spinning between kernels, and every decode step slows down.
    threading.Thread(target=load, name="sidegate-load", daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(server.serve([listener]))
    if state.engine:
        state.engine.loop.close()
    if failures:
        raise failures[0]
