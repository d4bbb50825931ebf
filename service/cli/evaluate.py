"""`sidegate eval`."""

from pathlib import Path
from typing import Annotated

import typer

from service.cli import shared
from service.cli.shared import option
from service.errors import InvalidInput, SidegateError
from service.options import DEFAULT_STORE, ModelOptions, preset_gate


def evaluate(
    data: Annotated[
        Path | None, typer.Argument(help="JSON Lines or CSV; without it, the built-in test split.")
    ] = None,
    gate: shared.GateFolder = None,
    preset: shared.Preset = "small",
    content_model: Annotated[str | None, option("content-model", "In place of the gate's.")] = None,
    context_model: Annotated[str | None, option("context-model", "In place of the gate's.")] = None,
    limit: Annotated[
        int | None, option("limit", "Rows of each family: all, or 100 built-in ones.", min=1)
    ] = None,
    html: Annotated[Path | None, option("html", "Write a report with examples here.")] = None,
    quantization: shared.QuantizationOption = "auto",
    device: shared.Device = None,
    context_device: shared.ContextDevice = None,
    store: shared.StoreFolder = DEFAULT_STORE,
    json: shared.Json = False,
) -> None:
    """Measure a gate beside a decoy context, no context, and the instruction in the prompt."""
    from service.cli.loading import load_models
    from service.cli.training import evaluate_with_progress
    from service.evaluation import display
    from service.store.gates import load_gate
    from service.training.data import read_examples

    examples = read_examples(data) if data else None
    if html and (
        html.is_dir()
        or not html.parent.is_dir()
        or (data and html.exists() and html.samefile(data))
    ):
        raise InvalidInput(
            f"Cannot write the report to {html}; name a file of its own, in a folder that exists."
        )
    checkpoint = load_gate(gate or preset_gate(preset, store.expanduser()))
    fit = checkpoint.manifest.fit
    names = content_model or fit.content_model.name, context_model or fit.context_model.name
    models = load_models(ModelOptions(*names, quantization, device, context_device))
    report = evaluate_with_progress(models, checkpoint, examples, limit)
    print(report.model_dump_json(indent=2) if json else display.table(report))
    if html:
        html.write_text(display.page(report), encoding="utf-8")
    if not report.beats_decoy:
        raise SidegateError("The gate failed: it is no better than its decoy control.")
