"""The decoy control. A gate lowers the loss even when it ignores the context, so only its lead
over another context shows that it reads this one."""

import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from service.model.prompts import DECOYS
from service.training.examples import Example

_LEAST_NATS, _LEAST_SHARE = 0.01, 0.02
_ENOUGH_FOR_A_TEST = 8


def with_decoys(examples: Sequence[Example], pool: Sequence[Example]) -> list[Example]:
    """Each example under another context from `pool`, or an unrelated one if none differs."""
    rng, contexts = random.Random(0), list(dict.fromkeys(example.context for example in pool))
    agreeing: dict[tuple[str, str], set[str]] = {}
    for example in pool:
        agreeing.setdefault((example.content, example.target), set()).add(example.context)

    def decoy(example: Example) -> str:
        same = {example.context, *agreeing.get((example.content, example.target), ())}
        drawn = rng.sample(contexts, min(len(contexts), 8))
        return next(c for c in (*drawn, *DECOYS) if c not in same or c == DECOYS[-1])

    return [replace(example, context=decoy(example), teacher=None) for example in examples]


def beats_decoy(losses: Sequence[float], decoy_losses: Sequence[float]) -> bool:
    """Whether the lead is worth having and, given enough examples, twice its standard error."""
    leads = [decoy - own for own, decoy in zip(losses, decoy_losses, strict=True)]
    noise = stdev(leads) / len(leads) ** 0.5 if len(leads) >= _ENOUGH_FOR_A_TEST else 0
    return fmean(leads) > max(_LEAST_NATS, _LEAST_SHARE * fmean(decoy_losses), 2 * noise)
