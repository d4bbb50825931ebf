"""A report as a table for the terminal, and as one self-contained HTML page."""

from importlib.resources import files

from jinja2 import Environment

from service.evaluation.report import CONDITIONS, Family, Report

_TITLES = dict(zip(CONDITIONS, ("gate", "decoy", "no context", "in prompt"), strict=True))


def table(report: Report) -> str:
    rows = {_printable(name): family for name, family in _rows(report).items()}
    width = max(map(len, [*rows, *(f"injected in {name}" for name in report.injected), "family"]))
    lines = [
        f"{'':{width}} {'':>6}" + "".join(f"{title:>15}" for title in _TITLES.values()),
        f"{'family':{width}} {'rows':>6}" + f"{'exact   loss':>15}" * len(_TITLES),
    ]
    for name, family in rows.items():
        measures = map(family.conditions.get, CONDITIONS)
        cells = [
            f"{m.exact_match:8.1%} {m.loss:6.2f}" if m else f"{'too long':>15}" for m in measures
        ]
        lines.append(f"{name:{width}} {family.examples:6}{''.join(cells)}")
    lines.append("")
    for name, one in report.injected.items():
        label = f"injected in {name}"
        lines.append(f"{label:{width}} {one.examples:6}{one.gate:8.1%}{one.in_prompt:45.1%}")
    harm = ", ".join(f"{rise:+.3f} nats on {kind}" for kind, rise in report.harm.items())
    return "\n".join([*lines, "", f"An unrelated context changes the loss by {harm}."])


def page(report: Report) -> str:
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        report=report, rows=_rows(report), titles=_TITLES
    )


def _rows(report: Report) -> dict[str, Family]:
    return report.families | ({"all families": report.overall} if len(report.families) > 1 else {})


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
