"""`sidegate serve`."""

import ipaddress
import socket
from functools import partial
from typing import Annotated

from service import admin_key as key_file
from service.cli import shared
from service.cli.shared import option
from service.errors import InvalidInput
from service.options import DEFAULT_STORE, READY, EngineOptions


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
    api_key: shared.ApiKey = None,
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
) -> None:
    """Serve /generate and /ablate."""
    with _listen(host, port, api_key) as listener:
        root = store.expanduser().absolute()
        admin_key = admin_key or key_file.ensure(root)
        if admin_key == api_key:
            raise InvalidInput("The admin key must differ from the API key, which every app holds.")
        from service.api import server
        from service.api.guard import Keys
        from service.cli.startup import start_service

        placement = quantization, device, context_device
        models = shared.model_options(preset, content_model, context_model, *placement)
        limits = EngineOptions(
            max_running, max_waiting, chunk_tokens, kv_tokens, speculate, max_memory=max_memory
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        start = partial(start_service, models, limits, preset, gate, root, reset_active)
        server.serve(
            listener, Keys(admin_key, api_key), start, partial(shared.note, f"{READY} {url}")
        )


def _listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Bind first, so that a refusal comes before the models load."""
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[
            0
        ]
        if not (api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise InvalidInput(
                f"Other machines could reach {host or 'every address'}, so it needs an API key: "
                "set --api-key or SIDEGATE_API_KEY."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"Cannot listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
