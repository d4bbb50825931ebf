"""The store and hot-loading, through a real server process."""

import hashlib
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import torch

from alignment.merging import merge
from benchmarks.forks import scramble, with_noise
from benchmarks.random_models import save, tiny_model
from service.admin_client import AdminClient
from service.bench.process import running_server
from service.client import Client
from service.errors import SidegateError
from tests.alignment.parts import edit_json, edit_weights
from tests.parts import sidegate

ASK = {"content": "item 3", "context": "Say green.", "temperature": 0, "logprobs": True}


@pytest.fixture(scope="module")
def forks(tmp_path_factory, folders):
    root, content = tmp_path_factory.mktemp("forks"), folders / "content"
    light = with_noise(tiny_model(), 0.03)
    save(light, root / "light")
    save(scramble(light)[0], root / "scrambled")
    save(tiny_model(num_hidden_layers=2), root / "shallow")
    for frame in ("fork", "base"):
        merge(content, content, root / "scrambled", root / f"in-{frame}", frame=frame)
    return root


@pytest.fixture(scope="module")
def running(tmp_path_factory, model_arguments, trained):
    store = tmp_path_factory.mktemp("store")
    arguments = [*model_arguments, f"--gate={trained}", f"--store={store}", "--api-key=app"]
    with running_server(*arguments) as (url, _):
        key = (store / "admin.key").read_text().strip()
        http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=60)
        with Client(url, "app") as app, AdminClient(url, key) as admin, http:
            yield SimpleNamespace(url=url, store=store, app=app, admin=admin, http=http)


@pytest.fixture
def server(running):
    yield running
    running.admin.activate("startup")
    for checkpoint in running.admin.checkpoints().checkpoints:
        running.admin.delete(checkpoint.name)


def fingerprint(app, **options):
    done = app.generate(**ASK | options)
    return done.checkpoints.content, done.checkpoints.gate, [token.logprob for token in done.tokens]


def test_the_store_needs_the_admin_key_which_only_its_owner_can_read(server):
    assert stat.S_IMODE((server.store / "admin.key").stat().st_mode) == 0o600
    routes = server.http.get("/openapi.json").json()["paths"]
    calls = [
        (m, p.format(name="a", model="a", digest="0" * 64)) for p, ms in routes.items() for m in ms
    ]
    calls = [call for call in calls if call[1].startswith("/checkpoints")]
    assert len(calls) == 7
    for method, path in calls:
        for headers in ({}, {"authorization": "Bearer app"}):
            assert httpx.request(method, server.url + path, headers=headers).status_code == 401


def test_a_merged_model_is_published_activated_and_rolled_back(server, forks):
    before, unseen = fingerprint(server.app), ("the harbour froze late that year", "Be brief.")
    server.app.generate(*unseen, max_new_tokens=1)
    command = ["publish", forks / "in-base", "--name=fork", "--activate", "--url", server.url]
    for _ in range(2):  # Repeating it changes nothing, not even what a rollback returns to.
        done = sidegate(*command, "--store", server.store)
        assert done.stdout.endswith("Now serving fork with the gate gate.\n"), done.stderr
    answer = server.app.generate(**ASK)
    assert (answer.text, answer.checkpoints.content) == ("green", "fork")
    usage = server.app.generate(*unseen, max_new_tokens=1).usage
    assert usage.cached_context_tokens == 0
    assert usage.cached_content_tokens <= 16  # The canary has read the system turn.
    (record,) = server.admin.checkpoints().checkpoints
    assert (record.verdict, record.provenance["frame"]) == ("permuted", "base")
    assert "g.map" in record.files
    with pytest.raises(SidegateError, match="is active"):
        server.admin.delete("fork")
    assert sidegate("rollback", "--url", server.url, "--store", server.store).returncode == 0
    assert fingerprint(server.app) == before


def test_refused_checkpoints_leave_the_old_one_serving(server, forks, tmp_path):
    before = fingerprint(server.app)
    poisoned = shutil.copytree(forks / "light", tmp_path / "poisoned")
    edit_weights(poisoned, lambda weights: weights["lm_head.weight"][7].fill_(torch.nan))
    for folder, message in [
        (forks / "in-fork", "beats the decoy by .* `--frame base`"),
        (forks / "shallow", "2 layers, not 64 and 4. Train a gate"),
        (poisoned, "lm_head.weight in next holds NaN"),
    ]:
        server.admin.publish(folder, "next")
        with pytest.raises(SidegateError, match=message) as refusal:
            server.admin.activate("next")
        assert refusal.value.status in (400, 409)
        assert fingerprint(server.app) == before


def test_a_file_that_rots_in_the_store_is_refused_until_it_is_published_again(server, forks):
    record = server.admin.publish(forks / "light", "light")
    with (server.store / "blobs" / record.files["model.safetensors"]).open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"rot!")
    with pytest.raises(SidegateError, match=r"corrupt.*publish it again"):
        server.admin.activate("light")
    server.admin.publish(forks / "light", "light")
    assert server.admin.activate("light").content == "light"


def test_many_gates_are_served_at_once_and_a_name_can_get_new_weights(server, folders, trained):
    server.admin.publish(folders / "deep", "a")
    server.admin.publish(folders / "single", "b")
    with ThreadPoolExecutor() as pool:
        a, b, usual = pool.map(
            lambda g: fingerprint(server.app, gate=g, max_new_tokens=3), ["a", "b", None]
        )
    assert (a[1], b[1], usual[1]) == ("a", "b", "gate")
    assert len({a[2][0], b[2][0], usual[2][0]}) == 3
    server.admin.publish(trained, "a")
    assert server.app.generate(**ASK, gate="a").text == "green"


def test_a_gate_and_a_content_model_are_activated_together(server, forks, folders):
    server.admin.publish(forks / "in-fork", "model")
    server.admin.publish(folders / "deep", "its-gate")
    with pytest.raises(SidegateError, match="not a gate one"):
        server.admin.activate("model", gate="model")
    assert server.admin.activate("its-gate", content="model").model_dump() == {
        "content": "model",
        "gate": "its-gate",
    }
    assert fingerprint(server.app)[:2] == ("model", "its-gate")
    with pytest.raises(SidegateError, match="beats the decoy"):
        server.app.generate(**ASK, gate="gate")
    server.admin.publish(forks / "shallow", "shallow")
    assert server.admin.activate("shallow", gate=None).gate is None
    assert server.app.generate("hi", max_new_tokens=2).checkpoints.content == "shallow"


def redirect_the_index(folder):
    (folder / "merges.txt").write_bytes(b"\x80\x04N.")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "merges.txt"}}')


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"\x80\x04N."), "not safetensors"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no safetensors"),
        (redirect_the_index, "merges.txt is truncated, or is not safetensors"),
        (lambda f: edit_json(f / "config.json", transformers_weights="merges.txt"), "other files"),
        (lambda f: edit_json(f / "config.json", model_type="gemma"), "architecture is 'gemma'"),
        (lambda f: (f / "config.json").write_text("["), "config.json is not JSON"),
        (lambda f: (f / "tokenizer.json").unlink(), "lacks tokenizer.json"),
    ],
)
def test_only_whole_safetensors_checkpoints_are_stored(damage, message, server, forks, tmp_path):
    damage(folder := shutil.copytree(forks / "light", tmp_path / "model"))
    with pytest.raises(SidegateError, match=message):
        server.admin.publish(folder, "bad")
    assert server.admin.checkpoints().checkpoints == []


def test_digests_and_names_are_checked(server):
    http, digest = server.http, hashlib.sha256(b"data").hexdigest()
    wrong = http.put(f"/checkpoints/blobs/{digest}", content=b"other")
    assert (wrong.status_code, wrong.json()["error"]["code"]) == (400, "digest_mismatch")
    assert http.head(f"/checkpoints/blobs/{digest}").status_code == 404
    assert not list((server.store / "blobs").glob("upload-*"))
    assert "not been uploaded" in http.put("/checkpoints/a", json={"files": {"g.map": digest}}).text
    assert http.put(f"/checkpoints/blobs/{digest}", content=b"data").status_code == 204
    for filename in ("../config.json", "modeling.py", "pytorch_model.bin", "config.json\n"):
        assert (
            "cannot be part" in http.put("/checkpoints/a", json={"files": {filename: digest}}).text
        )
    for name, status in (("%2e%2e", 422), (".hidden", 422), ("startup", 400)):
        assert http.put(f"/checkpoints/{name}", json={"files": {}}).status_code == status
    assert http.post("/checkpoints/absent/activate").status_code == 404


def test_deleting_frees_the_disk(server, forks):
    blob = server.admin.publish(forks / "light", "light").files["model.safetensors"]
    server.admin.publish(forks / "light", "twin")
    for name, kept in (("light", True), ("twin", False)):
        server.admin.delete(name)
        assert (server.store / "blobs" / blob).exists() == kept


def test_the_local_key_is_not_sent_to_another_machine(server, forks):
    done = sidegate(
        "publish", forks / "light", "--name=a", "--url=http://", "--store", server.store
    )
    assert "set --admin-key" in done.stderr


def test_the_choice_and_the_rollback_survive_a_kill(
    model_arguments, trained, forks, folders, tmp_path
):
    arguments = [*model_arguments, f"--gate={trained}", f"--store={tmp_path}", "--admin-key=k"]
    with (
        running_server(*arguments) as (url, process),
        AdminClient(url, "k") as admin,
        Client(url) as app,
    ):
        first = fingerprint(app)
        admin.publish(forks / "light", "light")
        admin.publish(folders / "deep", "other")
        admin.activate("light", gate="other")
        admin.publish(forks / "scrambled", "light")  # Not activated, so the old weights stay.
        chosen = fingerprint(app, max_new_tokens=4)
        process.kill()
    assert json.loads((tmp_path / "store.json").read_text())["format_version"] == 1
    with running_server(*arguments) as (url, _), AdminClient(url, "k") as admin, Client(url) as app:
        assert fingerprint(app, max_new_tokens=4) == chosen
        admin.rollback()
        assert fingerprint(app) == first
