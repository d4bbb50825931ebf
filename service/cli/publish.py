"""`sidegate publish` and `sidegate rollback`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from service import admin_key as key_file
from service.cli import shared
from service.cli.shared import option
from service.errors import InvalidInput
from service.machine import is_local_url
from service.options import DEFAULT_STORE, DEFAULT_URL

if TYPE_CHECKING:
    from service.admin_client import AdminClient
    from service.schemas import Checkpoints


def publish(
    folder: Annotated[Path, typer.Argument(help="A gate, or a content model in safetensors.")],
    name: Annotated[str, option("name", "Its name in the store.")],
    activate: Annotated[bool, option("activate", "Put it live, once its canary passes.")] = False,
    with_gate: Annotated[str | None, option("with-gate", "A stored gate to activate too.")] = None,
    url: shared.Url = DEFAULT_URL,
    admin_key: shared.AdminKey = None,
    store: shared.StoreFolder = DEFAULT_STORE,
    json: shared.Json = False,
) -> None:
    """Upload a checkpoint to a running server. Repeating it is safe."""
    from service.admin_schemas import Published

    if with_gate and not activate:
        raise InvalidInput("--with-gate needs --activate.")
    with _connect(url, admin_key, store) as client:
        record = client.publish(folder, name, shared.progress)
        if not json:
            print(f"Published the {record.kind} checkpoint {name} ({record.size / 1e6:.0f} MB).")
        together = {"gate": with_gate} if with_gate else {}
        active = client.activate(name, **together) if activate else None
    if json:
        print(Published(checkpoint=record, active=active).model_dump_json(indent=2))
    elif active:
        _show(active)


def rollback(
    url: shared.Url = DEFAULT_URL,
    admin_key: shared.AdminKey = None,
    store: shared.StoreFolder = DEFAULT_STORE,
    json: shared.Json = False,
) -> None:
    """Return a running server to what was active before its last change."""
    with _connect(url, admin_key, store) as client:
        active = client.rollback()
    if json:
        print(active.model_dump_json(indent=2))
    else:
        _show(active)


def _show(active: "Checkpoints") -> None:
    gate = f"the gate {active.gate}" if active.gate else "no gate"
    print(f"Now serving {active.content} with {gate}.")


def _connect(url: str, key: str | None, store: Path) -> "AdminClient":
    from service.admin_client import AdminClient

    # The local store's key is never sent to another machine.
    key = key or (key_file.read(store.expanduser()) if is_local_url(url) else None)
    if not key:
        raise InvalidInput(
            "This needs the server's admin key: set --admin-key or SIDEGATE_ADMIN_KEY or, on the "
            "server's own machine, give its --store."
        )
    return AdminClient(url, key)
