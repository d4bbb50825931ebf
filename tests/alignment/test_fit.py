import json
from importlib.resources import files

import numpy as np
import pytest
import torch

from alignment.assignment import Assignment
from alignment.errors import AlignmentError
from alignment.fitting import Unrelated, fit
from alignment.map import Map
from benchmarks.forks import fold_gains, scramble
from benchmarks.random_models import tiny_model
from tests.alignment.parts import FAMILIES, Family, edit_json, edit_weights
from tests.parts import sidegate


def assert_recovered(g, truth, tolerance=0.0):
    np.testing.assert_allclose(g.residual, truth["residual"], atol=tolerance)
    for name in ("mlp", "signs", "heads"):
        np.testing.assert_array_equal(getattr(g, name), truth[name])


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_entry_of_a_scramble_is_recovered(name, rotate, tmp_path):
    family = Family(tmp_path, name)
    family.fork, truth = scramble(family.fork, rotate=rotate)
    base, _, fork = family.write()
    g = fit(fork, base)
    assert_recovered(g, truth, 0.02 * rotate)
    report = g.report
    assert (report.verdict, report.rejected) == ("rotated" if rotate else "permuted", ())
    assert all(factor.distance_after < factor.distance_before for factor in report.factors)
    assert report.factors[-1].distance_after < 0.11
    assert report.explained_share > 0.85


@pytest.mark.parametrize("rotate", [False, True])
def test_the_basis_can_come_from_activations(rotate, tmp_path):
    family = Family(tmp_path, max_position_embeddings=2048)
    family.fork, truth = scramble(family.fork, rotate=rotate)
    base, _, fork = family.write()
    text = tmp_path / "calibration.txt"
    text.write_text(
        files("alignment").joinpath("samples.toml").read_text(), "utf-8-sig", newline="\r\n"
    )
    g = fit(fork, base, text=text)
    assert_recovered(g, truth, 0.2 * rotate)
    assert g.report.residual_from == "activations"
    text.write_text("Hello.")
    with pytest.raises(AlignmentError, match="too short"):
        fit(fork, base, text=text)


def test_an_ordinary_fork_is_in_the_same_frame(tmp_path):
    base, _, fork = Family(tmp_path).write()
    done = sidegate("fit", "--reference", fork, "--source", base, "--out", tmp_path / "g", "--json")
    report = json.loads(done.stdout)
    assert (report["verdict"], report["is_identity"], report["explained_share"]) == (
        "same frame",
        True,
        0,
    )
    assert {layer["mlp_identity_fraction"] for layer in report["layers"]} == {1}
    assert Map.load(tmp_path / "g").is_identity
    assert fit(base, base).report.factors[0].distance_before == 0


def test_a_fork_with_folded_gains_counts_as_rotated(tmp_path):
    family = Family(tmp_path)
    fold_gains(family.fork)
    base, _, fork = family.write()
    np.testing.assert_array_equal(fit(fork, base).residual, np.eye(64))


def test_a_factor_that_raises_the_distance_is_dropped(tmp_path, monkeypatch):
    base, _, fork = Family(tmp_path).write()
    swapped = Assignment(np.array([1, 0, *range(2, 96)]), np.ones(96), "scipy")
    monkeypatch.setattr("alignment.layers.assign", lambda *_: swapped)
    monkeypatch.setattr(
        "alignment.fitting.fit_residual", lambda *_: np.array([1, 0, *range(2, 64)])
    )
    g = fit(fork, base)
    assert g.is_identity
    assert g.report.rejected == ("residual", *(f"layer {index} MLP" for index in range(4)))


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ((), "embed_tokens"),
        (("embed", "head"), "MLP neurons of layer 0"),
        (("embed", "head", "mlp"), "q_proj"),
    ],
)
def test_unrelated_models_are_refused_though_the_distance_falls(kept, message, tmp_path):
    family = Family(tmp_path)
    own = {k: v for k, v in family.fork.state_dict().items() if any(part in k for part in kept)}
    family.fork = tiny_model(seed=9, tie_word_embeddings=True)
    family.fork.load_state_dict(own, strict=False)
    base, _, fork = family.write()
    with pytest.raises(Unrelated, match=message) as refusal:
        fit(fork, base)
    assert (refusal.value.report.verdict, refusal.value.report.is_identity) == ("unrelated", False)


def test_the_command_gives_the_unrelated_verdict_and_writes_nothing(tmp_path):
    family = Family(tmp_path)
    family.fork = tiny_model(seed=9)
    base, _, fork = family.write()
    done = sidegate("fit", "--reference", fork, "--source", base, "--out", tmp_path / "g")
    assert (done.returncode, (tmp_path / "g").exists()) == (1, False)
    assert "Verdict: unrelated." in done.stdout
    assert "are unrelated" in done.stderr


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: edit_weights(f, lambda w: w[UP][5].fill_(torch.nan)),
            f"{UP} in .*fork holds NaN",
        ),
        (lambda f: edit_weights(f, lambda w: w.pop(UP)), f"lacks the tensor {UP}"),
        (lambda f: edit_weights(f, lambda w: w.update({UP: w[UP][1:]})), r"shape \[95, 64\]"),
        (lambda f: edit_weights(f, lambda w: w.update({UP: w[UP].char()})), "type I8"),
        (
            lambda f: edit_weights(f, lambda w: w.update({"model.gate": torch.ones(1)})),
            "model.gate",
        ),
        (lambda f: edit_json(f / "config.json", model_type="gemma"), "architecture 'gemma'"),
        (lambda f: edit_json(f / "config.json", attention_bias=True), "lacks .*q_proj.bias"),
        (lambda f: (f / "config.json").write_text("{"), "config.json .* not JSON"),
        (
            lambda f: (f / "model.safetensors").write_bytes(
                (f / "model.safetensors").read_bytes()[:-5]
            ),
            "truncated",
        ),
        (lambda f: (f / "model.safetensors").unlink(), "no weights"),
        (lambda f: tiny_model(intermediate_size=32).save_pretrained(f), "mlp_width 32 against 96"),
    ],
)
def test_a_checkpoint_off_its_specification_is_refused_by_name(damage, message, tmp_path):
    base, _, fork = Family(tmp_path).write()
    damage(tmp_path / "fork")
    with pytest.raises(AlignmentError, match=message):
        fit(fork, base)
