"""The folder beside a gate's own in which a run keeps what it needs to resume."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from alignment.durable import put_in_place
from service.errors import InvalidInput, SidegateError

_OWN_FILES = {"lock", "run", "state.pt", "state.new", "teacher.jsonl", "states"}


class Workspace:
    def __init__(self, folder: Path):
        self.folder, self._state = folder, folder / "state.pt"
        self.notebook, self.cache = folder / "teacher.jsonl", folder / "states"

    @property
    def has_work(self) -> bool:
        return any(path.exists() and path.stat().st_size for path in (self._state, self.notebook))

    def load(self) -> dict[str, Any] | None:
        if not self._state.exists():
            return None
        return torch.load(self._state, map_location="cpu", weights_only=True)

    def save(self, state: dict[str, Any]) -> None:
        """Replace the saved state, whole or not at all."""
        torch.save(state, data := io.BytesIO())  # Writing a file, torch would hide a full disk.
        (staged := self._state.with_suffix(".new")).write_bytes(data.getbuffer())
        put_in_place(staged, self._state)

    def claim(self, run: str) -> None:
        label = self.folder / "run"
        if label.exists() and label.read_text() == run:
            return
        if self._state.exists():
            raise InvalidInput(
                f"{self.folder} holds an interrupted run with other data, models or options. "
                "Repeat that run's command to finish it, or remove the folder."
            )
        self.notebook.unlink(missing_ok=True)
        label.write_text(run)


@contextmanager
def workspace(out: Path, run: str) -> Iterator[Workspace]:
    """`run` identifies the work. If the block fails, the folder stays to keep what was done."""
    out = out.resolve()
    space = Workspace(out.with_name(f"{out.name}.partial"))
    space.folder.mkdir(exist_ok=True)
    if {path.name for path in space.folder.iterdir()} - _OWN_FILES:
        raise InvalidInput(f"Training needs the folder {space.folder}, which holds other files.")
    try:
        lock = FileLock(space.folder / "lock").acquire(timeout=0)
    except Timeout as error:
        raise InvalidInput(f"Another run is training the gate for {out}.") from error
    with lock:
        space.claim(run)
        try:
            yield space
        except BaseException as error:
            shutil.rmtree(space.cache if space.has_work else space.folder, ignore_errors=True)
            if isinstance(error, OSError):
                message = f"Cannot write beside {out}: {error}. Repeat the command to resume."
                raise SidegateError(message) from error
            raise
        shutil.rmtree(space.folder)
