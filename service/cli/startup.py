"""Brings the service up for `sidegate serve`: the store, the models and the gate."""

import atexit
import gc
import sys
from pathlib import Path

from filelock import FileLock

from service.cli.loading import load_models, prepare
from service.cli.shared import note
from service.cli.training import train_with_progress
from service.engine.activator import Activator, Startup
from service.engine.host import release_memory
from service.errors import GateMismatch, SidegateError
from service.options import PRESETS, EngineOptions, ModelOptions, PresetName, preset_gate
from service.store.gates import load_gate
from service.store.store import Store
from service.training.run import Plan

_SWITCH_SECONDS = 1e-4  # The event loop waits this long for the GIL each time that it wakes.
_RESET = " To start without the store's active checkpoints, pass --reset-active."


def start_service(
    options: ModelOptions,
    limits: EngineOptions,
    name: PresetName,
    gate: Path | None,
    root: Path,
    reset: bool = False,
    kind: type[Activator] = Activator,
) -> Activator:
    """A gate that was asked for must fit. The preset's is left out if other models were chosen."""
    gc.freeze()  # Otherwise each full collection walks all of torch's and transformers' modules.
    atexit.register(gc.unfreeze)  # Or Triton reports them as leaked.
    sys.setswitchinterval(_SWITCH_SECONDS)
    preset, store = PRESETS[name], Store(root)
    chosen = options.content_model, options.context_model
    own_models = chosen == (preset.content_model, preset.context_model)
    folder = gate or preset_gate(name, root)
    if own_models and not (gate or preset.gate):
        with FileLock(root / f"{name}.lock"):  # Of several replicas, the first trains it.
            if not folder.exists():
                note(f"Training the {name} preset's gate once; it will be kept in {folder}")
                train_with_progress(load_models(options), Plan(), folder)
                release_memory()

    checkpoint = load_gate(folder) if gate or folder.exists() else None
    startup = Startup(options, checkpoint, bool(gate), reset)
    restored = startup.restore(store.choice(options.key)).active.stored
    prepare(options)
    for record in restored:
        note(f"Restoring the active {record.kind} checkpoint {record.name} from {root}")
        try:
            store.require_intact(record)
        except SidegateError as error:
            raise SidegateError(f"{error}{_RESET}") from error

    activator = kind(store, startup, limits)
    try:
        activator.start()
    except GateMismatch as error:
        if gate or own_models or any(record.kind == "gate" for record in restored):
            activator.engine.loop.close()
            raise GateMismatch(f"{error}{_RESET if restored else ''}") from error
        note(f"Serving without a gate, so requests with a context get 409. {error}")
        activator.start(with_gate=False)
    release_memory()
    gc.freeze()  # Loading imports as much again. Models form no cycle, so a swap still frees them.
    return activator
