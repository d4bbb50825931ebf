"""Stored gates, and what stops a server from starting."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from benchmarks.random_models import CHAT_TEMPLATE, make_tokenizer, save, tiny_model
from service import machine
from service.cli.startup import start_service
from service.engine.engine import Engine
from service.errors import GateMismatch, InvalidInput
from service.options import PRESETS, EngineOptions, ModelOptions, Preset
from service.store.gates import load_gate, save_gate
from tests.parts import fresh_gate, generate, install, load_pair, sidegate


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda gate: (gate / "gate.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda gate: (gate / "manifest.json").unlink(), "manifest.json"),
        (lambda gate: (gate / "manifest.json").write_text("{"), "not JSON"),
        (lambda gate: edit_manifest(gate, format_version=2), "format version is 2"),
        (lambda gate: edit_manifest(gate, modes=["sung"]), "modes.0"),
    ],
)
def test_a_damaged_gate_is_refused(damage, message, folders, tmp_path):
    damage(gate := shutil.copytree(folders / "single", tmp_path / "gate"))
    with pytest.raises(InvalidInput, match=message):
        load_gate(gate)


def test_saving_never_overwrites(folders):
    checkpoint = load_gate(folders / "single")
    with pytest.raises(InvalidInput, match="already exists"):
        save_gate(folders / "deep", checkpoint.gate.state_dict(), checkpoint.manifest)
    assert load_gate(folders / "deep").gate.config.design == "deep"


@pytest.mark.parametrize(
    ("shape", "size", "template", "message"),
    [
        ({"hidden_size": 32}, 500, CHAT_TEMPLATE, "width 32 and 4 layers, not 64 and 4"),
        ({}, 499, CHAT_TEMPLATE, "another vocabulary"),
        ({}, 500, "Hi. " + CHAT_TEMPLATE, "another chat template"),
    ],
)
def test_a_gate_for_other_models_is_refused(shape, size, template, message, folders, tmp_path):
    tokenizer = make_tokenizer(size)
    tokenizer.chat_template = template
    models = load_pair(save(tiny_model(**shape), tmp_path, tokenizer), folders / "context")
    with Engine(models) as engine, pytest.raises(GateMismatch, match=message):
        install(engine, load_gate(folders / "deep"))


def test_an_untrained_gate_is_never_served(models):
    with Engine(models) as engine, pytest.raises(GateMismatch, match="untrained"):
        install(engine, fresh_gate(models, "deep"))


def test_other_models_start_without_the_presets_gate(folders, tmp_path):
    options = ModelOptions(str(folders / "content"), str(folders / "context"))
    engine = start_service(options, EngineOptions(), "small", None, tmp_path).engine
    with engine, pytest.raises(GateMismatch, match="sidegate train"):
        generate(engine)


def test_a_preset_without_a_gate_trains_one_once(folders, tmp_path, monkeypatch):
    names = str(folders / "content"), str(folders / "context")
    monkeypatch.setitem(PRESETS, "code", Preset(*names, None))
    monkeypatch.setattr("service.training.validation.beats_decoy", lambda *_: True)
    for steps in (2, None):  # A second training would fail on None.
        monkeypatch.setattr("service.training.curriculum.RECIPE_STEPS", steps)
        with start_service(
            ModelOptions(*names), EngineOptions(), "code", None, tmp_path
        ).engine as engine:
            assert generate(engine).checkpoints.gate == "code"


def assert_fails_plainly(done, cause):
    assert done.returncode == 1
    assert cause in done.stderr.partition("sidegate: ")[2]
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
def test_only_loopback_is_served_without_a_key(host):
    assert_fails_plainly(sidegate("serve", "--host", host), "needs an API key")


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails_plainly(
            sidegate("serve", env=os.environ | {"SIDEGATE_PORT": str(port)}), f"port {port}"
        )


def test_a_gate_that_does_not_fit_stops_the_start(folders):
    content = folders / "content"
    arguments = ["--content-model", content, "--context-model", content, "--gate", folders / "deep"]
    assert_fails_plainly(sidegate("serve", "--port=0", *arguments), "its context model is")


def test_help_imports_nothing_heavy():
    code = "import sys, service.cli.main; print({'torch', 'httpx', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_containers_limits_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert (machine.processor_quota(), machine.available_memory() > 10**6) == (None, True)
    files = {
        "cpu.max": "150000 100000",
        "memory.max": "9000",
        "memory.stat": "anon 2000\nfile 5000",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.processor_quota(), machine.available_memory()) == (2, 7000)
