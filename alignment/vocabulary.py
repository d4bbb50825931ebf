"""Which token each embedding row stands for."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from alignment.checkpoint import Checkpoint
from alignment.errors import AlignmentError
from alignment.tensors import Array


class Vocabulary:
    """A checkpoint's tokenizer. A checkpoint saved without one borrows `fallback`'s."""

    def __init__(self, checkpoint: Checkpoint, fallback: Checkpoint):
        self._checkpoint = checkpoint
        self.owner = checkpoint if _has_tokenizer(checkpoint) else fallback
        self.present = _has_tokenizer(self.owner)
        spec = self.specification()
        self.added: dict[str, dict[str, Any]] = {t["content"]: t for t in spec["added_tokens"]}
        tokens = spec["model"]["vocab"]
        if isinstance(tokens, list):  # Unigram lists pieces with their scores.
            tokens = {piece: index for index, (piece, _) in enumerate(tokens)}
        self.ids: dict[str, int] = tokens | {
            text: token["id"] for text, token in self.added.items()
        }
        self.size = max(self.ids.values()) + 1
        if self.size > checkpoint.rows:
            raise AlignmentError(
                f"The tokenizer of {self.owner.name} has {self.size} tokens, "
                f"but {checkpoint.name} has only {checkpoint.rows} embedding rows."
            )

    def specification(self) -> dict[str, Any]:
        """The content of tokenizer.json."""
        if not self.present:  # With no tokenizer anywhere, a row's number is its only name.
            numbered = {str(row): row for row in range(self._checkpoint.rows)}
            return {"added_tokens": [], "model": {"vocab": numbered}}
        if spec := self.owner.read_json("tokenizer.json"):
            return spec
        from transformers import AutoTokenizer

        tokenizer: Any = AutoTokenizer.from_pretrained(self.owner.folder, trust_remote_code=False)
        return json.loads(tokenizer.backend_tokenizer.to_str())

    @cached_property
    def tokens(self) -> dict[int, str]:
        return {index: text for text, index in self.ids.items()}

    def rows_for(self, ids: dict[str, int], count: int) -> Array:
        """For each of `count` rows numbered by `ids`, the same token's row here, or -1."""
        rows = np.full(count, -1)
        rows[list(ids.values())] = [self.ids.get(text, -1) for text in ids]
        return rows


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((checkpoint.folder / name).is_file() for name in names)
