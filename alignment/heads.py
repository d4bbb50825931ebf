"""Matches attention heads: KV groups as units, then the query heads inside each group."""

import numpy as np

from alignment.architecture import Architecture
from alignment.assignment import Solver, maximise
from alignment.tensors import Array

Weights = tuple[Array, Array, Array, Array]
"""q, k, v and o."""


def match_heads(shape: Architecture, reference: Weights, source: Weights) -> tuple[Array, Solver]:
    """The source query head for each reference query head; exact for MHA, GQA and MQA."""
    heads, groups = shape.heads, shape.kv_heads
    size = heads // groups

    def by_rows(index: int, count: int) -> Array:
        return reference[index].reshape(count, -1) @ source[index].reshape(count, -1).T

    ours, theirs = (weights[3].reshape(shape.width, heads, -1) for weights in (reference, source))
    query_gain = by_rows(0, heads) + (ours @ theirs.mT).sum(axis=0)
    pairs = query_gain.reshape(groups, size, groups, size).transpose(0, 2, 1, 3)
    kv_gain = by_rows(1, groups) + by_rows(2, groups)

    # Each pair of groups starts at an upper bound, and is solved only if the optimum picks it.
    gain = kv_gain + pairs.max(axis=3).sum(axis=2)
    inner: dict[tuple[int, int], tuple[Array, Solver]] = {}
    while True:
        outer, solver = maximise(gain)
        chosen = list(enumerate(outer.tolist()))
        if all(pair in inner for pair in chosen):
            order = np.concatenate([b * size + inner[a, b][0] for a, b in chosen])
            searched = any(inner[pair][1] == "scipy" for pair in chosen)
            return order, "scipy" if searched else solver
        for pair in chosen:
            inner[pair] = maximise(pairs[pair])
            gain[pair] = kv_gain[pair] + pairs[pair][np.arange(size), inner[pair][0]].sum()
