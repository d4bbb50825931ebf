"""A file of results that grows a line at a time, so that interrupted work can resume."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def read(path: Path) -> dict[str, Any]:
    """Each key's value. There are none if the file is missing."""
    entries = {}
    for line in path.read_bytes().split(b"\n") if path.exists() else ():
        with suppress(ValueError):  # An interruption may have cut a line short.
            key, value = json.loads(line)
            entries[key] = value
    return entries


@contextmanager
def appending(path: Path) -> Iterator[Callable[[str, Any], object]]:
    """Yields the function that adds an entry."""
    with path.open("a", encoding="ascii", buffering=1) as file:
        yield lambda key, value: file.write(f"\n{json.dumps([key, value])}\n")
