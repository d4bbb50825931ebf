"""Fits the residual basis from vectors that two models hold for the same things."""

from collections.abc import Callable

import numpy as np

from alignment.assignment import Block, assign
from alignment.compute import Products
from alignment.tensors import Array, chunks, squared_norm

Pairs = Callable[[Array], tuple[Array, Array]]
"""The reference's and the source's vectors with the given indices, each [vectors, width]."""

_ROTATION_MUST_LEAVE = 0.8  # Of the best permutation's distance, on vectors that it never saw.


def fit_residual(pairs: Pairs, count: int, width: int, products: Products) -> Array:
    """A permutation, unless a rotation does clearly better."""
    shuffled = np.random.default_rng(0).permutation(count)
    held_out, rest = np.split(shuffled, [min(count // 8, 512)])
    reference, source = pairs(np.sort(rest[: max(3 * width, 2048)]))
    order = assign([Block(reference.T, source.T)], products).order
    if not len(held_out):
        return order

    test, theirs = pairs(np.sort(held_out))
    permuted = squared_norm(test - theirs[:, order])
    # Fewer vectors than dimensions leave a rotation undetermined.
    if len(reference) > width and permuted > 1e-5 * squared_norm(test):
        rotation = _nearest_rotation(products.matmul(source.T, reference))
        if squared_norm(test - theirs @ rotation) < _ROTATION_MUST_LEAVE**2 * permuted:
            moments = np.zeros((width, width))
            for part in chunks((count, width), scale=16):
                reference, source = pairs(np.arange(count)[part])
                moments += products.matmul(source.T, reference)
            return _nearest_rotation(moments).astype(np.float32)
    return order


def _nearest_rotation(moments: Array) -> Array:
    """Orthogonal Procrustes."""
    left, _, right = np.linalg.svd(moments)
    return left @ right
