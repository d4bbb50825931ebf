"""What a gate reads while it steers a batch of sequences."""

from typing import NamedTuple

from torch import Tensor

from service.model.ragged import HIDDEN


class Memory(NamedTuple):
    """A padded batch of encoded contexts, and of the words that the pointer may copy."""

    kv: Tensor
    """[contexts, rows, blocks, 2, kv_heads, head_dim]"""
    bias: Tensor
    """[contexts, rows]: an attention bias that hides padding."""
    word_keys: Tensor
    """[contexts, words, width]"""
    spellings: Tensor
    """[contexts, words, forms, tokens], as in `Words`."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)

    def blank(self, contexts: int, rows: int, words: int) -> "Memory":
        """A memory of the same gate with these sizes, all padding."""
        kv, *rest = (
            part.new_full((contexts, size, *part.shape[2:]), padding)
            for part, size, padding in zip(self, (rows, rows, words, words), _PADDING, strict=True)
        )
        # Stored with each head's rows side by side, in the order that attention reads them.
        return Memory(kv.movedim(1, 4).contiguous().movedim(4, 1), *rest)

    def write(self, index: int, one: "Memory") -> None:
        """Replace the context at `index` with `one`, in place."""
        for part, source, padding in zip(self, one, _PADDING, strict=True):
            part[index, : source.shape[1]] = source[0]
            part[index, source.shape[1] :] = padding

    def select(self, indices: Tensor) -> "Memory":
        return Memory(*(part.index_select(0, indices) for part in self))


_PADDING = 0, HIDDEN, 0, -1
