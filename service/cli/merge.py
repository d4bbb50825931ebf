"""`sidegate merge`."""

import json as jsonlib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from service.cli import shared
from service.cli.shared import option


def merge(
    base: Annotated[str, option("base", "The model that the other two came from.")],
    instruct: Annotated[str, option("instruct", "The base, tuned to chat.")],
    fork: Annotated[str, option("fork", "The base, pretrained further.")],
    out: Annotated[Path, option("out", "A new folder for the merged model.")],
    g: shared.MapFile = None,
    scale: Annotated[float, option("scale", "How much of the chat vector to add.")] = 1.0,
    frame: Annotated[
        Literal["fork", "base"], option("frame", "base keeps existing gates fitting.")
    ] = "fork",
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None, option("dtype", "The fork's by default.")
    ] = None,
    device: shared.Device = None,
    json: shared.Json = False,
) -> None:
    """Write fork + scale * g(instruct - base)."""
    from alignment import merging

    manifest = merging.merge(
        base,
        instruct,
        fork,
        out,
        g=g,
        scale=scale,
        frame=frame,
        dtype=dtype,
        device=device,
        progress=shared.progress,
    )
    if json:
        print(jsonlib.dumps(asdict(manifest), indent=2))
        return
    print(
        f"Wrote {out}. Verdict: {manifest.verdict}. Rounding error: {manifest.rounding_error:.1%}."
    )
    for note in manifest.notes:
        print(note)
