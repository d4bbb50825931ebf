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
    start: Annotated[Path | None, option("from", "A gate to train further.")] = None,
    steps: Annotated[int | None, option("steps", "Chosen from the data by default.", min=1)] = None,
    seed: Annotated[int, option("seed", "Of the data and the weights.", min=0, max=2**32)] = 0,
    injection: Annotated[
        bool,
        option("injection/--no-injection", "Add copies of rows with conflicting instructions."),
    ] = True,
    cache_memory: Annotated[
        int | None,
        shared.size_option("cache-memory", "For frozen states; a third of what is free."),
    ] = None,
    cache_disk: Annotated[
        int | None,
        shared.size_option("cache-disk", "For the rest; half of what is free, to 16GiB."),
    ] = None,
    quantization: shared.QuantizationOption = "auto",
    device: shared.Device = None,
    context_device: shared.ContextDevice = None,
    json: shared.Json = False,
) -> None:
    """Train a gate on your examples or the built-in recipe. Repeat the command to resume."""
    from service.cli.loading import load_models
    from service.cli.training import train_with_progress
    from service.engine.host import keep_freed_memory
    from service.store.gates import check_destination, load_gate
    from service.training.data import read_examples
    from service.training.run import Plan

    examples = read_examples(data) if data else None
    first = load_gate(start) if start else None
    plan = Plan(examples, design, steps, seed, injection, cache_memory, cache_disk, first)
    check_destination(out)
    if blank := sum(not example.target for example in examples or ()):
        shared.note(f"{blank} rows have no target: the content model will teach those.")
    placement = quantization, device, context_device
    models = load_models(shared.model_options(preset, content_model, context_model, *placement))
    keep_freed_memory()
    manifest = train_with_progress(models, plan, out)
    if json:
        print(manifest.model_dump_json(indent=2))
        return
    assert manifest.training
    kept = manifest.training.validation
    print(f"Kept step {kept.best_step}. On {kept.examples} validation examples:")
    print(
        f"  loss {kept.loss:.3f}, against {kept.loss_with_decoy_context:.3f} with a decoy context"
    )
    print(
        "  exact match:",
        ", ".join(f"{name} {share:.0%}" for name, share in kept.exact_match.items()),
    )
    print(f"Saved the gate in {out}. Serve it with the same models and --gate {out}")
