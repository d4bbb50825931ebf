"""Draws docs/throughput.svg from the two tables of streams in docs/performance.md.

python -m benchmarks.plot
"""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_TITLES = "Two CPU cores, small preset", "H100, code shapes"


def main() -> None:
    tables = re.findall(r"(?m)^\| Streams \|.*\n(?:\|.*\n)+", (DOCS / "performance.md").read_text())
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, title, table in zip(figure.subplots(1, 2), _TITLES, tables, strict=True):
        names, _, *rows = (line.strip("|").split("|") for line in table.splitlines())
        streams = [int(row[0]) for row in rows]
        for column in (1, 2):
            speeds = [float(row[column].replace(",", "")) for row in rows]
            axes.plot(streams, speeds, marker="o", label=names[column].strip())
        axes.set(
            title=title, xlabel="Streams", ylabel="Output tokens/s", xticks=streams, ylim=(0, None)
        )
        axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sidegate"}):
        figure.savefig(DOCS / "throughput.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
