"""The store's routes. `Guard` lets only the admin key reach them."""

from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from starlette.requests import ClientDisconnect

from service.admin_schemas import (
    Activation,
    CheckpointList,
    CheckpointName,
    Sha256,
    StoredCheckpoint,
    Upload,
)
from service.api.state import Ready
from service.errors import InvalidInput
from service.schemas import Checkpoints

router = APIRouter(prefix="/checkpoints", tags=["checkpoints"])
_WRITE_BYTES = 4 << 20


@router.get("")
def list_checkpoints(admin: Ready) -> CheckpointList:
    """Every stored checkpoint with its provenance, and the active and previous ones."""
    return admin.listing()


@router.head("/blobs/{digest}")
def has_blob(digest: Sha256, admin: Ready) -> Response:
    """200 if the store holds this file intact, so that it need not be sent; else 404."""
    return Response(status_code=200 if admin.store.blobs.is_intact(digest) else 404)


@router.put("/blobs/{digest}", status_code=204)
async def upload_blob(
    digest: Sha256,
    request: Request,
    admin: Ready,
    content_length: Annotated[int, Header(include_in_schema=False)] = 0,
) -> None:
    """Upload one file as the raw body. `digest` is its SHA-256."""
    receiving = admin.store.blobs.receive(digest, content_length)
    try:
        async with contextmanager_in_threadpool(receiving) as write:
            pending = bytearray()
            async for chunk in request.stream():
                pending += chunk
                if len(pending) >= _WRITE_BYTES:
                    await run_in_threadpool(write, pending)
                    pending.clear()
            await run_in_threadpool(write, pending)
    except ClientDisconnect as error:
        raise InvalidInput("The upload was cut short.") from error


@router.post("/rollback")
def rollback(admin: Ready) -> Checkpoints:
    """Return to what was active before the last change. It answers once the swap is done."""
    return admin.rollback()


@router.put("/{name}")
def publish(name: CheckpointName, body: Upload, admin: Ready) -> StoredCheckpoint:
    """Name a set of uploaded files. This changes nothing that is active."""
    return admin.add(name, body.files)


@router.post("/{name}/activate")
def activate(name: CheckpointName, admin: Ready, body: Activation | None = None) -> Checkpoints:
    """Load, check and swap. It answers once the swap is done; `startup` names the start's own."""
    return admin.activate(name, body or Activation())


@router.delete("/{name}", status_code=204)
def delete(name: CheckpointName, admin: Ready) -> None:
    """Delete a checkpoint that is not active."""
    admin.delete(name)
