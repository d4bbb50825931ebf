"""The gates that requests can name, loaded on first use."""

import threading
from collections.abc import Callable
from dataclasses import replace

from cachetools import LRUCache

from service.admin_schemas import StoredCheckpoint
from service.engine.host import in_own_thread
from service.errors import GateMismatch
from service.store.gates import Checkpoint, load_gate
from service.store.store import Store

_LOADED_GATES = 16


def load_stored_gate(store: Store, record: StoredCheckpoint) -> Checkpoint:
    store.require_intact(record)
    with store.opened(record.name, record.digest, record.files) as folder:
        return replace(load_gate(folder), name=record.name)


class Shelf:
    """Serves one content model, since a gate that fits one may not fit the next."""

    def __init__(
        self, store: Store, startup: Checkpoint | None, check: Callable[[Checkpoint], None]
    ):
        self._store, self._startup, self._check = store, startup, check
        self._loaded: LRUCache[tuple[str, str], Checkpoint | str] = LRUCache(_LOADED_GATES)
        self._reading, self._loading = threading.Lock(), threading.Lock()

    def fetch(self, name: str) -> Checkpoint | None:
        record = self._store.checkpoints().get(name)
        if record and record.kind == "gate":
            return self._get((name, record.digest), lambda: load_stored_gate(self._store, record))
        if (startup := self._startup) and startup.name == name:
            return self._get((name, ""), lambda: startup)
        return None

    def _get(self, key: tuple[str, str], load: Callable[[], Checkpoint]) -> Checkpoint:
        with self._reading:
            found = self._loaded.get(key)
        if found is None:
            with self._loading:  # Requests for gates that are loaded do not wait for this one.
                with self._reading:
                    found = self._loaded.get(key)
                found = found or in_own_thread(lambda: self._vet(load()))
                with self._reading:
                    self._loaded[key] = found
        if isinstance(found, str):
            raise GateMismatch(found)
        return found

    def _vet(self, checkpoint: Checkpoint) -> Checkpoint | str:
        """The gate, or why it cannot serve; that is kept too, so the probes run only once."""
        try:
            self._check(checkpoint)
        except GateMismatch as error:
            return str(error)
        return checkpoint
