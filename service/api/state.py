"""Whether the service can take a request yet."""

import asyncio
from dataclasses import dataclass

from fastapi import Request

from service.engine.activator import Activator
from service.engine.engine import Engine
from service.errors import Overloaded, Unavailable


@dataclass
class State:
    activator: Activator | None = None
    """None until the models are loaded."""
    draining: bool = False
    held: int = 0
    """Requests that wait for a content model to be replaced."""


async def ready_activator(request: Request) -> Activator:
    state: State = request.app.state.service
    if state.activator is None:
        raise Unavailable("The models are still loading; /ready answers 200 once they have.")
    if state.draining or not state.activator.engine.alive:
        raise Unavailable("The server is stopping.")
    return state.activator


async def working_engine(request: Request) -> Engine:
    """The engine would hold the request too, but in a thread, and without a bound."""
    state, engine = request.app.state.service, (await ready_activator(request)).engine
    options = engine.loop.options
    if engine.paused and state.held >= options.max_running + options.max_waiting:
        raise Overloaded("The queue is full while the model is replaced; try again shortly.")
    state.held += 1
    try:
        while engine.paused:
            await asyncio.sleep(0.02)
    finally:
        state.held -= 1
    return engine
