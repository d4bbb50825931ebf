"""The options and helpers that several commands share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from service.options import PRESETS, ModelOptions, PresetName, Quantization


def option(name: str, description: str, **settings: Any) -> Any:
    """`--name`, which also reads SIDEGATE_NAME."""
    variable = f"SIDEGATE_{name.split('/')[0].upper().replace('-', '_')}"
    return typer.Option(f"--{name}", help=description, envvar=variable, **settings)


def size_option(name: str, description: str) -> Any:
    """A number of bytes, as in 16GB."""

    def parse(text: str) -> int:
        from pydantic import ByteSize, TypeAdapter

        return int(TypeAdapter(ByteSize).validate_python(text))

    return option(name, description, parser=parse, metavar="SIZE")


Preset = Annotated[PresetName, option("preset", "The pair of models.")]
ContentModel = Annotated[
    str | None, option("content-model", "A hub id or folder, in place of the preset's.")
]
ContextModel = Annotated[
    str | None, option("context-model", "A hub id or folder, in place of the preset's.")
]
QuantizationOption = Annotated[
    Quantization, option("quantization", "auto is int5 on the CPU and int4 on a GPU.")
]
Device = Annotated[str | None, option("device", "cpu or cuda:N; a GPU if there is one.")]
ContextDevice = Annotated[
    str | None, option("context-device", "Another one for the context model.")
]
GateFolder = Annotated[Path | None, option("gate", "A gate's folder, in place of the preset's.")]
Out = Annotated[Path, option("out", "A new folder for the gate.")]
MapFile = Annotated[Path | None, option("map", "g from `sidegate fit`; else it is fitted.")]
Json = Annotated[bool, option("json", "Print the result as JSON.")]

Content = Annotated[
    str | None, typer.Argument(help="The data or question; - reads standard input.")
]
Input = Annotated[Path | None, option("input", "A request a row: JSON Lines or CSV.")]
Output = Annotated[Path | None, option("output", "For --input's results; .csv, or JSON Lines.")]
Concurrency = Annotated[int, option("concurrency", "Rows in flight.", min=1, max=4096)]
Context = Annotated[str, option("context", "The instruction.", show_default=False)]
ContextMode = Annotated[
    Literal["gate", "prompt"], option("context-mode", "prompt puts the context in the prompt.")
]
# SIDEGATE_GATE holds the server's folder, so the name of a gate has a variable of its own.
GateName = Annotated[
    str | None, typer.Option("--gate", help="A served gate's name.", envvar="SIDEGATE_GATE_NAME")
]
Template = Annotated[bool, option("template/--no-template", "Chat, or raw text.")]
Url = Annotated[str, option("url", "The server.")]
ApiKey = Annotated[str | None, option("api-key", "The key that requests must carry.")]
AdminKey = Annotated[str | None, option("admin-key", "For /checkpoints; else the store has one.")]
StoreFolder = Annotated[Path, option("store", "The checkpoint store's folder.")]


def model_options(
    preset: PresetName,
    content_model: str | None,
    context_model: str | None,
    quantization: Quantization = "auto",
    device: str | None = None,
    context_device: str | None = None,
) -> ModelOptions:
    content = content_model or PRESETS[preset].content_model
    context = context_model or PRESETS[preset].context_model
    return ModelOptions(content, context, quantization, device, context_device)


def note(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)  # Above any progress bar.
    sys.stderr.flush()


def progress(items: Iterable[Any] | None, description: str, total: int, done: int = 0) -> Any:
    from tqdm import tqdm

    seconds = 0.1 if sys.stderr.isatty() else 30  # A log gets a line now and then.
    return tqdm(
        items, description, total, initial=done, mininterval=seconds, maxinterval=30, smoothing=0.05
    )
