"""`sidegate train`."""

from pathlib import Path
from typing import Annotated

import typer

from service.cli import shared
from service.cli.shared import option
from service.options import Design


def train(
    out: shared.Out,
    data: Annotated[
        Path | None, typer.Argument(help="JSON Lines or CSV; without it, the built-in recipe.")
    ] = None,
    preset: shared.Preset = "small",
    content_model: shared.ContentModel = None,
    context_model: shared.ContextModel = None,
    design: Annotated[
        Design, option("design", "single is one block after the last layer.")
    ] = "deep",
    steps: Annotated[int | None, option("steps", "Chosen from the data by default.", min=1)] = None,
    seed: Annotated[int, option("seed", "Of the data and the weights.", min=0, max=2**32)] = 0,
    quantization: shared.QuantizationOption = "auto",
    device: shared.Device = None,
    context_device: shared.ContextDevice = None,
    json: shared.Json = False,
) -> None:
    """Train a gate on your examples, or on the built-in recipe."""
    from service.cli.loading import load_models
    from service.cli.training import train_with_progress
    from service.engine.host import keep_freed_memory
    from service.store.gates import check_destination
    from service.training.data import read_examples
    from service.training.run import Plan

    plan = Plan(read_examples(data) if data else None, design, steps, seed)
    check_destination(out)
    placement = quantization, device, context_device
    models = load_models(shared.model_options(preset, content_model, context_model, *placement))
    keep_freed_memory()
    manifest = train_with_progress(models, plan, out)
    if json:
        print(manifest.model_dump_json(indent=2))
        return
    if manifest.training and (exact := manifest.training.held_out_exact_match):
        print("Held-out exact match:", ", ".join(f"{k} {v:.0%}" for k, v in exact.items()))
    print(f"Saved the gate in {out}. Serve it with the same models and --gate {out}")
