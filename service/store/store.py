"""The checkpoint store: named gates and content models, and which of them are active.

store.json        names and choices; replaced atomically
blobs/SHA256      the files
folders/DIGEST/   each checkpoint's file names, as links to blobs
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from alignment.durable import put_in_place
from service.admin_schemas import STARTUP, StoredCheckpoint, is_published
from service.errors import InvalidInput, SidegateError
from service.store.blobs import Blobs
from service.store.inspection import inspect

FORMAT_VERSION = 1
_RESERVED = (STARTUP, "rollback", "blobs")

Chosen = StoredCheckpoint | Literal["startup"]


class Selection(BaseModel):
    """It holds whole records, so publishing under a name again does not change it."""

    content: Chosen = "startup"
    gate: Chosen | None = "startup"

    @property
    def stored(self) -> list[StoredCheckpoint]:
        return [one for one in (self.content, self.gate) if isinstance(one, StoredCheckpoint)]


class Choice(BaseModel):
    active: Selection = Selection()
    previous: Selection | None = None
    given_gate: str | None = None
    """The digest of the server's --gate when the choice was made."""


class _Index(BaseModel):
    format_version: int = FORMAT_VERSION
    checkpoints: dict[str, StoredCheckpoint] = {}
    choices: dict[str, Choice] = {}
    """By the pair of models that a server was started with."""

    def in_use(self) -> list[StoredCheckpoint]:
        selections = [s for c in self.choices.values() for s in (c.active, c.previous) if s]
        return [*self.checkpoints.values(), *(one for s in selections for one in s.stored)]


class Store:
    """Several processes may share one."""

    def __init__(self, root: Path):
        self.root, self.blobs = root, Blobs(root / "blobs")
        self._folders, self._lock = root / "folders", FileLock(root / "store.lock")
        self._folders.mkdir(exist_ok=True)

    def checkpoints(self) -> dict[str, StoredCheckpoint]:
        return self._read().checkpoints

    def get(self, name: str) -> StoredCheckpoint:
        if (found := self.checkpoints().get(name)) is None:
            raise InvalidInput(
                f"There is no checkpoint {name}.", code="unknown_checkpoint", status=404
            )
        return found

    def add(self, name: str, files: dict[str, str]) -> StoredCheckpoint:
        """Name a set of uploaded blobs, in place of any checkpoint of that name."""
        if name in _RESERVED:
            raise InvalidInput(f"The name {name} is reserved; choose another.")
        digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
        with self._edit() as index:
            if (old := index.checkpoints.get(name)) and old.digest == digest:
                return old
            for filename, blob in files.items():
                if not is_published(filename):
                    raise InvalidInput(
                        f"{filename[:100]!r} cannot be part of a checkpoint: the store takes "
                        "safetensors, configs and tokenizer files only."
                    )
                if not self.blobs.path(blob).is_file():
                    raise InvalidInput(f"The blob for {filename} has not been uploaded.")
            with self.opened(name, digest, files) as folder:
                kind, provenance = inspect(folder, name)
            verdict = (provenance or {}).get("verdict")
            index.checkpoints[name] = StoredCheckpoint(
                name=name,
                kind=kind,
                digest=digest,
                files=files,
                size=sum(self.blobs.path(blob).stat().st_size for blob in files.values()),
                published=datetime.now(UTC),
                verdict=verdict if isinstance(verdict, str) else None,
                provenance=provenance,
            )
            return index.checkpoints[name]

    def delete(self, name: str) -> None:
        with self._edit() as index:
            self.get(name)
            for choice in index.choices.values():
                if any(one.name == name for one in choice.active.stored):
                    message = f"{name} is active; activate another checkpoint, or {STARTUP}, first."
                    raise SidegateError(message, code="checkpoint_active", status=409)
                if choice.previous and any(one.name == name for one in choice.previous.stored):
                    choice.previous = None
            del index.checkpoints[name]

    def require_intact(self, checkpoint: StoredCheckpoint) -> None:
        for filename, blob in checkpoint.files.items():
            if not self.blobs.is_intact(blob):
                raise SidegateError(
                    f"{filename} of {checkpoint.name} is corrupt in the store; publish it again.",
                    code="checkpoint_corrupt",
                    status=409,
                )

    @contextmanager
    def opened(self, name: str, digest: str, files: dict[str, str]) -> Iterator[Path]:
        """A checkpoint's folder. Errors in the block speak of its name, not of this path."""
        folder = self._folders / digest
        folder.mkdir(exist_ok=True)
        for filename, blob in files.items():
            with suppress(FileExistsError):
                (folder / filename).symlink_to(Path("..", "..", self.blobs.folder.name, blob))
        try:
            yield folder
        except SidegateError as error:
            error.args = (str(error).replace(str(folder), name),)
            raise

    def choice(self, models: str) -> Choice:
        return self._read().choices.get(models, Choice())

    def choose(self, models: str, choice: Choice) -> None:
        with self._edit() as index:
            index.choices[models] = choice

    def _read(self) -> _Index:
        path = self.root / "store.json"
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version}, not {FORMAT_VERSION}")
            return _Index.model_validate(fields)
        except FileNotFoundError:
            return _Index()
        except (ValueError, KeyError, TypeError) as error:
            raise SidegateError(f"Cannot read {path}: {error}") from error

    @contextmanager
    def _edit(self) -> Iterator[_Index]:
        with self._lock:
            index = self._read()
            before = {blob for one in index.in_use() for blob in one.files.values()}
            yield index
            staged = self.root / "store.json.new"
            try:
                staged.write_text(index.model_dump_json(indent=1), encoding="utf-8")
                put_in_place(staged, self.root / "store.json")
            except OSError as error:
                message = f"The store cannot record the change: {error.strerror}."
                raise SidegateError(message, code="store_full", status=507) from error
            used = index.in_use()
            for folder in {*self._folders.iterdir()} - {self._folders / one.digest for one in used}:
                shutil.rmtree(folder, ignore_errors=True)
            self.blobs.sweep({blob for one in used for blob in one.files.values()}, before)
