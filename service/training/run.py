"""One training run, from examples or the built-in recipe to a saved gate."""

import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import psutil
import torch

from service.model.gate import Gate
from service.model.pair import ModelPair
from service.options import Design
from service.store.gates import check_destination, save_gate
from service.store.manifest import Fit, Manifest, Probe, TrainingRecord
from service.training.examples import Example, tokenise
from service.training.forward import Score, score
from service.training.frozen import FrozenStates
from service.training.recipe.lexicon import Lexicon, whole_words
from service.training.recipe.replay import Complete, replay_examples
from service.training.recipe.tasks import FAMILIES, Tasks
from service.training.trainer import BATCH_EXAMPLES, fit

RECIPE_STEPS = 1600
RECIPE_CONTEXT_TOKENS = 1024
_PROBES = 8


@dataclass(frozen=True)
class Plan:
    examples: Sequence[Example] | None = None
    """None trains on the built-in recipe."""
    design: Design = "deep"
    steps: int | None = None
    seed: int = 0


def train(
    models: ModelPair,
    plan: Plan,
    out: Path,
    complete: Complete,
    follow: Callable[[Iterable[float], int], Iterable[float]] = lambda losses, _: losses,
) -> Manifest:
    """Train a gate and save it in `out`. `follow` may wrap the steps' losses to show progress."""
    check_destination(out)
    started, rng = time.monotonic(), random.Random(plan.seed)
    tasks = recipe_tasks(models, plan.seed, held_out=False)
    if plan.examples is None:
        steps = plan.steps or RECIPE_STEPS
        examples = list(islice(tasks.mixture(), steps * BATCH_EXAMPLES))
    else:
        examples = list(plan.examples)
        epoch = math.ceil(len(examples) / BATCH_EXAMPLES)
        steps = plan.steps or max(min(4 * epoch, 1000), epoch, 150)
    groups = tokenise(models, examples)
    longest = max(group.longest_context for group in groups)

    modes = tuple(m for m in models.content.prompts.modes if any(e.mode == m for e in examples))
    replayed = min(steps + steps // 2, max(len(examples) // 8, 4))
    groups += tokenise(models, replay_examples(tasks, modes, replayed, complete, not plan.examples))

    torch.manual_seed(plan.seed)
    config = models.gate_config(plan.design)
    gate = Gate(config).to(models.content.decoder.device)
    frozen = FrozenStates(models, config, _cache_bytes(models))
    for _ in follow(fit(frozen, gate, groups, steps, plan.seed), steps):
        pass

    weights = {name: tensor.half() for name, tensor in gate.state_dict().items()}
    gate.load_state_dict(weights)  # What follows measures the gate as it will be served.
    gate.to(models.content.decoder.dtype)
    held_out = (
        {} if plan.examples else held_out_exact_match(frozen, gate, plan.seed, min(steps, 100))
    )
    manifest = Manifest(
        gate=config,
        fit=Fit.of(models),
        max_context_tokens=min(max(1 << (longest - 1).bit_length(), 64), models.context.window),
        modes=modes,
        probes=_probes(frozen, gate, rng.sample(examples, min(len(examples), 200))),
        training=TrainingRecord(
            data="file" if plan.examples else "recipe",
            examples=sum(len(group.examples) for group in groups),
            steps=steps,
            seed=plan.seed,
            quantization=models.content.placement.quantization,
            seconds=round(time.monotonic() - started),
            held_out_exact_match=held_out,
        ),
    )
    return save_gate(out, weights, manifest)


def recipe_tasks(models: ModelPair, seed: int, held_out: bool) -> Tasks:
    lexicon = Lexicon(random.Random(seed), whole_words(models.content.tokenizer), held_out)
    limit = min(RECIPE_CONTEXT_TOKENS, models.context.window)
    return Tasks(lexicon, models.content.prompts.modes, models.context.count_tokens, limit)


def held_out_exact_match(
    frozen: FrozenStates, gate: Gate, seed: int, each: int
) -> dict[str, float]:
    """Exact match on `each` examples per family, all from the held-out split."""
    tasks = recipe_tasks(frozen.models, seed, held_out=True)
    items = {family: [tasks.one(family) for _ in range(each)] for family in (*FAMILIES, "injected")}
    scores = _score(frozen, gate, [example for family in items.values() for example in family])
    exact = {family: fmean(scores[e].exact for e in members) for family, members in items.items()}
    exact["overall"] = fmean(exact[family] for family in FAMILIES)
    return {family: round(share, 3) for family, share in exact.items()}


def _probes(frozen: FrozenStates, gate: Gate, sample: list[Example]) -> tuple[Probe, ...]:
    """Short single-turn examples, each with another example's context as its decoy."""
    usable = [example for example in sample if not example.history]
    short = sorted(usable, key=lambda e: len(e.context + e.content + e.target) // 200)[:_PROBES]
    contexts = [example.context for example in reversed(short)] + ["Feed the goldfish."]
    decoys = [replace(e, context=next(c for c in contexts if c != e.context)) for e in short]
    scores = _score(frozen, gate, short + decoys)
    return tuple(
        Probe(
            context=example.context,
            decoy_context=decoy.context,
            content=example.content,
            target=example.target,
            mode=example.mode,
            loss_with_context=scores[example].loss,
            loss_with_decoy_context=scores[decoy].loss,
        )
        for example, decoy in zip(short, decoys, strict=True)
    )


def _score(frozen: FrozenStates, gate: Gate, examples: list[Example]) -> dict[Example, Score]:
    return score(frozen, gate, tokenise(frozen.models, examples))


def _cache_bytes(models: ModelPair) -> int:
    device = models.content.decoder.device
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    return int(psutil.virtual_memory().available) // 2
