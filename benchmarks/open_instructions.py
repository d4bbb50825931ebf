"""How much of an open instruction's effect the gate keeps.

    python -m benchmarks.open_instructions seed_tasks.jsonl

The file is `data/seed_tasks.jsonl` of Self-Instruct (Wang et al., 2022; yizhongw/self-instruct,
Apache-2.0), which is never trained on. Each task that has an input is scored on its output's first
tokens, with its own instruction and with another task's.
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Literal

import typer

from benchmarks.serving import serving
from service.evaluation.measure import in_turn
from service.schemas import AblateRequest


def main(tasks: Path, gate: Path | None = None, tokens: int = 64, every: int = 1) -> None:
    rows = [json.loads(line) for line in tasks.read_text(encoding="utf-8").splitlines()]
    rows = [row | row["instances"][0] for row in rows if row["instances"][0]["input"]][::every]
    modes: tuple[Literal["gate", "prompt"], ...] = ("gate", "prompt")
    gains = {}
    with serving(gate) as engine:
        tokenizer = engine.deployment.models.content.tokenizer
        for mode in modes:
            items = (
                AblateRequest(
                    context=giver["instruction"],
                    content=row["input"],
                    target=tokenizer.decode(tokenizer.encode(row["output"])[: tokens + 1]),
                    context_mode=mode,
                )
                for number, row in enumerate(rows)
                for giver in (row, rows[number - len(rows) // 2])
            )
            losses = [-fmean(s[:tokens]) for s in in_turn(engine.score(i).result for i in items)]
            right, decoy = fmean(losses[::2]), fmean(losses[1::2])
            gains[mode] = decoy - right
            print(f"{mode:7} right {right:.3f}, decoy {decoy:.3f}, gain {decoy - right:.3f}")
    print(f"On {len(rows)} tasks the gate keeps {gains['gate'] / gains['prompt']:.0%} of the gain.")


if __name__ == "__main__":
    typer.run(main)
