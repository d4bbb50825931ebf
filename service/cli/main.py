"""Gathers the commands, and reports their failures as one plain message."""

import sys

import typer

from service.cli import ablate, bench, generate, import_gate, serve, train
from service.errors import SidegateError

app = typer.Typer(
    help="Steer a frozen language model from a second stream.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    serve.serve,
    generate.generate,
    ablate.ablate,
    train.train,
    import_gate.import_gate,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="sidegate")
    except (SidegateError, OSError) as error:
        sys.exit(f"sidegate: {error}")
