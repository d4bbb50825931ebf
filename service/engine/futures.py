"""Ends and combines futures that their owners may cancel at any time."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def settle(future: Future[T], outcome: T | BaseException) -> None:
    """End a future, unless its owner has just cancelled it."""
    with suppress(InvalidStateError):
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def when_all(parts: Sequence[Future[Any]], combine: Callable[[], T]) -> Future[T]:
    """A future for `combine()`. It fails with the first part; ending it cancels the rest."""
    whole: Future[T] = Future()
    pending, lock, finish = set(parts), threading.Lock(), [combine]

    def part_done(part: Future[Any]) -> None:
        with lock:
            pending.discard(part)
            last = not pending
        if not part.cancelled() and (error := part.exception()):
            settle(whole, error)
        elif last and not part.cancelled():
            for once in finish.copy():
                settle(whole, once())

    def whole_done(_: Future[T]) -> None:
        finish.clear()  # The callbacks form a cycle, which must not keep a model alive.
        for part in parts:
            part.cancel()

    whole.add_done_callback(whole_done)
    for part in parts:
        part.add_done_callback(part_done)
    return whole
