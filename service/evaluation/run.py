"""One evaluation, of a user's examples or of the built-in test split."""

import random
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from service.engine.engine import Engine
from service.engine.requests import JobBuilder
from service.errors import SidegateError
from service.evaluation.harm import measure_harm
from service.evaluation.measure import Outcome, measure
from service.evaluation.report import CONDITIONS, Family, Injection, Measure, Report, Sample
from service.schemas import GenerateRequest
from service.store.manifest import Manifest
from service.training.control import beats_decoy, with_decoys
from service.training.examples import Example, refuse
from service.training.recipe.injection import injected
from service.training.recipe.tasks import FAMILIES, Tasks

Follow = Callable[[Iterable[Any], str, int], Iterable[Any]]
"""Wraps results, given what they are and how many, to show progress."""

_BUILT_IN_EACH = 100
_MOST_INJECTED, _SHOWN = 200, 2


def built_in(tasks: Tasks, gate: Manifest, each: int | None) -> tuple[list[Example], list[Example]]:
    """Examples of every family that the gate can read, and the field examples to attack."""
    each, tasks.modes = each or _BUILT_IN_EACH, gate.modes
    tasks.limit, count = min(tasks.limit, gate.max_context_tokens), tasks.count_tokens
    examples = [example for family in FAMILIES for example in tasks.sample(family, each)]
    attacked = tasks.sample("field", 2 * each)
    a, b = ([e for e in side if count(e.context) <= tasks.limit] for side in (examples, attacked))
    return a, b


def at_most(examples: Sequence[Example], each: int) -> list[Example]:
    """A seeded sample of each family."""
    families, rng = _by_family(examples, lambda example: example), random.Random(0)
    return [e for own in families.values() for e in rng.sample(own, min(each, len(own)))]


def check_served(engine: Engine, examples: Iterable[Example]) -> None:
    """Refuse, by their sources, the examples that the gate cannot serve."""
    builder, problems = JobBuilder(engine.deployment.models), []
    for example in examples:
        fields: dict[str, Any] = {"content": example.content, "context": example.context}
        request = GenerateRequest(**fields, template=example.mode == "chat", max_new_tokens=1)
        try:
            builder.generations(request, engine.deployment.gate, history=example.history)
        except SidegateError as error:
            problems.append(f"{example.source or example.family}: {error}")
    refuse(problems)


def evaluate(
    engine: Engine,
    examples: Sequence[Example],
    attacked: Sequence[Example],
    tasks: Tasks,
    follow: Follow = lambda results, *_: results,
) -> Report:
    """Measure the engine's active gate. A sample of `attacked` gets `tasks`' injections."""
    models, gate = engine.deployment.models, engine.deployment.gate
    assert gate
    results = measure(engine, examples, with_decoys(examples, examples))
    outcomes: list[Outcome] = list(follow(results, "Evaluating", len(examples)))
    families = _by_family(outcomes, lambda outcome: outcome.example)

    attacks, injections = tasks.lexicon.rng.sample(attacked, min(len(attacked), _MOST_INJECTED)), {}
    for name, elsewhere in (("usual places", False), ("new places", True)):
        results = measure(engine, injected(tasks.lexicon, attacks, attacked, elsewhere), None)
        own = [o for o in follow(results, "Injecting", len(attacks)) if "gate" in o.correct]
        if own:
            shares = (fmean(o.correct.get(c, False) for o in own) for c in ("gate", "in_prompt"))
            injections[name] = Injection(
                examples=len(own), gate=next(shares), in_prompt=next(shares)
            )
            families[f"injected in {name}"] = own

    scored = [outcome.losses for outcome in outcomes if outcome.losses]
    return Report(
        gate=gate.name,
        content_model=models.content.name,
        context_model=models.context.name,
        quantization=models.content.placement.quantization,
        beats_decoy=beats_decoy([s["gate"] for s in scored], [s["decoy"] for s in scored]),
        overall=_summarise(outcomes),
        families={name: _summarise(own) for name, own in families.items() if own[0].losses},
        injected=injections,
        harm=measure_harm(engine, gate.manifest.modes),
        samples=[sample for name, own in families.items() for sample in _samples(name, own)],
    )


def _by_family(items: Iterable[Any], example: Callable[[Any], Example]) -> dict[str, list[Any]]:
    families: dict[str, list[Any]] = {}
    for item in items:
        families.setdefault(example(item).family or "all", []).append(item)
    return families


def _summarise(outcomes: Sequence[Outcome]) -> Family:
    conditions = {
        condition: Measure(
            exact_match=fmean(outcome.correct[condition] for outcome in own),
            loss=fmean(outcome.losses[condition] for outcome in own),
        )
        for condition in CONDITIONS
        if (own := [outcome for outcome in outcomes if condition in outcome.losses])
    }
    return Family(examples=len(outcomes), conditions=conditions)


def _samples(family: str, outcomes: Sequence[Outcome]) -> list[Sample]:
    """The first few that the gate gets right, and the first few that it gets wrong."""
    sides = ([o for o in outcomes if o.correct.get("gate") is side] for side in (True, False))
    return [
        Sample(
            family=family,
            context=outcome.example.context,
            content=outcome.example.content,
            target=outcome.example.target,
            answers=outcome.answers,
            correct=outcome.correct,
        )
        for side in sides
        for outcome in side[:_SHOWN]
    ]
