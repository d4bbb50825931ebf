from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from alignment.architecture import Architecture
from alignment.assignment import assign, maximise
from alignment.compute import Products, TorchProducts
from alignment.heads import match_heads
from alignment.layers import mlp_blocks


def layer_pair(seed, noise, neurons=60, width=300):
    rng = np.random.default_rng(seed)
    source = rng.standard_normal((3, neurons, width)) * rng.uniform(0.5, 1.5, (neurons, 1))
    order, signs = rng.permutation(neurons), rng.choice([-1, 1], (neurons, 1))
    reference = source[:, order] + noise * rng.standard_normal(source.shape)
    reference[1:] *= signs
    sides = [[x[0], x[1], x[2].T.copy()] for x in (reference.astype("f4"), source.astype("f4"))]
    gain = reference[0] @ source[0].T + abs(reference[1] @ source[1].T + reference[2] @ source[2].T)
    return mlp_blocks(*sides), gain, order, signs[:, 0]


def test_a_collision_is_solved_not_repaired_greedily():
    order, solver = maximise(np.array([[2.0, 1], [9, 0]]))
    assert (order.tolist(), solver) == ([1, 0], "scipy")


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.1, 0.5, 2, 10, 100]), st.integers(1, 60))
def test_the_assignment_is_optimal_at_any_noise(seed, noise, neurons):
    blocks, gain, _, _ = layer_pair(seed, noise, neurons)
    order = assign(blocks, Products()).order
    assert sorted(order) == list(range(neurons))
    best = gain[linear_sum_assignment(gain, maximize=True)].sum()
    assert gain[np.arange(neurons), order].sum() == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("products", [Products(), TorchProducts("cpu")], ids=["numpy", "torch"])
@pytest.mark.parametrize(("noise", "solvers"), [(0.1, {"subset"}), (1.0, {"argmax", "scipy"})])
def test_signs_are_recovered_and_little_noise_needs_only_a_subset(products, noise, solvers):
    blocks, _, order, signs = layer_pair(0, noise)
    found = assign(blocks, products)
    assert found.solver in solvers
    assert (found.order.tolist(), found.signs.tolist()) == (order.tolist(), signs.tolist())


def test_dead_and_twin_neurons_stay_in_place():
    weights = np.random.default_rng(0).standard_normal((3, 20, 20), dtype="f4")
    weights[:, 3:6], weights[:, 12] = 0, weights[:, 7]
    side = [weights[0], weights[1], weights[2].T.copy()]
    found = assign(mlp_blocks(side, side), Products())
    assert (found.order.tolist(), set(found.signs)) == (list(range(20)), {1})


@given(st.integers(0, 1000))
def test_heads_match_a_search_over_every_grouped_permutation(seed):
    rng, shape = np.random.default_rng(seed), Architecture("llama", 1, 5, 1, 6, 3, 2, ())
    a, b = ([rng.standard_normal(s) for s in ((12, 5), (6, 5), (6, 5), (5, 12))] for _ in range(2))

    def gain(order):
        q, kv = (
            np.ravel([[2 * h, 2 * h + 1] for h in o]) for o in (order, np.array(order[::2]) // 2)
        )
        return sum(
            (x * y).sum() for x, y in zip(a, (b[0][q], b[1][kv], b[2][kv], b[3][:, q]), strict=True)
        )

    grouped = [
        o for o in permutations(range(6)) if all(o[i] // 2 == o[i + 1] // 2 for i in (0, 2, 4))
    ]
    assert tuple(match_heads(shape, a, b)[0]) == max(grouped, key=gain)
