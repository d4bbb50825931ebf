"""`sidegate serve`."""

import socket
from functools import partial
from typing import Annotated

from service import admin_key as key_file
from service.cli import shared
from service.cli.shared import option
from service.errors import InvalidInput
from service.machine import is_loopback
from service.options import DEFAULT_STORE, DRAIN_SECONDS, READY, EngineOptions


def serve(
    preset: shared.Preset = "small",
    content_model: shared.ContentModel = None,
    context_model: shared.ContextModel = None,
    gate: shared.GateFolder = None,
    quantization: shared.QuantizationOption = "auto",
    host: Annotated[str, option("host", "Anything but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, option("port", "0 picks a free one.", min=0, max=65535)] = 8000,
    store: shared.StoreFolder = DEFAULT_STORE,
    reset_active: Annotated[bool, option("reset-active", "Forget what was activated.")] = False,
    api_key: Annotated[
        list[str] | None, option("api-key", "Required of apps. Repeat it to keep apps apart.")
    ] = None,
    admin_key: shared.AdminKey = None,
    device: shared.Device = None,
    context_device: shared.ContextDevice = None,
    max_memory: Annotated[
        int | None,
        shared.size_option("max-memory", "For weights and caches, as in 16GB."),
    ] = None,
    kv_tokens: Annotated[int | None, option("kv-tokens", "The KV cache's size.", min=16)] = None,
    chunk_tokens: Annotated[int | None, option("chunk-tokens", "Read per step.", min=1)] = None,
    speculate: Annotated[bool, option("speculate/--no-speculate", "Guess copied tokens.")] = True,
    max_running: Annotated[
        int, option("max-running", "Sequences in a batch.", min=1)
    ] = EngineOptions.max_running,
    max_waiting: Annotated[
        int, option("max-waiting", "Sequences queued; more get 429.", min=0)
    ] = EngineOptions.max_waiting,
    drain_seconds: Annotated[
        int, option("drain-seconds", "How long a stop waits for running requests.", min=0)
    ] = DRAIN_SECONDS,
    replicas: Annotated[int | None, option("replicas", "Serve on Ray Serve.", min=1)] = None,
    ray_address: Annotated[str | None, option("ray-address", "A cluster to join.")] = None,
) -> None:
    """Serve /generate, /ablate, OpenAI's protocol and the playground."""
    api_keys = [key.strip() for key in api_key or () if key.strip()]
    if ray_address and not (replicas and api_keys):  # A cluster's proxy may listen anywhere.
        raise InvalidInput("--ray-address needs --replicas and --api-key.")
    with _listen(host, port, bool(api_keys)) as listener:
        root, (address, port, *_) = store.expanduser().absolute(), listener.getsockname()
        admin_key = (admin_key or "").strip() or key_file.ensure(root)
        if admin_key in api_keys:
            raise InvalidInput("The admin key must differ from the API key, which every app holds.")
        from service.api import server
        from service.api.keys import Keys
        from service.cli.startup import start_service

        placement = quantization, device, context_device
        models = shared.model_options(preset, content_model, context_model, *placement)
        limits = EngineOptions(
            max_running, max_waiting, chunk_tokens, kv_tokens, speculate, max_memory=max_memory
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        keys, on_ready = Keys.of(admin_key, api_keys), partial(shared.note, f"{READY} {url}")
        if not replicas:
            start = partial(start_service, models, limits, preset, gate, root, reset_active)
            server.serve(listener, keys, start, on_ready, drain_seconds)
            return

    from service.cluster import Fleet, run

    models, gate = models.resolved(), gate.resolve() if gate else None
    replica = partial(start_service, models, limits, preset, gate, root, False)
    fleet = Fleet(replicas, ray_address, (address, port), models, limits, drain_seconds)
    if reset_active:
        from service.store.store import Choice, Store

        Store(root).choose(models.key, Choice())
    run(fleet, keys, replica, on_ready)


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    """Bind first, so that a refusal comes before the models load."""
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[
            0
        ]
        if not (has_key or is_loopback(str(address[0]))):
            raise InvalidInput(
                f"Other machines could reach {host or 'every address'}, so it needs an API key: "
                "set --api-key or SIDEGATE_API_KEY."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"Cannot listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
