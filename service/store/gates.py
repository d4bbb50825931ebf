"""A gate on disk: a folder with `gate.safetensors` and `manifest.json`."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor

from alignment.durable import put_in_place
from service.errors import GateMismatch, InvalidInput
from service.model.gate import Gate
from service.model.pair import ModelPair
from service.schemas import describe_invalid
from service.store.manifest import FORMAT_VERSION, Fit, Manifest

WEIGHTS, MANIFEST = "gate.safetensors", "manifest.json"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A gate, its manifest, and the name that requests know it by."""

    name: str
    gate: Gate
    manifest: Manifest

    def require_fit(self, models: ModelPair) -> None:
        try:
            self.manifest.fit.require(Fit.of(models))
        except GateMismatch as error:
            raise self.misfit(str(error)) from error

    def misfit(self, cause: str) -> GateMismatch:
        return GateMismatch(
            f"The gate {self.name} does not fit these models: {cause}. "
            "Train a gate for them with `sidegate train`."
        )


def check_destination(folder: Path) -> None:
    """Refuse a folder that a save would overwrite or could not create, before any long work."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidInput(f"{folder} already exists; remove it or choose another folder.")
    parent = folder.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryDirectory(dir=parent).cleanup()


def save_gate(folder: Path, weights: Mapping[str, Tensor], manifest: Manifest) -> Manifest:
    """Write the folder whole or not at all."""
    check_destination(folder)
    folder = folder.resolve()
    data = safetensors.torch.save({name: t.contiguous().cpu() for name, t in weights.items()})
    manifest = manifest.model_copy(update={"weights_sha256": hashlib.sha256(data).hexdigest()})
    files = {WEIGHTS: data, MANIFEST: manifest.model_dump_json(indent=2).encode() + b"\n"}
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        staged = Path(scratch, "gate")
        staged.mkdir()
        for name, content in files.items():
            (staged / name).write_bytes(content)
        put_in_place(staged, folder)
    return manifest


def load_gate(folder: Path) -> Checkpoint:
    """Read a gate in float32 on the CPU, named after its folder."""
    try:
        manifest = _read_manifest(folder / MANIFEST)
        data = (folder / WEIGHTS).read_bytes()
        if hashlib.sha256(data).hexdigest() != manifest.weights_sha256:
            raise ValueError(
                f"{WEIGHTS} is damaged, or is not the file that its manifest describes"
            )
        with torch.device("meta"):  # The manifest's sizes take no memory until the weights match.
            gate = Gate(manifest.gate)
        weights = safetensors.torch.load(data)
        gate.load_state_dict({name: t.float() for name, t in weights.items()}, assign=True)
        for name, tensor in gate.state_dict().items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name} holds values that are not finite")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InvalidInput(f"Cannot load the gate in {folder}: {error}") from error
    return Checkpoint(folder.resolve().name, gate.eval().requires_grad_(False), manifest)


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{MANIFEST} is not JSON: {error}") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"its format version is {version}; this Sidegate reads {FORMAT_VERSION}")
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise ValueError(f"{MANIFEST}: {describe_invalid(error.errors())}") from error
