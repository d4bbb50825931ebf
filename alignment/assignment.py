"""Exact assignments, without the full cost matrix where that can be proven unnecessary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from alignment.compute import Products
from alignment.tensors import Array, chunks, sample_rows

Solver = Literal["subset", "argmax", "scipy"]
"""The costliest step that was needed: a proof from a few columns, full rows, or a search."""

_ROUNDING = 2e-5  # Of a squared norm: more than float32 sums lose.


@dataclass(frozen=True)
class Block:
    """Features of the units to be matched, one unit a row."""

    reference: Array
    source: Array
    signed: bool = False
    """A unit may flip the sign of all its signed blocks at once."""


@dataclass(frozen=True)
class Assignment:
    order: Array
    """The source unit for each reference unit."""
    signs: Array
    solver: Solver


def maximise(gain: Array) -> tuple[Array, Solver]:
    """The distinct column for each row that maximises the total gain."""
    best = gain.argmax(axis=1)
    if len(np.unique(best)) == len(best):
        return best, "argmax"
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    return linear_sum_assignment(gain, maximize=True)[1], "scipy"


def assign(blocks: Sequence[Block], products: Products) -> Assignment:
    """The permutation and signs that minimise the squared distance. Ties go to the identity.

    Distance over some columns of the first block, which must be unsigned, is a lower bound on the
    full distance. A row whose proposed match is closer in full than every rival's bound is proven.
    """
    first, count = blocks[0], len(blocks[0].reference)
    units = np.arange(count)
    own_norms, norms = _norms(b.reference for b in blocks), _norms(b.source for b in blocks)
    order, rivals, unproven = units.copy(), np.zeros(count), units
    solver: Solver = "subset"

    gains, signs = np.zeros(count), np.ones(count, np.int8)
    width = max(sum(block.reference.shape[1] for block in blocks) // 48, 64)
    for columns in (width, 4 * width) if count > 1 else ():
        queries, keys = first.reference[unproven, :columns], first.source[:, :columns]
        ones = np.ones((len(queries), 1), np.float32)
        proposed, second = products.two_lowest(
            np.hstack([-2 * queries, ones]), np.hstack([keys, _row_dots(keys, keys)[:, None]])
        )
        stale = unproven[(proposed != order[unproven]) | (columns == width)]
        order[unproven], rivals[unproven] = proposed, second + _row_dots(queries, queries)
        gains[stale], signs[stale] = _pair_gains(blocks, stale, order[stale])
        scale = own_norms + norms[order]
        unproven = np.flatnonzero(scale * (1 + _ROUNDING) - 2 * gains >= rivals)
        if not len(unproven):
            break

    # The unproven rows, and any that want the same column, are solved together over all columns.
    # Every other row has its own best column, so once nothing collides the whole is optimal.
    solved, rows = np.zeros(0, np.int64), np.zeros((0, count), np.float32)
    while len(new := np.setdiff1d(np.union1d(unproven, _colliding(order)), solved)):
        if solver == "scipy" and len(solved) > count // 4:
            new = np.setdiff1d(units, solved)
        solved = np.concatenate([solved, new])
        rows = np.concatenate([rows, gain_rows(blocks, new, products) - norms / 2])
        order[solved], solver = maximise(rows)
    if len(solved):
        gains[solved], signs[solved] = _pair_gains(blocks, solved, order[solved])
        moved = np.flatnonzero(order != units)
        staying, staying_signs = _pair_gains(blocks, moved, moved)
        if staying.sum() >= gains[moved].sum() - _ROUNDING * abs(gains[moved].sum()):
            order[moved], signs[moved] = moved, staying_signs
    return Assignment(order, signs, solver)


def gain_rows(blocks: Sequence[Block], rows: Array, products: Products) -> Array:
    """Rows of the full gain matrix: the unsigned dot products, plus the signed ones' magnitude."""
    totals = np.zeros((2, len(rows), len(blocks[0].source)), np.float32)
    for block in blocks:
        totals[int(block.signed)] += products.matmul(block.reference[rows], block.source.T)
    return totals[0] + np.abs(totals[1])


def similarity(blocks: Sequence[Block], order: Array, products: Products) -> tuple[float, float]:
    """On a sample of units: the cosine to their matches, and its lead over the best rival's."""
    rows = sample_rows(len(order))
    own_norms, norms = _norms(b.reference[rows] for b in blocks), _norms(b.source for b in blocks)
    cosines = gain_rows(blocks, rows, products) / np.sqrt(np.outer(own_norms, norms) + 1e-30)
    matched = cosines[np.arange(len(rows)), order[rows]]
    cosines[np.arange(len(rows)), order[rows]] = 0
    live = own_norms > 0  # Pruned units say nothing either way.
    if not live.any():
        return 1.0, 1.0
    return float(matched[live].mean()), float((matched - cosines.max(axis=1))[live].mean())


def _colliding(order: Array) -> Array:
    return np.flatnonzero(np.bincount(order)[order] > 1)


def _norms(matrices: Iterable[Array]) -> Array:
    """Each unit's squared norm."""
    return np.sum([_row_dots(matrix, matrix) for matrix in matrices], axis=0)


def _row_dots(a: Array, b: Array) -> Array:
    return np.vecdot(a, b) if a.strides[1] == a.itemsize else np.einsum("ij,ij->i", a, b)


def _pair_gains(blocks: Sequence[Block], rows: Array, columns: Array) -> tuple[Array, Array]:
    totals = np.zeros((2, len(rows)))
    for block in blocks if len(rows) else ():
        a, b, total = block.reference, block.source, totals[int(block.signed)]
        if a.strides[1] == a.itemsize:
            for part in chunks((len(rows), a.shape[1])):
                total[part] += np.vecdot(_pick(a, rows[part], 0), _pick(b, columns[part], 0))
        else:  # A transposed matrix: walk it in the order of its memory.
            for part in chunks(a.T.shape):
                total += _row_dots(_pick(a.T[part], rows, 1).T, _pick(b.T[part], columns, 1).T)
    return totals[0] + np.abs(totals[1]), np.where(totals[1] < 0, -1, 1)


def _pick(matrix: Array, index: Array, axis: int) -> Array:
    """`take`, without a copy if the index is one run."""
    if (np.diff(index) == 1).all():
        return matrix[(slice(None),) * axis + (slice(index[0], index[-1] + 1),)]
    return matrix.take(index, axis, mode="wrap")
