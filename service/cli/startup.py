"""Brings an engine up for `sidegate serve`: the models, the gate, and a warm-up."""

import gc
from pathlib import Path

from service.cli.loading import load_models
from service.cli.shared import note
from service.cli.training import train_with_progress
from service.engine.canary import install
from service.engine.engine import Engine
from service.errors import GateMismatch
from service.options import PRESETS, EngineOptions, ModelOptions, PresetName
from service.schemas import GenerateRequest
from service.store.gates import load_gate
from service.training.run import Plan


def start_engine(
    options: ModelOptions, limits: EngineOptions, name: PresetName, gate: Path | None, store: Path
) -> Engine:
    """A gate that was asked for must fit. The preset's is left out if other models were chosen."""
    preset = PRESETS[name]
    chosen = options.content_model, options.context_model
    own_models = chosen == (preset.content_model, preset.context_model)
    folder = gate or preset.gate or store / "gates" / name
    checkpoint = load_gate(folder) if gate or folder.exists() else None

    models = load_models(options)
    if checkpoint is None and own_models:
        note(f"Training the {name} preset's gate once; it will be kept in {folder}")
        train_with_progress(models, Plan(), folder)
        checkpoint = load_gate(folder)

    engine = Engine(models, limits)
    try:
        if checkpoint:
            install(engine, checkpoint)
    except GateMismatch as error:
        if gate or own_models:
            engine.loop.close()
            raise
        note(f"Serving without a gate, so requests with a context get 409. {error}")
    # Compile the decode kernels now, not during the first request.
    warm_up = GenerateRequest(content="a b", template=False, max_new_tokens=2, ignore_eos=True)
    engine.generate(warm_up).result()
    gc.collect()
    gc.freeze()  # Otherwise each full collection walks torch's and transformers' objects.
    return engine
