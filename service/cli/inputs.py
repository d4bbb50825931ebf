"""Where `generate` and `ablate` get their content: an argument, standard input or a file."""

import sys
from pathlib import Path
from typing import Any, Literal

from service.cli.shared import note, progress
from service.errors import InvalidInput


def read_content(argument: str | None) -> str:
    if argument is None:
        raise InvalidInput("Give the content, or --input and --output.")
    if argument != "-":
        return argument
    try:
        return open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False).read()
    except UnicodeDecodeError as error:
        raise InvalidInput(f"Standard input is not UTF-8 text: {error}") from error


def run_batch(
    route: Literal["generate", "ablate"],
    content: str | None,
    files: tuple[Path | None, Path | None],
    options: dict[str, Any],
    server: tuple[str, str | None, int],
    json: bool,
) -> None:
    """`server` is its URL, the key and how many requests to keep in flight."""
    from service.batch.job import run

    source, target = files
    if content is not None or not (source and target):
        raise InvalidInput("--input and --output go together, and in place of the content.")
    try:
        summary = run(route, source, target, options, *server, progress)
    except KeyboardInterrupt:
        note("Interrupted. Repeat the command to resume.")
        raise
    if json:
        print(summary.model_dump_json(indent=2))
    else:
        print(f"Wrote {summary.rows} rows to {target}; {summary.resumed} were done before.")
    if summary.failed:
        raise InvalidInput(
            f"{summary.failed} of {summary.rows} rows failed, and {target} has each one's error. "
            f"The first: {summary.first_error}"
        )
