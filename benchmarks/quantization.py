"""The small content model's loss in each weight format.

python -m benchmarks.quantization TEXT_FILE
"""

import sys
from pathlib import Path
from statistics import fmean

from service.engine.engine import Engine
from service.model.pair import ModelPair
from service.options import PRESETS, ModelOptions
from service.schemas import AblateRequest

PASSAGES, CHARACTERS = 8, 2200


def main(path: Path) -> None:
    text, small = path.read_text(encoding="utf-8"), PRESETS["small"]
    starts = range(0, min(len(text), PASSAGES * CHARACTERS), CHARACTERS)
    items = [AblateRequest(content=text[start : start + CHARACTERS]) for start in starts]
    for quantization in ("none", "int8", "int5", "int4", "nf4"):
        models = ModelPair.load(
            ModelOptions(small.content_model, small.context_model, quantization, "cpu")
        )
        with Engine(models) as engine:
            results = engine.ablate(items).result()
        losses = [token.loss_without_context for result in results for token in result.tokens]
        print(f"{quantization:5} {fmean(losses):.3f} nats on {len(losses)} tokens")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
