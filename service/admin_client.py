"""A client for the checkpoint store."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from service.admin_schemas import CheckpointList, CheckpointName, StoredCheckpoint, is_published
from service.client import Connection
from service.errors import InvalidInput, SidegateError
from service.schemas import Checkpoints

_CHUNK_BYTES = 1 << 20


class AdminClient(Connection):
    """Takes the server's URL and its admin key."""

    def checkpoints(self) -> CheckpointList:
        return self._fetch(CheckpointList, "GET", "/checkpoints")

    def publish(
        self,
        folder: str | Path,
        name: str,
        progress: Callable[[Iterable[Any], str, int], Iterable[Any]] = lambda items, *_: items,
    ) -> StoredCheckpoint:
        """Upload the files that the store lacks, then name them. Other files are left behind."""
        route = _route(name)
        paths = sorted(path for path in Path(folder).iterdir() if is_published(path.name))
        if not any(path.suffix == ".safetensors" for path in paths):
            raise InvalidInput(
                f"{folder} has no safetensors weights, and the store takes no others."
            )
        self.checkpoints()  # A wrong key or URL fails here, before anything is hashed or sent.
        files = {}
        for path in paths:
            with path.open("rb") as file:
                digest = files[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
                if self._has(digest):
                    continue
                file.seek(0)
                size = path.stat().st_size
                chunks: Iterable[bytes] = iter(partial(file.read, _CHUNK_BYTES), b"")
                if size > 16 * _CHUNK_BYTES:
                    chunks = progress(chunks, f"{path.name} (MiB)", -(-size // _CHUNK_BYTES))
                upload = {"content": chunks, "headers": {"Content-Length": str(size)}}
                with self._call("PUT", f"/checkpoints/blobs/{digest}", **upload):
                    pass
        return self._fetch(StoredCheckpoint, "PUT", route, json={"files": files})

    def activate(self, name: str, **together: str | None) -> Checkpoints:
        """`together` may name the `gate` for a content model, or the `content` for a gate."""
        return self._fetch(Checkpoints, "POST", f"{_route(name)}/activate", json=together)

    def rollback(self) -> Checkpoints:
        return self._fetch(Checkpoints, "POST", "/checkpoints/rollback")

    def delete(self, name: str) -> None:
        with self._call("DELETE", _route(name)):
            pass

    def _has(self, digest: str) -> bool:
        try:
            with self._call("HEAD", f"/checkpoints/blobs/{digest}"):
                return True
        except SidegateError as error:
            if error.status != 404:
                raise
            return False


def _route(name: str) -> str:
    try:
        return f"/checkpoints/{TypeAdapter(CheckpointName).validate_python(name)}"
    except ValidationError as error:
        rule = "up to 64 letters, digits, dots, dashes and underscores"
        raise InvalidInput(f"{name!r} cannot name a checkpoint; use {rule}.") from error
