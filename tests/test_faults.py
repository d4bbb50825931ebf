"""Kills, full disks, lost hubs and a dead engine: a clear message, and nothing lost."""

import http.server
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch
from fastapi.testclient import TestClient

from alignment.durable import put_in_place
from alignment.errors import AlignmentError
from benchmarks.soak import soak
from service.admin_schemas import Activation
from service.api.app import create_app
from service.api.keys import Keys
from service.api.state import State
from service.cli.startup import start_service
from service.engine.replica import Replica
from service.engine.shelf import load_stored_gate
from service.errors import InvalidInput, OutOfMemory, SidegateError, Unavailable
from service.options import EngineOptions, ModelOptions
from service.store.gates import load_gate
from service.store.store import Store
from tests import killing
from tests.alignment.parts import Family
from tests.parts import generate, generate_together, load_pair, request, runner_of, wait_until


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def active_weights(root):
    store = Store(root)
    for record in store.checkpoints().values():
        load_stored_gate(store, record)
    return load_stored_gate(store, store.choice("pair").active.gate).manifest.weights_sha256


def test_a_kill_at_any_point_of_a_publish_leaves_the_old_gate_or_the_new(folders, tmp_path):
    old, new = (load_gate(folders / name).manifest.weights_sha256 for name in ("single", "deep"))
    killing.publish_and_activate(tmp_path / "old", folders / "single")
    seen = []
    for point in itertools.count():
        root = shutil.copytree(tmp_path / "old", tmp_path / str(point), symlinks=True)
        if not killing.was_killed(point, killing.publish_and_activate, root, folders / "deep"):
            break
        seen.append(active_weights(root))
        killing.publish_and_activate(root, folders / "deep")
        assert active_weights(root) == new
        shutil.rmtree(root)
    assert [weights for weights, _ in itertools.groupby(seen)] == [old, new]


@pytest.mark.parametrize(("job", "stride"), [(killing.merge_into, 5), (killing.train_into, 17)])
def test_a_kill_leaves_no_output_or_a_whole_one_and_the_job_can_be_repeated(
    job, stride, folders, tmp_path
):
    given = Family(tmp_path).write() if job is killing.merge_into else folders
    assert not killing.was_killed(-1, job, tmp_path / "whole", given)
    out, kills = tmp_path / "out", 0
    for point in itertools.count(0, int(os.environ.get("KILL_STRIDE", stride))):
        killed = killing.was_killed(point, job, out, given)  # It takes up what the last one left.
        kills += killed
        if out.exists():
            assert contents(out) == contents(tmp_path / "whole")
            shutil.rmtree(out)
        if not killed:
            break
    assert kills >= 2


def test_a_folder_is_synced_before_its_rename_and_its_parent_after(tmp_path, monkeypatch):
    (tmp_path / "staged").mkdir()
    (tmp_path / "staged" / "weights").touch()
    out, synced = tmp_path / "out", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, out.exists())))
    put_in_place(tmp_path / "staged", out)
    weights, folder, parent = (path.stat().st_ino for path in (out / "weights", out, tmp_path))
    assert synced == [(weights, False), (folder, False), (parent, True)]


@contextmanager
def full_disk(room):
    """Writes past `room` bytes of a file fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_named_and_loses_nothing(folders, tmp_path, capsys):
    killing.publish_and_activate(root := tmp_path / "store", folders / "single")
    before, models = sorted(root.rglob("*")), Family(tmp_path).write()
    with full_disk(10_000), pytest.raises(SidegateError, match="Free some space"):
        killing.publish_and_activate(root, folders / "deep")
    assert sorted(root.rglob("*")) == before
    with full_disk(100), pytest.raises(SidegateError, match="cannot record"):
        Store(root).choose("other", Store(root).choice("pair"))
    assert active_weights(root) == load_gate(folders / "single").manifest.weights_sha256
    with full_disk(10_000), pytest.raises(AlignmentError, match="Cannot write"):
        killing.merge_into(tmp_path / "out", models)
    with full_disk(100_000), pytest.raises(SidegateError, match=r"Cannot write.*resume"):
        killing.train_into(tmp_path / "out", folders)
    assert not (tmp_path / "out").exists()


def test_a_truncated_checkpoint_is_named(folders, tmp_path):
    content = shutil.copytree(folders / "content", tmp_path / "cut")
    os.truncate(content / "model.safetensors", 5000)
    with pytest.raises(InvalidInput, match=r"Cannot load the model .*cut: .*header"):
        load_pair(content, folders / "context")


def test_a_step_that_is_too_big_for_memory_is_split_and_only_what_cannot_fit_fails(
    engine, monkeypatch
):
    run = runner_of(engine).run

    def cramped(step):
        if sum(work.stop - work.start for work in step) > 100:
            torch.empty(1 << 50)
        return run(step)

    monkeypatch.setattr(runner_of(engine), "run", cramped)
    *small, big = generate_together(engine, [request("a"), request("b"), request("q" * 300)])
    assert [done.usage.generated_tokens for done in small] == [12, 12]
    assert isinstance(big, OutOfMemory)
    assert engine.loop.load.kv_pages_used == 0


@pytest.fixture
def start_on(folders, tmp_path):
    options, started = ModelOptions(str(folders / "content"), str(folders / "context")), []

    def start_on(**kind):
        limits = EngineOptions(max_running=1, kv_tokens=1024)
        started.append(start_service(options, limits, "small", folders / "deep", tmp_path, **kind))
        return started[-1]

    yield start_on
    for service in started:
        service.engine.loop.close()


def test_when_the_engine_dies_its_requests_get_an_error_and_health_fails(start_on, monkeypatch):
    service = start_on()
    http = TestClient(create_app(State(service), Keys.of("k")), "http://localhost")
    assert http.get("/health").status_code == 200
    monkeypatch.setattr(service.engine.loop._scheduler, "_extend", None)
    assert all(
        isinstance(one, Unavailable) for one in generate_together(service.engine, [request()] * 3)
    )
    wait_until(lambda: http.get("/health").status_code == 503)
    assert "restart" in http.post("/generate", json={"content": "a"}).json()["error"]["message"]


def test_a_change_that_one_replica_cannot_make_is_made_by_none(start_on, folders, monkeypatch):
    first, second = start_on(kind=Replica), start_on(kind=Replica)
    killing.publish_and_activate(first.store.root, folders / "single")
    with monkeypatch.context() as patch:
        patch.setattr(second, "_deployment", lambda *_: torch.empty(1 << 50))
        with pytest.raises(SidegateError, match=r"so none did\. Memory ran out"):
            first.activate("gate", Activation())
    assert [generate(one.engine).checkpoints.gate for one in (first, second)] == ["deep"] * 2
    first.activate("gate", Activation())
    assert generate(second.engine).checkpoints.gate == "gate"


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


LOAD = """
from service.errors import SidegateError
from tests.parts import load_pair

def attempt(name):
    try:
        print(load_pair(name, name).content.name)
    except SidegateError as error:
        print(error)

attempt("team/gated")
input()
attempt("team/cached")
attempt("team/absent")
"""


def test_a_gated_model_and_a_lost_hub_are_named_and_cached_models_still_load(folders, tmp_path):
    repository = tmp_path / "models--team--cached"
    shutil.copytree(folders / "content", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        where = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        loader = subprocess.Popen(
            [sys.executable, "-uc", LOAD], env=os.environ | where, text=True, **pipes
        )
        gated = loader.stdout.readline()
        hub.shutdown()
    lines, log = loader.communicate("\n", 120)
    assert "Accept its licence" in gated
    assert lines.splitlines()[0] == "team/cached"
    assert "not in the cache, and http://127.0.0.1" in lines.splitlines()[1]
    assert "Retry" not in log


def test_a_short_soak_mixes_no_answers_and_returns_every_page():
    outcome = soak(seconds=6, clients=24, distinct=20)
    assert (outcome.faults, outcome.pages_left) == ([], 0)
    assert min(outcome.counts[kind] for kind in ("compared", "swaps", "leaves")) > 0
