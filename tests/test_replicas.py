"""Two real replicas on Ray Serve, over one store."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import openai
import psutil
import pytest

from service.admin_client import AdminClient
from service.bench.process import running_server
from service.client import Client
from service.errors import SidegateError
from tests.parts import wait_until
from tests.scripted import ENDLESS


@pytest.fixture(scope="module")
def fleet(arguments):
    with running_server(*arguments, "--replicas=2", "--admin-key=k") as (url, process):
        yield url, psutil.Process(process.pid)
        started = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in started))


def replicas(driver):
    return [p for p in driver.children(recursive=True) if "ServeReplica" in " ".join(p.cmdline())]


def swaps_by_replica(url):
    """Each replica's start time, and how many swaps it has made."""
    seen = {}
    for number in range(24):
        text = httpx.get(f"{url}/metrics", headers={"x-session-id": str(number)}).text
        values = dict(line.rsplit(" ", 1) for line in text.splitlines())
        replica = values["process_start_time_seconds"], values["process_virtual_memory_bytes"]
        seen[replica] = float(values["sidegate_checkpoint_swaps_total"])
    return seen


def gates(client):
    contexts = (hashlib.sha256(bytes([n])).hexdigest()[:6] for n in range(16))
    return {
        client.generate("a", context, max_new_tokens=1).checkpoints.gate for context in contexts
    }


def test_rays_own_ports_are_on_loopback_or_ask_for_its_token(fleet):
    connections = [c for p in fleet[1].children(recursive=True) for c in p.net_connections("tcp")]
    listening = {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}
    exposed = [port for ip, port in listening if not ip.endswith("127.0.0.1")]
    assert len(exposed) == 2 < len(listening)  # Ray Serve opens one in each replica.
    for port in exposed:
        with (
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
            pytest.raises(grpc.RpcError) as refusal,
        ):
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=30)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_context_keeps_to_the_replica_that_has_read_it(fleet):
    with Client(fleet[0]) as client:
        usages = [
            [client.generate("a", f"Rule {n}.", max_new_tokens=1).usage for n in range(12)]
            for _ in range(2)
        ]
    assert [{bool(u.cached_context_tokens) for u in each} for each in usages] == [{False}, {True}]


def test_one_publish_reaches_every_replica_and_one_that_replaces_a_killed_one(fleet, arguments):
    url, driver = fleet
    with Client(url) as client, AdminClient(url, "k") as admin, ThreadPoolExecutor(12) as pool:
        admin.publish(arguments[-1].partition("=")[2], "second")
        admin.activate("second")
        assert gates(client) == {"second"}
        assert list(swaps_by_replica(url).values()).count(1) >= 2

        sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
        long = {"max_tokens": 400, "temperature": 0, "extra_body": {"ignore_eos": True}}
        streams = [
            client.stream(**ENDLESS | {"max_new_tokens": 400, "temperature": 0}) for _ in range(5)
        ]
        streams += [
            sdk.completions.create(model="second", prompt="1", stream=True, **long)
            for _ in range(5)
        ]
        for stream in streams:
            next(stream)
        victim = replicas(driver)[0]
        victim.kill()
        ends = [pool.submit(list, stream) for stream in streams]
        assert gates(client) == {"second"}
        cut = [end for end in ends if end.exception()]
        assert 0 < len(cut) < len(ends)
        assert all(isinstance(end.exception(), SidegateError) for end in cut if end in ends[:5])
        for last in (end.result()[-1] for end in ends if end not in cut):
            assert (last.choices or [last])[0].finish_reason == "length"

        wait_until(lambda: 0 in swaps_by_replica(url).values(), 120)  # The new one made no swap.
        assert gates(client) == {"second"}
        assert admin.rollback().gate == "steer"
        assert gates(client) == {"steer"}
