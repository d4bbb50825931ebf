"""`sidegate import-gate`."""

from pathlib import Path
from typing import Annotated

import typer

from service.cli import shared


def import_gate(
    file: Annotated[
        Path, typer.Argument(help="A cross_gate state dict.", exists=True, dir_okay=False)
    ],
    out: shared.Out,
    preset: shared.Preset = "small",
    content_model: shared.ContentModel = None,
    context_model: shared.ContextModel = None,
    json: shared.Json = False,
) -> None:
    """Convert a single cross-attention gate that was trained elsewhere."""
    from service.cli.loading import load_models
    from service.store.gates import check_destination
    from service.store.imports import import_single_gate

    check_destination(out)
    models = load_models(shared.model_options(preset, content_model, context_model))
    manifest = import_single_gate(models, file, out)
    print(manifest.model_dump_json(indent=2) if json else f"Saved the gate in {out}.")
