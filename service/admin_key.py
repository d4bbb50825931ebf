"""The admin key that a server makes in its store when it is given none."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from service.errors import InvalidInput

_FILENAME = "admin.key"


def read(store: Path) -> str | None:
    path = store / _FILENAME
    return path.read_text().strip() or None if path.is_file() else None


def ensure(store: Path) -> str:
    """The store's key, which only its owner can read."""
    if key := read(store):  # Even a full disk lets this start.
        return key
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=store) as draft:  # Created with mode 0600.
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        with suppress(FileExistsError):
            os.link(draft.name, store / _FILENAME)
    if not (key := read(store)):
        raise InvalidInput(f"{store / _FILENAME} is empty; delete it, or set --admin-key.")
    return key
