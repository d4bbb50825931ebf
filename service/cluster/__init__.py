"""Replicas of the app on Ray Serve. Ray reads its settings when it is first imported."""

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from service.api.keys import Keys
from service.engine.activator import Activator
from service.errors import InvalidInput
from service.options import EngineOptions, ModelOptions

Start = Callable[[type[Activator]], Activator]
"""Loads one replica's models, under an activator of the given kind."""


@dataclass(frozen=True)
class Fleet:
    replicas: int
    cluster: str | None
    """The address of a Ray cluster. Without one, Ray starts here."""
    listen: tuple[str, int]
    models: ModelOptions
    limits: EngineOptions
    drain_seconds: int


def run(fleet: Fleet, keys: Keys, start: Start, on_ready: Callable[[], None]) -> None:
    """Serve until a signal."""
    if not find_spec("ray"):
        raise InvalidInput("--replicas needs Ray: in the checkout, run `pip install '.[ray]'`.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # It would drop request lines that look alike.
    if not fleet.cluster:  # Whoever reaches Ray's own ports can run code, so keep them private.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # It works on any system.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    from service.cluster.deployment import deploy

    deploy(fleet, keys, start, on_ready)
