"""g is linear, invertible, and leaves the logits alone."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.architecture import Architecture
from alignment.errors import AlignmentError
from alignment.map import Map
from benchmarks.forks import scramble, with_noise
from benchmarks.random_models import tiny_model
from tests.alignment.parts import FAMILIES, assert_same_logits


@cache
def model_of(name):
    kind, overrides = FAMILIES[name]
    return tiny_model(kind, **overrides | {"num_hidden_layers": 2, "tie_word_embeddings": False})


def reader(weights):
    return lambda name, rows: np.array(weights[name].numpy()[slice(None) if rows is None else rows])


def random_map(model, seed, rotate):
    scrambled, factors = scramble(model, seed, rotate)
    shape = Architecture.from_config("test", model.config.to_dict())
    return Map(shape, **{name: factor.numpy() for name, factor in factors.items()}), scrambled


cases = given(st.sampled_from(sorted(FAMILIES)), st.integers(0, 1000), st.booleans())


@cases
@settings(max_examples=30)
def test_g_equals_an_independent_scramble_and_preserves_the_logits(name, seed, rotate):
    model = model_of(name)
    g, scrambled = random_map(model, seed, rotate)
    read, mapped = g.apply(g.folded(reader(model.state_dict()))), copy.deepcopy(model)
    mapped.load_state_dict({key: torch.from_numpy(read(key, None)) for key in model.state_dict()})
    torch.testing.assert_close(mapped.state_dict(), scrambled.state_dict())
    assert_same_logits(mapped, model)


@cases
@settings(max_examples=30)
def test_g_is_linear_and_invertible_on_any_rows(name, seed, rotate):
    model = model_of(name)
    g, _ = random_map(model, seed, rotate)
    x, y = model.state_dict(), with_noise(model, 1, seed).state_dict()
    mixed = {key: 2 * x[key] - 0.5 * y[key] for key in x}
    back = g.unfolded(g.inverse().apply(g.apply(g.folded(reader(x)))), reader(x))
    for key in x:
        rows = np.random.default_rng(seed).permutation(len(x[key]))[:7]
        expected = 2 * g.apply(reader(x))(key, None) - 0.5 * g.apply(reader(y))(key, None)
        np.testing.assert_allclose(g.apply(reader(mixed))(key, rows), expected[rows], atol=1e-5)
        np.testing.assert_allclose(back(key, rows), x[key][rows], atol=1e-5)


@pytest.mark.parametrize("rotate", [False, True])
def test_a_map_survives_its_file(rotate, tmp_path):
    g, _ = random_map(model_of("qwen2"), 0, rotate)
    g.save(tmp_path / "g.map")
    assert Map.load(tmp_path / "g.map").to_bytes() == g.to_bytes()
    with pytest.raises(AlignmentError, match="already exists"):
        g.save(tmp_path / "g.map")
    assert [path.name for path in tmp_path.iterdir()] == ["g.map"]


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    g, _ = random_map(model_of("qwen2"), 0, False)
    split_groups = np.tile(np.roll(np.arange(8), 1), (2, 1))
    for data, message in [
        (g.to_bytes()[:-9], "Cannot read"),
        (replace(g, mlp=g.mlp // 2).to_bytes(), "damaged"),
        (replace(g, heads=split_groups).to_bytes(), "damaged"),
        (g.to_bytes().replace(b'version\\": 1', b'version\\": 2'), "version is 2"),
    ]:
        (tmp_path / "g.map").write_bytes(data)
        with pytest.raises(AlignmentError, match=message):
            Map.load(tmp_path / "g.map")
