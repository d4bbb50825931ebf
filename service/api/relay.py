"""Hands items from the engine's thread to the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


class _Bell:
    """Sets events from another thread. Waking a loop is a system call that gives up the GIL, so
    a step's tokens for all streams share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: list[asyncio.Event] = []

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        with self._lock:
            self._pending.append(event)
            first = len(self._pending) == 1
        if first:
            loop.call_soon_threadsafe(self._set)

    def _set(self) -> None:
        with self._lock:
            events, self._pending = self._pending, []
        for event in events:
            event.set()


_bells: WeakKeyDictionary[asyncio.AbstractEventLoop, _Bell] = WeakKeyDictionary()


class Relay(Generic[T]):
    """Made on the event loop. Any one thread may then `put`, and any may `close`."""

    def __init__(self) -> None:
        self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._bell = _bells.setdefault(self._loop, _Bell())
        self._items: deque[T] = deque()
        self._closed = False

    def put(self, item: T) -> None:
        self._items.append(item)
        self._bell.ring(self._loop, self._arrived)

    def close(self) -> None:
        self._closed = True
        self._bell.ring(self._loop, self._arrived)

    async def batches(self) -> AsyncIterator[list[T]]:
        """Whatever has arrived since the last batch, so a slow reader costs fewer writes."""
        closed = False
        while not closed:
            await self._arrived.wait()
            self._arrived.clear()
            closed = self._closed
            if items := [self._items.popleft() for _ in range(len(self._items))]:
                yield items
