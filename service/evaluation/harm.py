"""What an unrelated context costs on ordinary text."""

import tomllib
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from itertools import cycle
from statistics import fmean

from service.engine.engine import Engine
from service.errors import TooLong
from service.evaluation.measure import in_turn
from service.model.prompts import Mode
from service.schemas import AblateRequest

_CONTEXTS_EACH = 3


def measure_harm(engine: Engine, modes: tuple[Mode, ...]) -> dict[str, float]:
    """The rise in loss per token on chat and on prose. Prose is raw text if the gate reads that,
    and else the answer to a request for a passage."""
    texts = tomllib.loads(files(__package__).joinpath("ordinary.toml").read_text(encoding="utf-8"))
    chat, contexts = "chat" in modes, cycle(texts["contexts"])
    kinds: dict[str, list[tuple[str, str | None]]] = {
        "chat": list(texts["chat"].items()),
        "prose": [(p, None) if "raw" in modes else ("Write a passage.", p) for p in texts["prose"]],
    }

    def start(content: str, target: str | None) -> Callable[[], list[float]]:
        item = partial(AblateRequest, content=content, target=target, template=chat)
        try:
            bare = engine.score(item())
            steered = [engine.score(item(context=next(contexts))) for _ in range(_CONTEXTS_EACH)]
        except TooLong:  # Only a toy model's window is this short.
            return list
        return lambda: [
            without - under
            for future in steered
            for without, under in zip(bare.result(), future.result(), strict=True)
        ]

    rises = {
        kind: [rise for each in in_turn(start(*pair) for pair in pairs) for rise in each]
        for kind, pairs in kinds.items()
    }
    return {kind: fmean(values) for kind, values in rises.items() if values}
