"""Writes outputs whole or not at all."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from alignment.durable import put_in_place
from alignment.errors import AlignmentError
from alignment.tensors import STORED_AS, Array

SHARD_BYTES = 5 * 10**9
Layout = Mapping[str, tuple[tuple[int, ...], str]]
"""Each tensor's shape and stored type."""


def require_new(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise AlignmentError(f"{path} already exists; remove it or choose another name.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path to create a file or folder at, which becomes `path` if the block succeeds.

    It lies in a hidden folder beside `path`. If a killed run left one, this run reuses its space.
    """
    require_new(path)
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.partial")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(scratch / "lock").acquire(blocking=False)
    except Timeout as error:
        raise AlignmentError(f"Another run is writing {path}.") from error
    with lock:
        try:
            shutil.rmtree(work := scratch / "work", ignore_errors=True)
            work.mkdir()
            yield work / path.name
            require_new(path)
            put_in_place(work / path.name, path)
        except OSError as error:
            raise AlignmentError(f"Cannot write {path}: {error}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


class ShardWriter:
    """Lays safetensors shards out first, so that any thread can then write any rows."""

    def __init__(self, folder: Path, layout: Layout):
        sizes = {n: math.prod(shape) * STORED_AS[t].itemsize for n, (shape, t) in layout.items()}
        if sum(sizes.values()) > (free := shutil.disk_usage(folder).free):
            raise OSError(
                f"it needs {sum(sizes.values()) / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free"
            )
        shards: list[list[str]] = [[]]
        for name in layout:
            if shards[-1] and sum(sizes[n] for n in shards[-1]) + sizes[name] > SHARD_BYTES:
                shards.append([])
            shards[-1].append(name)

        self._places: dict[str, tuple[Path, int]] = {}
        for number, names in enumerate(shards, 1):
            suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            path, end = folder / f"model{suffix}.safetensors", 0
            header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
            for name in sorted(
                names, key=lambda n: -STORED_AS[layout[n][1]].itemsize
            ):  # Aligns them.
                shape, dtype = layout[name]
                header[name] = {
                    "dtype": dtype,
                    "shape": shape,
                    "data_offsets": [end, end + sizes[name]],
                }
                end += sizes[name]
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8)
            path.write_bytes(len(text).to_bytes(8, "little") + text)
            self._places |= {n: (path, 8 + len(text) + header[n]["data_offsets"][0]) for n in names}
        if len(shards) > 1:
            files = {name: path.name for name, (path, _) in self._places.items()}
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
            write_json(folder / "model.safetensors.index.json", index)

    def write(self, name: str, first_row: int, stored: Array) -> None:
        path, offset = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset + first_row * (stored.nbytes // len(stored)))
            file.write(stored.data)
