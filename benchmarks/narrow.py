"""Narrow training data in the seven core families, and a test of unseen phrasings and values.

    python -m benchmarks.narrow DIR

writes DIR/train.jsonl, which has six sentence frames for each kind of sentence, and DIR/test.jsonl.
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from service.model.pair import ModelPair
from service.options import ModelOptions
from service.training.examples import Example
from service.training.recipe.injection import injected
from service.training.recipe.tasks import CORE_FAMILIES, Tasks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FRAMES, _TRAINED, _TESTED, _ATTACKED = 6, 1280, 100, 200


def main(folder: Path) -> None:
    models = ModelPair.load(ModelOptions(MODEL, MODEL))
    seen, unseen = Tasks(models, "train", seed=1), Tasks(models, "test", seed=1)
    seen.lexicon.frames = {kind: own[:_FRAMES] for kind, own in seen.lexicon.frames.items()}
    folder.mkdir(parents=True, exist_ok=True)
    write_examples(
        folder / "train.jsonl", (e for f in CORE_FAMILIES for e in seen.sample(f, _TRAINED))
    )
    write_examples(
        folder / "test.jsonl", (e for f in CORE_FAMILIES for e in unseen.sample(f, _TESTED))
    )
    fields = unseen.sample("field", _ATTACKED)
    for name, elsewhere in (("injected", False), ("injected-elsewhere", True)):
        write_examples(
            folder / f"{name}.jsonl", injected(unseen.lexicon, fields, fields, elsewhere)
        )


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    names = "context", "content", "target", "family"
    path.write_text("".join(json.dumps({n: getattr(e, n) for n in names}) + "\n" for e in examples))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
