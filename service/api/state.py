"""Whether the service can take a request, and what is known of each that it has."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import Scope

from service.engine.activator import Activator
from service.errors import Overloaded, Unavailable


@dataclass(eq=False)
class Visit:
    """One HTTP request. It holds none of the user's text, so all of it may be logged."""

    id: str
    started: float = field(default_factory=time.perf_counter)
    caller: str = ""
    usage: Counter[str] = field(default_factory=Counter)
    error: str | None = None
    """The code of what went wrong, which a stream's status cannot show."""

    @staticmethod
    def of(scope: Scope) -> "Visit":
        return scope["sidegate"]


@dataclass
class State:
    activator: Activator | None = None
    """None until the models are loaded."""
    draining: bool = False
    admitted: set[Visit] = field(default_factory=set)
    """Requests whose work is not yet done, from before their bodies are read."""

    def ready(self) -> Activator:
        if self.activator is None:
            raise Unavailable("The models are still loading; /ready answers 200 once they have.")
        if self.draining:
            raise Unavailable("The server is stopping.")
        self.require_alive()
        return self.activator

    def require_alive(self) -> None:
        if self.activator and not self.activator.engine.alive:
            raise Unavailable("The engine has stopped; restart the server.")

    def admit(self, visit: Visit) -> None:
        if len(self.admitted) >= self.ready().engine.loop.options.capacity:
            raise Overloaded()
        self.admitted.add(visit)

    def release(self, visit: Visit) -> None:
        """Any thread may call this, and more than once."""
        self.admitted.discard(visit)


async def _ready(request: Request) -> Activator:
    return request.app.state.service.ready()


Ready = Annotated[Activator, Depends(_ready)]
