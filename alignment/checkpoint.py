"""A model's folder, checked against its architecture before any weight is read."""

import hashlib
import json
from pathlib import Path
from typing import Any, cast

import numpy as np
from blake3 import blake3

from alignment.architecture import EMBEDDING, HEAD, IGNORED_SUFFIX, Architecture
from alignment.errors import AlignmentError
from alignment.report import Input
from alignment.tensors import (
    STORED_AS,
    Array,
    Rows,
    Stored,
    chunks,
    decode,
    is_finite,
    open_pickled,
    open_safetensors,
)

Model = str | Path
"""A hub id or a folder."""

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Checkpoint:
    def __init__(self, model: Model):
        self.folder = _locate(model)
        self.name = str(self.folder.resolve() if Path(model).is_dir() else model)
        if not (self.folder / "config.json").is_file():
            raise AlignmentError(f"{self.name} has no config.json.")
        self.config = self.read_json("config.json")
        self.architecture = Architecture.from_config(self.name, self.config)
        self.roles = self.architecture.roles()
        self._digest: str | None = None

        self._files = self._weight_files()
        self.tensors: dict[str, Stored] = {}
        for path in self._files:
            found = (open_safetensors if path.suffix == ".safetensors" else open_pickled)(path)
            self.tensors |= {n: t for n, t in found.items() if not n.endswith(IGNORED_SUFFIX)}
        self.tied = bool(self.config.get("tie_word_embeddings"))
        if self.tied:  # Either name may hold the one tensor.
            for name, other in ((HEAD, EMBEDDING), (EMBEDDING, HEAD)):
                if other in self.tensors:
                    self.tensors.setdefault(name, self.tensors[other])
        self._check_tensors()
        self.tied = self.tied and self._head_is_embedding()

    @property
    def rows(self) -> int:
        """Of the embedding, which may be padded past the tokenizer."""
        return self.tensors[EMBEDDING].shape[0]

    def read(self, name: str, rows: Rows = None) -> Array:
        """A `Reader`."""
        stored = self.tensors[name]
        rows = np.arange(stored.shape[0]) if rows is None else rows
        out = np.empty((len(rows), *stored.shape[1:]), np.float32)
        for part in chunks(out.shape):
            if not is_finite(decode(stored.fetch(rows[part]), out[part])):
                raise AlignmentError(f"{name} in {self.name} holds NaN or infinite values.")
        return out

    def read_json(self, filename: str) -> dict[str, Any]:
        """One of the folder's JSON files; empty if it is absent."""
        path = self.folder / filename
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise AlignmentError(f"{filename} in {self.name} is not JSON: {error}") from error
        if not isinstance(content, dict):
            raise AlignmentError(f"{filename} in {self.name} is not a JSON object.")
        return content

    def digest(self) -> str:
        """BLAKE3 of the weight files' own BLAKE3 digests, in the order of their names."""
        if self._digest is None:
            whole = blake3()
            for path in self._files:
                with path.open("rb") as file:
                    whole.update(hashlib.file_digest(file, cast(Any, blake3)).digest())
            self._digest = f"blake3:{whole.hexdigest()}"
        return self._digest

    def identify(self) -> Input:
        return Input(self.name, self.digest())

    def require_same_architecture(self, other: "Checkpoint") -> None:
        if differences := self.architecture.differences(other.architecture):
            raise AlignmentError(f"{self.name} and {other.name} differ: {'; '.join(differences)}.")

    def _weight_files(self) -> list[Path]:
        for filename in _WEIGHT_FILES:
            if (self.folder / filename).is_file():
                return [self.folder / filename]
            if shards := self.read_json(f"{filename}.index.json").get("weight_map"):
                paths = [self.folder / shard for shard in sorted(set(shards.values()))]
                if missing := [path.name for path in paths if not path.is_file()]:
                    raise AlignmentError(f"{self.name} lacks the shard {', '.join(missing)}.")
                return paths
        raise AlignmentError(f"{self.name} has no weights: {' or '.join(_WEIGHT_FILES)}.")

    def _check_tensors(self) -> None:
        if unknown := [name for name in self.tensors if name not in self.roles]:
            family = self.architecture.family
            raise AlignmentError(f"{self.name} has a tensor that {family} does not: {unknown[0]}.")
        for name, role in self.roles.items():
            stored = self.tensors.get(name)
            if stored is None:
                raise AlignmentError(f"{self.name} lacks the tensor {name}.")
            if stored.dtype not in STORED_AS:
                raise AlignmentError(f"{name} in {self.name} has the type {stored.dtype}.")
            if stored.shape != (shape := self.architecture.shape(role, self.rows)):
                raise AlignmentError(
                    f"{name} in {self.name} has the shape {list(stored.shape)}, "
                    f"and its config says {list(shape)}."
                )

    def _head_is_embedding(self) -> bool:
        """transformers leaves a head untied if it is stored with values of its own."""
        head, embedding, rows = self.tensors[HEAD], self.tensors[EMBEDDING], np.arange(self.rows)
        return head is embedding or all(
            np.array_equal(head.fetch(rows[part]), embedding.fetch(rows[part]))
            for part in chunks(head.shape)
        )


def _locate(model: Model) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if isinstance(model, Path) or model.startswith((".", "/", "~")):
        raise AlignmentError(f"There is no folder {model}.")
    from huggingface_hub import errors, snapshot_download

    from alignment.hub import stand_in

    def download(*weights: str) -> Path:
        patterns = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", *weights]
        return Path(snapshot_download(str(model), allow_patterns=patterns, ignore_patterns="*/*"))

    try:
        folder = stand_in(model) or download("model*.safetensors")
        return folder if any(folder.glob("*.safetensors")) else download("pytorch_model*.bin")
    except errors.GatedRepoError as error:
        raise AlignmentError(
            f"{model} is gated: accept its licence on huggingface.co, then run `hf auth login`."
        ) from error
    except (OSError, ValueError) as error:
        raise AlignmentError(
            f"{model} is no folder, and the hub did not give it: {error}"
        ) from error
