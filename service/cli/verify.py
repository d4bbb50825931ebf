"""`sidegate verify`."""

import json as jsonlib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from service.cli import shared
from service.cli.shared import option
from service.errors import InvalidInput, SidegateError


def verify(
    merged: Annotated[
        Path | None, typer.Argument(help="The output of `merge`; or name the three models.")
    ] = None,
    base: Annotated[str | None, option("base", "As for `merge`.")] = None,
    instruct: Annotated[str | None, option("instruct", "As for `merge`.")] = None,
    fork: Annotated[str | None, option("fork", "As for `merge`.")] = None,
    g: shared.MapFile = None,
    scales: Annotated[str | None, option("scales", "To sweep, as in 0.5,0.75,1.")] = None,
    chat: Annotated[Path | None, option("chat", "JSON Lines of `messages` to score.")] = None,
    domain: Annotated[Path | None, option("domain", "Text from the fork's domain.")] = None,
    report: Annotated[Path, option("report", "The HTML report to write.")] = Path("verify.html"),
    device: shared.Device = None,
    json: shared.Json = False,
) -> None:
    """Check that g preserves the logits, and that the merge chats better than the fork."""
    options: dict[str, Any] = {"chat": chat, "domain": domain, "device": device}
    try:
        options |= {"scales": [float(scale) for scale in scales.split(",")]} if scales else {}
    except ValueError as error:
        raise InvalidInput(f"--scales takes numbers and commas, as in 0.5,1: {error}") from error
    if any([base, instruct, fork, g]) if merged else not all([base, instruct, fork]):
        raise InvalidInput("Give either a merged folder, or --base, --instruct and --fork.")
    if report.suffix.lower() not in (".html", ".htm"):  # It is overwritten, so it must be a page.
        raise InvalidInput(f"--report must end in .html, and {report} does not.")
    report.parent.mkdir(parents=True, exist_ok=True)

    from alignment import page, verification

    options["progress"] = shared.progress
    if merged:
        result = verification.verify_folder(merged, **options)
    else:
        result = verification.verify(str(base), str(instruct), str(fork), g=g, **options)
    report.write_text(page.render(result), encoding="utf-8")
    if json:
        print(jsonlib.dumps(asdict(result), indent=2))
    else:
        print("model      scale  chat loss  domain loss")
        for row in result.rows:
            print(f"{row.model:9}  {row.scale:5.2f}  {row.chat_loss:9.3f}  {row.domain_loss:11.3f}")
        print(f"g changes the logits by {result.logit_error:.1e} of their range.")
        print(f"Chat loss is lowest at scale {result.best_scale:g}. The report is in {report}.")
    if result.failures:
        raise SidegateError(f"Verification failed. {' '.join(result.failures)}")
