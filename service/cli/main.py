"""Gathers the commands, and reports their failures as one plain message."""

import sys

import typer

from alignment.errors import AlignmentError
from service.cli import (
    ablate,
    bench,
    evaluate,
    fit,
    generate,
    import_gate,
    merge,
    publish,
    serve,
    train,
    verify,
)
from service.errors import OutOfMemory, SidegateError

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
    evaluate.evaluate,
    import_gate.import_gate,
    fit.fit,
    merge.merge,
    verify.verify,
    publish.publish,
    publish.rollback,
    bench.bench,
):
    app.command("eval" if command is evaluate.evaluate else None)(command)


def main() -> None:
    try:
        app(prog_name="sidegate")
    except (SidegateError, AlignmentError, OSError) as error:
        sys.exit(f"sidegate: {error}")
    except (MemoryError, RuntimeError) as error:
        if not OutOfMemory.caused(error):
            raise
        sys.exit(f"sidegate: Memory ran out; free some, or choose smaller caches. {error}")
