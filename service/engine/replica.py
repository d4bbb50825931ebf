"""An activator that keeps in step with others on the same store.

replicas/PAIR/change.lock   held by the replica that is making a change
replicas/PAIR/ID.lock       held by each replica for as long as it lives
replicas/PAIR/ID            the digest of the choice that it last acted on, and any failure
"""

import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from filelock import FileLock, Timeout

from service.admin_schemas import Activation
from service.engine.activator import Activator, Startup
from service.errors import SidegateError
from service.options import EngineOptions
from service.schemas import Checkpoints
from service.store.store import Choice, Selection, Store

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25


class Replica(Activator):
    """A change returns once every live replica serves it. If one cannot, all go back."""

    def __init__(self, store: Store, startup: Startup, limits: EngineOptions):
        super().__init__(store, startup, limits)
        self._key = startup.models.key
        self._folder = store.root / "replicas" / _digest(self._key)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._status = self._folder / secrets.token_hex(8)
        self._alive = FileLock(self._status.with_suffix(".lock"), thread_local=False)
        self._followed: Choice | None = None
        self._reported: Choice | None = None

    def start(self, with_gate: bool = True) -> None:
        super().start(with_gate)
        self._alive.acquire()
        self._report(self._stored, "")
        self._catch_up()  # The store may have changed while the models loaded.
        threading.Thread(target=self._follow, name="sidegate-follow", daemon=True).start()

    def activate(self, name: str, together: Activation) -> Checkpoints:
        return self._everywhere(partial(super().activate, name, together))

    def rollback(self) -> Checkpoints:
        return self._everywhere(super().rollback)

    def _everywhere(self, change: Callable[[], Checkpoints]) -> Checkpoints:
        with FileLock(self._folder / "change.lock"):
            self._catch_up()
            before, names = self.store.choice(self._key), change()
            if failures := self._await_all():
                self.store.choose(self._key, before)
                self._await_all()
                message = f"A replica could not make the change, so none did. {failures[0]}"
                raise SidegateError(message, code="replica_failed", status=409)
        return names

    def _await_all(self) -> list[str]:
        """Why replicas could not serve the store's choice."""
        self._catch_up()
        while True:
            wanted = _digest(self.store.choice(self._key).model_dump_json())
            statuses = [status.partition(" ") for status in self._statuses()]
            if all(digest == wanted for digest, _, _ in statuses):
                return [failure for _, _, failure in statuses if failure]
            time.sleep(_POLL_SECONDS)

    def _statuses(self) -> Iterator[str]:
        for lock in self._folder.glob(f"{'?' * 16}.lock"):
            status = lock.with_suffix("")
            try:
                with FileLock(lock, timeout=0):  # Its holder has died.
                    status.unlink(missing_ok=True)
                    lock.unlink(missing_ok=True)
            except Timeout:
                yield status.read_text() if status.exists() else ""

    def _follow(self) -> None:
        while self.engine.alive:
            time.sleep(_POLL_SECONDS)
            try:
                self._catch_up()
            except (SidegateError, OSError):
                _log.exception("The store is out of reach.")
        self._alive.release()

    def _catch_up(self) -> None:
        with self._lock:
            choice, failure = self.store.choice(self._key), ""
            if choice == self._reported:
                return
            self._followed = choice
            try:
                self._change(choice.active)
                self._choice = choice
            except SidegateError as error:
                failure = str(error)
                _log.error("This replica cannot serve the active checkpoints. %s", failure)
            finally:
                self._followed = None
            self._report(choice, failure)

    def _report(self, choice: Choice, failure: str) -> None:
        staged = self._status.with_suffix(".new")
        staged.write_text(f"{_digest(choice.model_dump_json())} {failure}")
        staged.replace(self._status)
        self._reported = choice.model_copy()

    def _record(self, wanted: Selection) -> Choice:
        return self._followed or super()._record(wanted)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
