"""Fits one MLP layer of an 8B model's size, beside the full gain matrix and scipy.

python -m benchmarks.layer_fit [NOISE]
"""

import sys
import time

import numpy as np
from scipy.optimize import linear_sum_assignment

from alignment.assignment import assign
from alignment.compute import Products
from alignment.layers import mlp_blocks

NEURONS, WIDTH = 14336, 4096


def main(noise: float) -> None:
    rng = np.random.default_rng(0)
    source = [rng.standard_normal((NEURONS, WIDTH), np.float32) for _ in range(3)]
    order, signs = rng.permutation(NEURONS), rng.choice(np.array([-1, 1], np.float32), (NEURONS, 1))
    reference = [x[order] + noise * rng.standard_normal(x.shape, np.float32) for x in source]
    reference[1:] = [x * signs for x in reference[1:]]
    for side in (reference, source):
        side[2] = np.ascontiguousarray(side[2].T)  # As checkpoints store the down projection.

    start = time.perf_counter()
    found = assign(mlp_blocks(reference, source), Products())
    ours = time.perf_counter() - start

    start = time.perf_counter()
    signed = reference[1] @ source[1].T
    signed += reference[2].T @ source[2]
    gain = reference[0] @ source[0].T
    gain += np.abs(signed)
    products = time.perf_counter() - start
    rows, columns = linear_sum_assignment(gain, maximize=True)
    peer = time.perf_counter() - start

    same = np.array_equal(columns, found.order) and np.array_equal(
        np.sign(signed[rows, columns]), found.signs
    )
    print(f"{ours:.2f} s by {found.solver}; in full {peer:.1f} s, {products:.1f} s for products")
    print(f"{peer / ours:.1f}x, with {'the same' if same else 'ANOTHER'} answer")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 0.1)
