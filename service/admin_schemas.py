"""The checkpoint store's requests and results."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from service.schemas import Checkpoints, Strict, Text

MAX_FILE_BYTES, MAX_FILES = 256 << 30, 1024
STARTUP = "startup"
"""Stands for the content model and the gate that the server was started with."""
CheckpointName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

_PUBLISHED = re.compile(
    r"gate\.safetensors|manifest\.json|sidegate\.json|g\.map|model(-\d+-of-\d+)?\.safetensors"
    r"|model\.safetensors\.index\.json|(generation_|tokenizer_)?config\.json|chat_template\.jinja"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|merges\.txt|tokenizer\.model"
)


def is_published(filename: str) -> bool:
    """Whether a file can be part of a checkpoint. No name of code or of a pickle can."""
    return _PUBLISHED.fullmatch(filename) is not None


class Upload(Strict):
    files: dict[Text, Sha256] = Field(
        max_length=MAX_FILES, fail_fast=True, description="Each file's name, and its uploaded blob."
    )


class Activation(Strict):
    """What to activate together with the checkpoint that the path names."""

    content: CheckpointName | None = None
    gate: CheckpointName | None = Field(default=None, description="An explicit null means no gate.")


class StoredCheckpoint(BaseModel):
    name: str
    kind: Literal["content", "gate"]
    digest: str
    files: dict[str, str]
    size: int
    published: datetime
    verdict: str | None = Field(description="Of the fit behind a merged model.")
    provenance: dict[str, Any] | None = Field(description="The merge's or the gate's manifest.")


class CheckpointList(BaseModel):
    checkpoints: list[StoredCheckpoint]
    active: Checkpoints
    previous: Checkpoints | None = Field(description="What a rollback returns to.")


class Published(BaseModel):
    checkpoint: StoredCheckpoint
    active: Checkpoints | None
