"""What a release stored, every later one must open. Add a folder per version; change none."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from alignment import map as maps
from alignment.checkpoint import Checkpoint
from alignment.merging import merge
from service.cli.startup import start_service
from service.options import EngineOptions, ModelOptions
from service.store import manifest, store
from tests.alignment.parts import assert_same_logits, load
from tests.parts import ablate

FORMATS = Path(__file__).parent / "formats"
VERSIONS = sorted(FORMATS.glob("v*"))


def test_each_current_version_has_a_fixture():
    for kind in (maps, manifest, store):
        assert FORMATS / f"v{kind.FORMAT_VERSION}" in VERSIONS


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored", symlinks=True)


def test_a_store_serves_its_gates_with_the_losses_that_they_had(stored, monkeypatch):
    expected = json.loads((stored / "losses.json").read_text())
    options = ModelOptions(str(FORMATS / "model"), str(FORMATS / "model"), "none", "cpu")
    monkeypatch.setattr(ModelOptions, "key", "model + model")  # Folders go by their whole paths.
    service = start_service(options, EngineOptions(), "small", None, stored / "store")
    with service.engine as engine:
        listing = service.listing()
        assert (listing.active.gate, listing.previous.gate) == ("deep", "single")
        for gate, losses in expected.items():
            tokens = ablate(engine, target="a florist", gate=gate).tokens
            assert [token.loss_with_context for token in tokens] == pytest.approx(losses, abs=1e-3)
        assert service.rollback().gate == "single"


def test_a_map_still_leads_to_its_fork(stored):
    g = maps.Map.load(stored / "g.map")
    assert not g.report.is_identity
    base, fork = Checkpoint(FORMATS / "model"), Checkpoint(stored / "fork")
    mapped = g.apply(base.read)
    for name in fork.tensors:
        torch.testing.assert_close(mapped(name, None), fork.read(name))
    merge(FORMATS / "model", FORMATS / "model", stored / "fork", stored / "out", g=stored / "g.map")
    assert_same_logits(load(stored / "out"), load(FORMATS / "model"))
