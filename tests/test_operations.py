"""Keys, origins, logs, metrics and stopping, on a real server with two API keys."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from service.bench.process import running_server
from service.client import Client
from service.errors import SidegateError, Unavailable
from tests.parts import wait_until
from tests.scripted import ENDLESS, POISON

KEYS = "first-s3cret", "second-s3cret", "admin-s3cret"


@pytest.fixture(scope="module")
def server(arguments):
    keys, log = [f"--api-key={KEYS[0]}", f"--api-key={KEYS[1]}", f"--admin-key={KEYS[2]}"], []
    with running_server(*arguments, *keys, log=log.append) as (url, process):
        yield SimpleNamespace(url=url, process=process, log=log)


def call(server, key, path, body=None, **headers):
    headers["authorization"] = f"Bearer {key}"
    return httpx.request("POST" if body else "GET", server.url + path, json=body, headers=headers)


def metrics(server, key):
    families = text_string_to_metric_families(call(server, key, "/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("sidegate_"), s.labels.get("key")): s.value for s in samples}


def test_all_work_needs_an_api_key(server):
    for path in ("/health", "/", "/playground/page.js"):
        assert httpx.get(server.url + path).status_code == 200
    for key in ("", "Bearer wrong", KEYS[0], f"Bearer {KEYS[0][:-1]}", f"Bearer {KEYS[2]}"):
        for path in ("/generate", "/ablate", "/v1/completions", "/v1/models", "/info"):
            response = httpx.post(server.url + path, json={}, headers={"authorization": key})
            assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthorized")
    assert httpx.get(f"{server.url}/metrics").status_code == 401


@pytest.mark.parametrize(
    "path", ["//checkpoints", "/playground/%2e%2e/checkpoints", "/%63heckpoints", "/checkpoints/"]
)
def test_no_spelling_lets_an_api_key_reach_the_store(server, path):
    assert call(server, KEYS[0], path).status_code in (401, 404)


def test_caches_and_their_counts_show_nothing_of_another_key(server):
    def cached(key):
        with Client(server.url, key) as client:
            usage = client.generate(
                "a private letter " * 9, "Be brief.", max_new_tokens=4, ignore_eos=True
            ).usage
        return usage.cached_content_tokens, usage.cached_context_tokens

    assert cached(KEYS[0]) == (0, 0)
    content, context = cached(KEYS[0])
    assert min(content, context) > 0
    assert cached(KEYS[1]) == (0, 0)
    first, second, everything = (metrics(server, key) for key in KEYS)
    assert (
        first["prefix_cache_hits_total", "1"]
        == everything["prefix_cache_hits_total", "1"]
        == content
    )
    assert first["context_cache_hits_total", "1"] == context
    assert first["time_to_first_token_seconds_count", "1"] == 2
    assert first["inter_token_latency_seconds_count", "1"] == 6
    assert second["prefix_cache_hits_total", "2"] == 0
    assert {key for _, key in second} == {"2", None}


def test_the_gauges_show_the_load(server):
    with Client(server.url, KEYS[0]) as client:
        stream = client.stream(**ENDLESS, temperature=0)
        next(stream)
        seen = metrics(server, KEYS[0])
        stream.close()
    assert (seen["num_requests_running", None], seen["num_requests_waiting", None]) == (1, 0)
    assert 0 < seen["kv_cache_usage_perc", None] < 1


def test_the_log_has_request_ids_and_no_text_or_key(server):
    secret = "zebra"
    body = {"content": secret, "context": secret, "stream": False, "max_new_tokens": 2}
    for change in ({"gate": secret}, {secret: 1}, {"content": secret + POISON, "template": False}):
        assert call(server, KEYS[0], "/generate", body | change).is_error
    call(server, secret, f"/{secret}?{secret}")
    call(server, KEYS[0], f"/v1/models/{secret}", **{"x-request-id": f"{secret} {secret}"})
    response = call(
        server, KEYS[1], "/generate", body | {"ignore_eos": True}, **{"x-request-id": "mine-1"}
    )
    assert response.headers["x-request-id"] == "mine-1"
    wait_until(lambda: "mine-1" in server.log[-1])
    last = list(map(json.loads, server.log))[-1]
    assert (last["route"], last["status"], last["key"]) == ("/generate", 200, "2")
    assert last["generated_tokens"] == 2
    assert not [line for line in server.log if secret in line or "s3cret" in line]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"host": "localhost.example"},
    ],
)
def test_another_origin_cannot_drive_a_keyless_server(http, headers):
    body = {"content": "2", "max_new_tokens": 1}
    assert http.post("/generate", json=body, headers=headers).status_code == 403
    assert http.get("/info", headers=headers).status_code == 403
    assert http.post("/generate", json=body, headers={"origin": str(http.base_url)}).is_success


def test_sigterm_drains_and_a_second_one_ends_what_is_left_with_an_error(server):
    with Client(server.url, KEYS[0]) as client, ThreadPoolExecutor() as pool:
        endless = pool.submit(list, client.stream(**ENDLESS, temperature=0))
        answer = pool.submit(client.generate, **ENDLESS | {"max_new_tokens": 600, "temperature": 0})
        wait_until(lambda: client.info().load.running == 2)
        server.process.terminate()
        wait_until(lambda: httpx.get(f"{server.url}/ready").status_code == 503)
        with pytest.raises(SidegateError, match="stopping"):
            client.generate("a")
        assert answer.result().usage.generated_tokens == 600
        server.process.terminate()
        assert "stopped before this request finished" in str(endless.exception())
        assert server.process.wait(30) == 0
        with pytest.raises(Unavailable, match="sidegate serve"):
            client.info()
