"""`sidegate fit`."""

import json as jsonlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from service.cli import shared
from service.cli.shared import option

if TYPE_CHECKING:
    from alignment.report import FitReport


def fit(
    reference: Annotated[str, option("reference", "The model whose coordinates g leads to.")],
    source: Annotated[str, option("source", "The model whose coordinates g starts from.")],
    out: Annotated[Path, option("out", "A new file for the map.")],
    text: Annotated[
        Path | None, option("text", "Fit the residual basis on activations here.")
    ] = None,
    device: shared.Device = None,
    json: shared.Json = False,
) -> None:
    """Fit the map g between two checkpoints."""
    from alignment import fitting
    from alignment.output import require_new

    require_new(out)
    try:
        g = fitting.fit(reference, source, text=text, device=device, progress=shared.progress)
    except fitting.Unrelated as error:
        _show(error.report, json)
        raise
    g.save(out)
    if g.report:
        _show(g.report, json)


def _show(report: "FitReport", json: bool) -> None:
    if json:
        print(jsonlib.dumps(asdict(report), indent=2))
        return
    print("layer  neurons in place  solver  heads in place  solver  cosine  margin")
    for index, layer in enumerate(report.layers):
        print(
            f"{index:5}  {layer.mlp_identity_fraction:16.1%}  {layer.mlp_solver:6}  "
            f"{layer.head_identity_fraction:14.1%}  {layer.head_solver:6}  "
            f"{layer.similarity:6.3f}  {layer.margin:6.3f}"
        )
    print("\nfactor    distance before  after")
    for factor in report.factors:
        print(f"{factor.name:8}  {factor.distance_before:15.3f}  {factor.distance_after:5.3f}")
    print(f"\nCoordinates explain {report.explained_share:.0%} of the distance.")
    print(f"Rejected factors: {', '.join(report.rejected) or 'none'}.")
    print(f"Verdict: {report.verdict}{'; g is the identity' * report.is_identity}.")
