"""The Ray Serve application."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import ray
import torch
from fastapi import FastAPI
from ray import serve
from ray.serve.config import RequestRouterConfig

from service import logs
from service.api.app import create_app
from service.api.keys import Keys
from service.api.state import State
from service.cluster import Fleet, Start
from service.engine.replica import Replica
from service.errors import InvalidInput, SidegateError

_NAME = "sidegate"
_SPARE_REQUESTS = 64  # Beyond a replica's own queue, so that it answers 429 and its probes itself.
_ROUTING: Any = {"request_router_class": "service.cluster.router.ContextRouter"}
_MARK = "\N{SYMBOL FOR UNIT SEPARATOR}"  # Sets our message off in the traceback that Ray returns.


@serve.ingress()
class Sidegate:
    def __init__(self, keys: Keys, start: Start, threads: int):
        logs.start()
        torch.set_num_threads(threads)
        try:
            self._state, self._keys = State(start(Replica)), keys
        except (SidegateError, OSError) as error:
            raise RuntimeError(f"{_MARK}{error}{_MARK}") from None

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._state, self._keys)

    def check_health(self) -> None:
        """Ray replaces a replica whose engine has stopped."""
        self._state.require_alive()


def deploy(fleet: Fleet, keys: Keys, start: Start, on_ready: Callable[[], None]) -> None:
    quiet: Any = {"log_level": "WARNING", "enable_access_log": False}
    try:
        ray.init(fleet.cluster or "local", include_dashboard=False, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise InvalidInput(f"Cannot join Ray at {fleet.cluster}: {error}") from error
    stop = threading.Event()
    try:
        resources = _resources(fleet)
        serve.start(
            http_options=dict(zip(("host", "port"), fleet.listen, strict=True)),
            logging_config=quiet,
        )
        deployment = serve.deployment(
            Sidegate,
            num_replicas=fleet.replicas,
            ray_actor_options=resources,
            max_ongoing_requests=fleet.limits.capacity + _SPARE_REQUESTS,
            max_queued_requests=fleet.limits.capacity,
            health_check_period_s=2,
            max_constructor_retry_count=2,
            graceful_shutdown_timeout_s=fleet.drain_seconds,
            request_router_config=RequestRouterConfig(**_ROUTING),
            logging_config=quiet,
        )
        threads = max(int(resources["num_cpus"]), 1)
        try:
            serve.run(deployment.bind(keys, start, threads), name=_NAME)
        except RuntimeError as error:
            cause = str(error).split(_MARK)[-2] if _MARK in str(error) else str(error)
            raise SidegateError(f"A replica did not start. {cause}") from error
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        on_ready()
        stop.wait()
    finally:
        serve.delete(_NAME)  # It waits for running requests.
        ray.shutdown()


def _resources(fleet: Fleet) -> dict[str, float]:
    """One replica's: a GPU if the cluster has any, and an equal share of a machine's cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = 0 if fleet.models.device == "cpu" else sum(node.get("GPU", 0) for node in nodes)
    each = 2 if fleet.models.context_device == "cuda:1" else 1
    if 0 < gpus < fleet.replicas * each:
        raise InvalidInput(
            f"{fleet.replicas} replicas need {fleet.replicas * each} GPUs, and Ray has {gpus:.0f}."
        )
    hosts = [node for node in nodes if node.get("GPU" if gpus else "CPU")]
    sharing = (
        max(node["GPU"] // each for node in hosts) if gpus else -(-fleet.replicas // len(hosts))
    )
    cores = min(node.get("CPU", 0) for node in hosts) / sharing
    if not fleet.cluster and "OMP_NUM_THREADS" in os.environ:
        cores = min(cores, int(os.environ["OMP_NUM_THREADS"]))
    return {"num_gpus": each if gpus else 0, "num_cpus": cores // 1 or cores * 100 // 1 / 100}
