"""Keeps tensors until their last planned use: in memory, then on disk, else not at all."""

import itertools
import shutil
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

_Key = TypeVar("_Key", bound=Hashable)
Tensors = tuple[Tensor, ...]


class StateCache:
    """First come, first kept: epochs visit everything equally often, so evicting adds no hit."""

    def __init__(self, memory_bytes: int = 0, disk_bytes: int = 0, folder: Path = Path()):
        """With `disk_bytes`, `folder` belongs to the cache, and is emptied."""
        self.memory_left, self.disk_left, self._folder = memory_bytes, disk_bytes, folder
        self._uses: Counter[Hashable] = Counter()
        self._in_memory: dict[Hashable, Tensors] = {}
        self._on_disk: dict[Hashable, tuple[Path, int, torch.device]] = {}
        self._numbers = itertools.count()
        self.hits = self.misses = 0
        if disk_bytes:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()

    def expect(self, keys: Iterable[Hashable]) -> None:
        self._uses.update(keys)

    def get(
        self, keys: Sequence[_Key], compute: Callable[[list[_Key]], list[Tensors]]
    ) -> list[Tensors]:
        """One use of each key. `compute` must return tensors that share no storage."""
        found = {key: value for key in keys if (value := self._read(key)) is not None}
        missing = [key for key in dict.fromkeys(keys) if key not in found]
        self.hits, self.misses = self.hits + len(found), self.misses + len(missing)
        fresh = dict(zip(missing, compute(missing), strict=True)) if missing else {}
        for key in keys:
            self._uses[key] -= 1
            if self._uses[key] <= 0:
                del self._uses[key]
                self._drop(key)
        for key, value in fresh.items():
            if key in self._uses:
                self._keep(key, value)
        return [found.get(key) or fresh[key] for key in keys]

    def _read(self, key: Hashable) -> Tensors | None:
        if key not in self._on_disk:
            return self._in_memory.get(key)
        path, _, device = self._on_disk[key]
        named = safetensors.torch.load(path.read_bytes())
        return tuple(named[str(index)].to(device) for index in range(len(named)))

    def _keep(self, key: Hashable, value: Tensors) -> None:
        size = sum(tensor.nbytes for tensor in value)
        if size <= self.memory_left:
            self._in_memory[key] = value
            self.memory_left -= size
        elif (size := size + 4096) <= self.disk_left:  # With the header and the last block.
            path = self._folder / str(next(self._numbers))
            try:
                safetensors.torch.save_file({str(i): t for i, t in enumerate(value)}, path)
            except (OSError, SafetensorError):  # The disk has filled up; recompute from now on.
                path.unlink(missing_ok=True)
                self.disk_left = 0
                return
            self._on_disk[key] = path, size, value[0].device
            self.disk_left -= size

    def _drop(self, key: Hashable) -> None:
        self.memory_left += sum(tensor.nbytes for tensor in self._in_memory.pop(key, ()))
        if key in self._on_disk:
            path, size, _ = self._on_disk.pop(key)
            path.unlink()
            self.disk_left += size
