"""A verification as one self-contained HTML page."""

import io
from importlib.resources import files

from jinja2 import Environment
from matplotlib.figure import Figure

from alignment.verification import LOGIT_TOLERANCE, Verification

_COLOURS = {"aligned": "#1565c0", "unaligned": "#c62828"}


def render(result: Verification) -> str:
    template = files("alignment").joinpath("page.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True).from_string(template)
    return page.render(result=result, fit=result.fit, tolerance=LOGIT_TOLERANCE, plot=_plot(result))


def _plot(result: Verification) -> str:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 2), ("chat", "domain"), strict=True):
        for model in ("unaligned", "aligned"):
            rows = [row for row in result.rows if row.model in ("fork", model)]
            losses = [getattr(row, f"{kind}_loss") for row in rows]
            axes.plot([row.scale for row in rows], losses, "o-", color=_COLOURS[model], label=model)
        axes.axhline(losses[0], color="grey", linestyle="--", label="fork")
        axes.set(title=f"Loss on {kind} text", xlabel="scale", ylabel="nats per token")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
