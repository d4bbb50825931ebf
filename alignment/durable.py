"""The last step of every write that must be whole or absent, even after a power cut."""

import os
from contextlib import suppress
from pathlib import Path


def put_in_place(staged: Path, path: Path) -> None:
    """Rename a finished file or folder to `path`, once all of it is on the disk."""
    for part in (*staged.rglob("*"), staged):
        _sync(part)
    staged.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    with suppress(*[OSError] * path.is_dir()):  # Some file systems cannot sync a folder.
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
