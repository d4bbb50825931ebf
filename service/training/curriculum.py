"""Chooses what a run trains on, in which order, and what it is validated on."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, islice

from service.model.kernels.vectors import VNNI
from service.model.pair import ModelPair
from service.model.prompts import Mode
from service.training.examples import Example, Group, check, tokenise
from service.training.recipe import free_text
from service.training.recipe.injection import injected
from service.training.recipe.tasks import FAMILIES, Tasks
from service.training.teacher import Teacher
from service.training.trainer import BATCH_EXAMPLES, Batch, batches

RECIPE_STEPS = 1000
_ROUND_STEPS = 40  # The recipe is shuffled within so many steps, which bounds its cached states.
_REPLAYED, _RULED, _OPEN, INJECTED = 0.08, 0.05, 0.02, 0.15
_MOST_VALIDATED, _MOST_REPLIES = 256, 400


@dataclass(frozen=True)
class Curriculum:
    batches: list[Batch]
    validation: list[Example]
    """Examples of the task itself, which no batch holds unless there are fewer than eight."""
    guards: list[Example]
    """Injected and replayed examples, which count in the validation loss too."""
    pool: Sequence[Example]
    """Where decoys come from."""
    modes: tuple[Mode, ...]


def from_recipe(models: ModelPair, teacher: Teacher, steps: int | None, seed: int) -> Curriculum:
    tasks, held_out = (Tasks(models, split, seed) for split in ("train", "validation"))
    steps, rng, blocks = steps or RECIPE_STEPS, tasks.lexicon.rng, tasks.mixture()
    size, rounds = min(steps, _ROUND_STEPS) * BATCH_EXAMPLES, math.ceil(steps / _ROUND_STEPS)

    def share(part: float) -> int:
        return math.ceil(part * size)

    def exact_tasks() -> list[Example]:
        examples: list[Example] = []
        while len(examples) < share(1 - _REPLAYED - _RULED - _OPEN):
            examples += next(blocks)
        return examples

    exact = [exact_tasks() for _ in range(rounds)]
    wanted = share(_REPLAYED) * math.ceil(rounds / 3)
    replies = free_text.bare_replies(tasks, teacher, tasks.modes, wanted, exact[0])
    passages = [reply.content + reply.target for reply in replies if reply.family == "prose"]
    opened = free_text.open_instructions(tasks, teacher, share(_OPEN) * rounds, passages)
    unused = cycle(replies)

    def each_round() -> Iterator[list[Group]]:
        for number in count():
            own = exact[number % rounds] + opened[number % rounds :: rounds]
            own += free_text.replay(tasks, list(islice(unused, share(_REPLAYED))))
            own += free_text.ruled(tasks, rng.sample(replies, len(replies)), share(_RULED))
            yield tokenise(models, own)

    each = min(math.ceil(steps / 20), 20)
    validation = [e for family in FAMILIES for e in held_out.sample(family, each)]
    guards = _guards(held_out, teacher, tasks.modes, validation)
    plan = list(islice(batches(each_round(), rng), steps))
    return Curriculum(plan, validation, guards, validation, tasks.modes)


def from_examples(
    models: ModelPair,
    teacher: Teacher,
    examples: Sequence[Example],
    steps: int | None,
    seed: int,
    injection: bool,
) -> Curriculum:
    check(models, examples)
    tasks, held_out = (Tasks(models, split, seed) for split in ("train", "validation"))
    modes = tuple(mode for mode in tasks.modes if any(e.mode == mode for e in examples))
    rng = tasks.lexicon.rng
    training, validation = _split(examples, rng)
    added = _REPLAYED + INJECTED * injection
    epoch = math.ceil(len(training) * (1 + added) / BATCH_EXAMPLES)
    steps = steps or max(min(usual_epochs(models) * epoch, 1000), epoch, 120)
    if steps < epoch:  # Rows that no step would reach need no teacher.
        training = rng.sample(training, min(len(training), steps * BATCH_EXAMPLES))
    labelled = teacher.fill_in([*training, *validation])
    training, validation = labelled[: len(training)], labelled[len(training) :]

    own, replayed = tokenise(models, training), math.ceil(_REPLAYED * len(training))
    wanted = min(replayed * math.ceil(steps / epoch / 2), _MOST_REPLIES)
    unused = cycle(free_text.bare_replies(tasks, teacher, modes, wanted, training))

    def each_round() -> Iterator[list[Group]]:
        while True:
            extra = free_text.replay(tasks, list(islice(unused, replayed)))
            attacked = rng.sample(training, math.ceil(INJECTED * len(training)) * injection)
            extra += injected(tasks.lexicon, attacked, training)
            yield own + tokenise(models, extra, skip_long=True)

    guards = _guards(held_out, teacher, modes, validation, injection)
    plan = list(islice(batches(each_round(), rng), steps))
    return Curriculum(plan, validation, guards, labelled, modes)


def usual_epochs(models: ModelPair) -> int:
    """Without VNNI a CPU's products take several times as long."""
    return 2 if VNNI or models.content.decoder.device.type == "cuda" else 1


def _split(examples: Sequence[Example], rng: random.Random) -> tuple[list[Example], list[Example]]:
    """Rows with one context and one content stay on the same side."""
    keys = list(dict.fromkeys((example.context, example.content) for example in examples))
    if len(keys) < 8:
        return list(examples), list(examples)[:_MOST_VALIDATED]
    size = min(max(len(keys) // 10, min(len(keys) // 4, 12)), _MOST_VALIDATED)
    held = set(rng.sample(keys, size))
    validation = list(dict.fromkeys(e for e in examples if (e.context, e.content) in held))
    training = [e for e in examples if (e.context, e.content) not in held]
    return training, validation[:_MOST_VALIDATED]


def _guards(
    tasks: Tasks,
    teacher: Teacher,
    modes: Sequence[Mode],
    validation: list[Example],
    injection: bool = True,
) -> list[Example]:
    replies = free_text.bare_replies(tasks, teacher, modes, math.ceil(len(validation) / 10), [])
    attacked = injected(tasks.lexicon, validation[::4] * injection, validation)
    return free_text.replay(tasks, replies) + [replace(e, family="injected") for e in attacked]
