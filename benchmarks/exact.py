"""A gate's greedy exact match on the files of `benchmarks.narrow`, in one or more quantisations.

python -m benchmarks.exact DIR [--gate DIR] [--quantization Q]...

DIR may also be `benchmarks/natural`, whose rows a language model wrote without seeing the recipe.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from benchmarks.serving import serving
from service.engine.engine import Engine
from service.evaluation.measure import in_turn
from service.schemas import GenerateRequest
from service.training.data import read_examples
from service.training.examples import Example

LONGEST_ANSWER = 32


def report(name: str, folder: Path, answer: Callable[[list[Example]], Iterable[str]]) -> None:
    shares = {}
    for file in sorted({path.stem for path in folder.glob("*.jsonl")} - {"train"}, key=len):
        examples = read_examples(folder / f"{file}.jsonl")
        hits = [
            e.target == text.strip() for e, text in zip(examples, answer(examples), strict=True)
        ]
        for family in dict.fromkeys(e.family for e in examples if file == "test"):
            shares[family] = fmean(
                h for h, e in zip(hits, examples, strict=True) if e.family == family
            )
        shares["clean" if file == "test" else file] = fmean(hits)
    print(f"{name}:", ", ".join(f"{key} {share:.1%}" for key, share in shares.items()), flush=True)


def answers(engine: Engine, examples: list[Example]) -> Iterable[str]:
    request = partial(GenerateRequest, temperature=0, max_new_tokens=LONGEST_ANSWER)
    waits = (
        engine.generate(request(content=e.content, context=e.context)).result for e in examples
    )
    return (done.text for done in in_turn(waits, 256))


def main(
    folder: Path,
    gate: Path | None = None,
    quantization: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    formats: list[Any] = quantization or ["auto"]
    for one in formats:
        with serving(gate, one, chunk_tokens=4096) as engine:  # A CPU expands int4 at every step.
            report(one, folder, partial(answers, engine))


if __name__ == "__main__":
    typer.run(main)
