"""What running and waiting requests see of a swap."""

import gc
import hashlib
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from benchmarks.forks import scramble, with_noise
from benchmarks.random_models import save, tiny_model
from service.admin_schemas import Activation
from service.engine.activator import Activator, Startup
from service.engine.kv_cache import bytes_per_token
from service.errors import SidegateError
from service.options import EngineOptions, ModelOptions
from service.store.gates import load_gate
from service.store.store import Store
from tests.parts import assert_same_answer, generate, request, wait_until


def put(store, folder, name):
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    for filename, digest in files.items():
        shutil.copy(folder / filename, store.blobs.path(digest))
    store.add(name, files)


@pytest.fixture
def start_service(folders, trained, models, tmp_path):
    store, started = Store(tmp_path / "store"), []
    for name, model in (
        ("light", with_noise(tiny_model(), 0.03)),
        ("scrambled", scramble(tiny_model())[0]),
    ):
        save(model, tmp_path / name)
        put(store, tmp_path / name, name)
    options = ModelOptions(str(folders / "content"), str(folders / "context"), "none", "cpu")
    usual = Startup(options, load_gate(trained), gate_given=True)

    def start_service(room_for_two=True, **changes):
        decoder, limits = models.content.decoder, EngineOptions(kv_tokens=4096)
        fixed = 4096 * bytes_per_token(decoder) + models.context.nbytes + limits.context_cache_bytes
        cap = None if room_for_two else fixed + decoder.nbytes * 3 // 2
        started.append(Activator(store, replace(usual, **changes), replace(limits, max_memory=cap)))
        started[-1].start()
        return started[-1]

    yield start_service
    for service in started:
        service.engine.loop.close()


def test_a_running_stream_finishes_on_the_checkpoint_that_it_began_with(start_service):
    service = start_service()
    engine, swapped = service.engine, threading.Event()
    expected = generate(engine, max_new_tokens=300)
    old = weakref.ref(engine.deployment.models.content.decoder)
    running = engine.generate(request(max_new_tokens=300), lambda _: swapped.wait(0.05))
    service.activate("light", Activation())
    assert not running.done()
    beside = generate(engine)
    swapped.set()
    assert running.result().checkpoints == expected.checkpoints
    assert_same_answer(running.result(), expected)
    assert beside.checkpoints.content == "light"
    assert beside.usage.cached_content_tokens < running.result().usage.cached_content_tokens
    assert_same_answer(beside, generate(start_service().engine))
    wait_until(lambda: gc.collect() is not None and old() is None)


@pytest.mark.parametrize(("name", "accepted"), [("light", True), ("scrambled", False)])
def test_without_room_for_two_models_new_requests_wait(name, accepted, start_service, monkeypatch):
    service = start_service(room_for_two=False)
    engine, finish, expected = service.engine, threading.Event(), generate(service.engine)
    old, alive_at_load = weakref.ref(engine.deployment.models.content.decoder), []
    load = service._load_content
    monkeypatch.setattr(service, "_load_content", lambda c: alive_at_load.append(old()) or load(c))
    running = engine.generate(request(), lambda _: finish.wait())
    with ThreadPoolExecutor() as pool:
        swap = pool.submit(service.activate, name, Activation())
        wait_until(lambda: engine.paused)
        waiting = pool.submit(generate, engine)
        assert (engine.alive, engine.info().load.running) == (True, 1)
        finish.set()
    assert_same_answer(running.result(), expected)
    assert not any(alive_at_load)
    if accepted:
        assert swap.result().content == waiting.result().checkpoints.content == "light"
    else:
        assert isinstance(swap.exception(), SidegateError)
        assert_same_answer(waiting.result(), expected)


@pytest.mark.parametrize("room_for_two", [True, False])
def test_no_request_fails_or_mixes_checkpoints_under_repeated_swaps(room_for_two, start_service):
    service, stop = start_service(room_for_two), threading.Event()
    alone = [generate(service.engine)]
    service.activate("light", Activation())
    alone.append(generate(service.engine))
    expected = {done.checkpoints.content: done for done in alone}

    def client():
        answers = []
        while not stop.is_set():
            answers.append(generate(service.engine))
        return answers

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            for _ in range(4):
                service.rollback()
        finally:
            stop.set()
    answers = [done for one in clients for done in one.result()]
    assert {done.checkpoints.content for done in answers} == set(expected)
    for done in answers:
        assert_same_answer(done, expected[done.checkpoints.content])


def test_options_that_change_override_the_stores_choice(start_service, folders):
    service = start_service()
    put(service.store, folders / "deep", "stored")
    service.activate("light", Activation(gate="stored"))

    def served(**changes):
        return tuple(start_service(**changes).engine.info().checkpoints.model_dump().values())

    assert served(gate=None, gate_given=False) == ("light", "stored")
    assert served(gate=load_gate(folders / "single")) == ("light", "single")
    assert served(reset=True) == served() == (str(folders / "content"), "gate")
