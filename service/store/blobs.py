"""Uploaded files, each kept once under its SHA-256."""

import errno
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from alignment.durable import put_in_place
from service.errors import InvalidInput, SidegateError

_ABANDONED_SECONDS = 24 * 3600


class Blobs:
    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, digest: str) -> Path:
        return self.folder / digest

    def is_intact(self, digest: str) -> bool:
        try:
            with self.path(digest).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == digest
        except FileNotFoundError:
            return False

    @contextmanager
    def receive(self, digest: str, size: int) -> Iterator[Callable[[bytearray], None]]:
        """Yields a function that takes the file's bytes. Only a file with this digest is kept."""
        hasher = hashlib.sha256()
        handle, temporary = tempfile.mkstemp(prefix="upload-", dir=self.folder)
        try:
            with os.fdopen(handle, "wb") as file:
                if size > shutil.disk_usage(self.folder).free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

                def write(data: bytearray) -> None:
                    hasher.update(data)
                    file.write(data)

                yield write
                if hasher.hexdigest() != digest:
                    message = f"The upload's SHA-256 is {hasher.hexdigest()}; send it again."
                    raise InvalidInput(message, code="digest_mismatch")
            put_in_place(Path(temporary), self.path(digest))
        except OSError as error:
            message = f"The store cannot keep the upload: {error.strerror}. Free some space."
            raise SidegateError(message, code="store_full", status=507) from error
        finally:
            Path(temporary).unlink(missing_ok=True)

    def sweep(self, used: Container[str], released: Container[str]) -> None:
        """Delete unused blobs. A new one may await its checkpoint, so it gets a day."""
        for path in self.folder.iterdir():
            if path.name in used:
                continue
            with suppress(FileNotFoundError):
                if path.name in released or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
