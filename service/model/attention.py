"""Where each row of a packed batch looks, and that attention in plain torch.

A row attends to its own sequence up to itself. At an answer position it may also attend, in the
same softmax, to the instruction as the content model has read it apart from the prompt. For that
part its query takes another position, just after the instruction's end, so that the instruction is
as near after a long document as after a short one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from service.model.placement import upload

SLOT, POSITION, TABLE, FIRST, END, AFTER = COLUMNS = range(6)
"""The columns of `Places.rows`."""
CLOSED = -1e4
"""An openness at which the instruction's weight is exactly zero."""
SHORT_RUN, LONG_TILE = 16, 64
_GAP = 4  # Between the instruction's end and the answer, as a chat template's header would be.


class Instruction(NamedTuple):
    """What a run of answer positions sees beside its own sequence."""

    pages: Sequence[int]
    first: int
    end: int
    """Its keys lie from `first` to `end` in its pages."""
    shift: int
    """Its length in tokens, less the position at which the answer starts."""


@dataclass(frozen=True)
class Places:
    rows: Tensor
    """[rows, 6]: the cache slot for the row's key and value; its position; its row of `tables`;
    the instruction's first and end positions that it may see; its query's position there."""
    tables: Tensor
    """[sequences, pages]: the pages of the instruction up to its end, then the sequence's own."""
    page_size: int
    short_tiles: Tensor
    long_tiles: Tensor
    """[tiles, 2]: the first row and the count of runs of one sequence. A run
    of more than SHORT_RUN rows is cut into long tiles. Rows in no tile have no defined result."""


class Layout:
    """Gathers a batch's rows on the host, one run of a sequence's positions at a time."""

    def __init__(self, page_size: int, window: int):
        self._page_size, self._window = page_size, window
        self.rows: list[tuple[int, int, int, int, int, int]] = []
        self._tables: list[Sequence[int]] = []
        self._tiles: tuple[list[tuple[int, int]], list[tuple[int, int]]] = [], []

    def add(
        self, pages: Sequence[int], positions: range, instruction: Instruction | None = None
    ) -> None:
        top, page, count = len(self.rows), self._page_size, len(positions)
        leading, first, end, shift = instruction or ((), 0, 0, 0)
        table, last = len(self._tables), self._window - 1
        self._tables.append([*leading, *pages])
        self.rows += [
            (
                pages[at // page] * page + at % page,
                at,
                table,
                first,
                end,
                min(at + shift + _GAP, last),
            )
            for at in positions
        ]
        tiles = [(top + i, min(LONG_TILE, count - i)) for i in range(0, count, LONG_TILE)]
        self._tiles[count > SHORT_RUN].extend(tiles or [(0, 0)])

    def pad(self, rows: int, slot: int) -> None:
        """Fill up to so many rows with ones that belong to no sequence, and write to `slot`."""
        self.rows += [(slot, 0, 0, 0, 0, 0)] * (rows - len(self.rows))

    def upload(self, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor, Places]:
        """One buffer on the device, and the tokens and the places that are views of it."""
        width = 1 << (max(64, *map(len, self._tables)) - 1).bit_length()  # Few shapes should recur.
        tables = np.zeros((len(self._tables), width), np.int64)
        for row, pages in zip(tables, self._tables, strict=True):
            row[: len(pages)] = pages
        # With the tokens last, each part starts on a 16-byte boundary, as Triton compiles for.
        parts = [np.asarray(x, np.int64).ravel() for x in (self.rows, tables, *self._tiles, tokens)]
        numbers = upload(np.concatenate(parts), device)
        rows, pages, short, long, inputs = numbers.split([len(part) for part in parts])
        runs = short.view(-1, 2), long.view(-1, 2)
        return (
            numbers,
            inputs,
            Places(rows.view(-1, 6), pages.view(-1, width), self._page_size, *runs),
        )


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply RoPE to `x` [tokens, heads, head_dim], given each token's row of `Decoder.rope`."""
    cos, sin = rope[:, :1], rope[:, 1:]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def attend_densely(
    qkv: Tensor, rope: Tensor, places: Places, cache: Tensor, openness: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result [rows, heads, head_dim], and a copy of the cache with the rows stored in it.

    `qkv` is [rows, heads + 2 * kv_heads, head_dim], before RoPE; `cache` is [2, kv_heads, slots,
    head_dim]; `openness` [rows, heads] is added to the scores of the instruction, which is not
    seen by rows past its end. This is differentiable, and scores every slot, so the cache must be
    small. No slot may belong both to an instruction and to a sequence.
    """
    kv_heads, slots, dim = cache.shape[1:]
    slot, position, table, first, end, after = places.rows.T
    raw, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    own = torch.stack([rotate(k, rope[position]), v]).transpose(1, 2)
    cache = cache.index_copy(2, slot, own.to(cache.dtype))
    q, (keys, values) = rotate(raw, rope[position]), cache

    page = places.page_size
    steps = torch.arange(places.tables.shape[1] * page, device=qkv.device)
    listed = (places.tables[:, steps // page] * page + steps % page)[table]

    def between(start: Tensor, stop: Tensor) -> Tensor:
        chosen = listed.where((steps >= start[:, None]) & (steps < stop[:, None]), slots)
        mask = listed.new_zeros(len(listed), slots + 1, dtype=torch.bool)
        return mask.scatter_(1, chosen, True)[:, :slots]

    start = -(-end // page) * page
    seen = between(start, start + position + 1)
    if openness is not None:
        # Wider queries and keys give the instruction its own query and bias within one softmax.
        openness = F.pad(openness, (0, 0, 0, len(q) - len(openness)), value=CLOSED)
        instruction = between(first, end)
        seen, flag = seen | instruction, instruction.any(dim=0)[:, None].to(keys.dtype)
        bias = F.pad(openness[:, :, None].to(q.dtype), (0, 7))
        q = torch.cat([q, rotate(raw, rope[after]), bias], dim=2)
        marks = (flag * dim**0.5).expand(kv_heads, -1, 8)
        keys = torch.cat([keys * (1 - flag), keys * flag, marks], dim=2)
    keys, values = (
        x.repeat_interleave(q.shape[1] // kv_heads, dim=0)[None] for x in (keys, values)
    )
    out = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys, values, seen, scale=dim**-0.5
    )
    return out[0].transpose(0, 1), cache
