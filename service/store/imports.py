"""Converts the state dict of a single cross-attention gate that was trained elsewhere."""

import pickle
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from service.errors import GateMismatch, InvalidInput
from service.model.gate import Gate
from service.model.pair import ModelPair
from service.store.gates import save_gate
from service.store.manifest import Fit, Manifest

_MAX_CONTEXT_TOKENS = 1024


def import_single_gate(models: ModelPair, source: Path, out: Path) -> Manifest:
    """Save a `cross_gate` state dict, from safetensors or `torch.save`, as a `single` gate."""
    try:
        if source.suffix == ".safetensors":
            found = load_file(source)
        else:
            found = torch.load(source, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError) as error:
        raise InvalidInput(f"{source} is not a state dict of plain tensors.") from error
    if not isinstance(found, dict):
        raise InvalidInput(f"{source} is not a state dict of plain tensors.")
    found = {str(name).removeprefix("cross_gate."): tensor for name, tensor in found.items()}

    config = replace(models.gate_config("single"), final_norm=True)
    weights = {}
    for name, wanted in Gate(config).state_dict().items():
        own = name.removeprefix("blocks.0.")
        tensor = found.pop(own, None)
        if not isinstance(tensor, torch.Tensor):
            raise InvalidInput(f"{source} has no tensor {own}.")
        if tensor.shape != wanted.shape:
            shapes = f"{list(tensor.shape)}, and these models need {list(wanted.shape)}"
            raise GateMismatch(f"{own} in {source} has the shape {shapes}.")
        if not tensor.isfinite().all():
            raise InvalidInput(f"{own} in {source} holds values that are not finite.")
        weights[name] = tensor.detach()
    if found:
        raise InvalidInput(f"{source} has a tensor that is no part of a gate: {next(iter(found))}.")
    manifest = Manifest(
        gate=config,
        fit=Fit.of(models),
        max_context_tokens=min(_MAX_CONTEXT_TOKENS, models.context.window),
        modes=models.content.prompts.modes,
    )
    return save_gate(out, weights, manifest)
