"""The three checkpoints of a merge, and the merged weights as a function of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from alignment.architecture import EMBEDDING, HEAD
from alignment.chat import ChatSetup
from alignment.checkpoint import Checkpoint, Model
from alignment.compute import Progress, choose_products, in_parallel
from alignment.errors import AlignmentError
from alignment.fitting import fit_checkpoints
from alignment.layers import compare
from alignment.map import Map
from alignment.output import Layout
from alignment.tensors import TORCH_NAMES, Array, Reader, Rows, sample_rows
from alignment.vocabulary import Vocabulary

_SAME_FRAME = 0.6  # One sign flip in two, or one head in two out of place, leaves 0.5.
_RETRAINED = 0.5  # A row's change, as a share of its new length, that marks the old as untrained.


class Sources:
    def __init__(self, base: Model, instruct: Model, fork: Model, device: str | None = None):
        with in_parallel(Checkpoint, (base, instruct, fork)) as checkpoints:
            self.base, self.instruct, self.fork = checkpoints
        for other in (self.instruct, self.fork):
            self.base.require_same_architecture(other)
        self._require_one_frame()
        self.products = choose_products(device, self.base.architecture)

        base_tokens = Vocabulary(self.base, self.instruct)
        instruct_tokens = Vocabulary(self.instruct, self.base)
        fork_tokens = Vocabulary(self.fork, base_tokens.owner)
        self.chat = ChatSetup(self.instruct, instruct_tokens, fork_tokens)
        self.rows = max(self.fork.rows, fork_tokens.size + len(self.chat.appended))
        self.same_vocabulary = self.chat.ids == instruct_tokens.ids
        # For each merged row, the same token's row in each input, or -1.
        self._base_rows, self._instruct_rows, self._fork_rows = (
            tokens.rows_for(self.chat.ids, self.rows)
            for tokens in (base_tokens, instruct_tokens, fork_tokens)
        )

    def map(self, given: Map | str | Path | None, progress: Progress) -> Map:
        """g from the base to the fork: the `given` one if it is theirs, else a new fit."""
        if given is None:
            rows = np.where(self._fork_rows >= 0, self._base_rows, -1)[: self.fork.rows]
            return fit_checkpoints(self.fork, self.base, rows, None, self.products, progress)
        g = given if isinstance(given, Map) else Map.load(given)
        with in_parallel(Checkpoint.digest, (self.fork, self.base)) as digests:
            wanted = tuple(digests)
        for candidate in (g, g.inverse()):
            if (report := candidate.report) and (
                report.reference.digest,
                report.source.digest,
            ) == wanted:
                return candidate
        between = f"{g.report.source.name} and {g.report.reference.name}" if g.report else "others"
        raise AlignmentError(
            f"The map was fitted between other weights ({between}) than those of "
            f"{self.base.name} and {self.fork.name}. Fit it again."
        )

    def layout(self, g: Map, dtype: str | None) -> Layout:
        """The head stays tied if it is in all three inputs, and no gain is folded into it."""
        tied = self.base.tied and self.instruct.tied and self.fork.tied and not g.rotates
        return {
            name: (g.architecture.shape(role, self.rows), dtype or self.fork.tensors[name].dtype)
            for name, role in self.fork.roles.items()
            if not (tied and name == HEAD)
        }

    def config(self, layout: Layout) -> dict[str, Any]:
        config = self.fork.config | {
            "vocab_size": self.rows,
            "tie_word_embeddings": HEAD not in layout,
        }
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
        return config | dict.fromkeys(keys, TORCH_NAMES[layout[EMBEDDING][1]])

    def merged(
        self, g: Map, scale: float, observe: Callable[[Array], None] | None = None
    ) -> Reader:
        """fork + scale * g(instruct - base). `observe` sees each piece of the second term.

        A chat token that the base never trained, or that the base or the fork lacks, has nothing
        to add a difference to. It takes the instruct model's row whole.
        """
        base, instruct, fork = (g.folded(c.read) for c in (self.base, self.instruct, self.fork))
        replaced = {name: self._replaced_rows(name, scale) for name in (EMBEDDING, HEAD)}
        from_fork = np.where(np.arange(self.rows) < self.fork.rows, np.arange(self.rows), -1)

        def start(name: str, rows: Rows) -> Array:
            if name not in replaced:
                return fork(name, rows)
            return _gather(fork, name, np.where(replaced[name], -1, from_fork), rows)

        def difference(name: str, rows: Rows) -> Array:
            if name in replaced:
                whole = replaced[name]
                both = (self._base_rows >= 0) & (self._instruct_rows >= 0) & ~whole
                new = _gather(instruct, name, np.where(both | whole, self._instruct_rows, -1), rows)
                old = _gather(base, name, np.where(both, self._base_rows, -1), rows)
                factor = np.where(whole if rows is None else whole[rows], 1, scale).astype(
                    np.float32
                )
            else:
                new, old, factor = (
                    instruct(name, rows),
                    base(name, rows),
                    np.array(scale, np.float32),
                )
            new -= old
            if scale != 1:
                new *= factor.reshape(-1, *[1] * (new.ndim - 1))
            return new

        mapped = g.apply(difference, self.products.matmul)

        def total(name: str, rows: Rows) -> Array:
            vector = mapped(name, rows)
            if observe:
                observe(vector)
            vector += start(name, rows)
            return vector

        return total

    def _require_one_frame(self) -> None:
        """instruct - base is a chat vector only if the two share their coordinates."""
        for name, role in self.base.roles.items():
            if role.layer is None or len(role.axes) != 2:
                continue
            rows = sample_rows(self.base.tensors[name].shape[0])
            pair = self.base.read(name, rows), self.instruct.read(name, rows)
            if (cosine := compare([pair]).cosine) < _SAME_FRAME:
                raise AlignmentError(
                    f"{self.instruct.name} is unrelated to {self.base.name}, or is in other "
                    f"coordinates: {name} has a cosine of only {cosine:.2f} between them."
                )

    def _replaced_rows(self, name: str, scale: float) -> Array:
        replaced = np.zeros(self.rows, bool)
        replaced[list(self.chat.appended.values())] = True
        for row in (self.chat.ids[text] for text in self.chat.tokens if scale > 0):
            if self._base_rows[row] < 0:
                replaced[row] = True
                continue
            new = self.instruct.read(name, self._instruct_rows[[row]])
            change = new - self.base.read(name, self._base_rows[[row]])
            replaced[row] |= np.linalg.norm(change) > _RETRAINED * np.linalg.norm(new)
        return replaced


def _gather(read: Reader, name: str, table: Array, rows: Rows) -> Array:
    """The rows that `table` names, and zeros where it says -1."""
    wanted = table if rows is None else table[rows]
    found = read(name, wanted[wanted >= 0])
    if len(found) == len(wanted):
        return found
    out = np.zeros((len(wanted), found.shape[1]), np.float32)
    out[wanted >= 0] = found
    return out
