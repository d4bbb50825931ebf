"""Runs the trainer and the evaluation for a command, giving them an engine and showing progress."""

import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from service.cli.shared import note, progress
from service.engine import canary
from service.engine.engine import Engine
from service.evaluation import run as evaluation
from service.evaluation.report import Report
from service.model.pair import ModelPair
from service.schemas import Done
from service.store.gates import Checkpoint
from service.store.manifest import Manifest
from service.training.examples import Example, check
from service.training.recipe.tasks import Tasks
from service.training.run import Plan, Reporter, train
from service.training.teacher import Question, Teacher


def train_with_progress(models: ModelPair, plan: Plan, out: Path) -> Manifest:
    def complete(questions: Sequence[Question]) -> Iterator[Done]:
        with Engine(models) as engine:
            yield from _complete(engine, questions)

    try:
        return train(models, plan, out, complete, Reporter(note, _follow))
    except KeyboardInterrupt:
        note("Interrupted. Repeat the command to resume.")
        raise


def evaluate_with_progress(
    models: ModelPair, checkpoint: Checkpoint, examples: list[Example] | None, limit: int | None
) -> Report:
    tasks = Tasks(models, "test", seed=0)
    with Engine(models) as engine, tempfile.TemporaryDirectory() as scratch:
        canary.check(engine, models, checkpoint)
        engine.activate(checkpoint)
        if examples is None:
            examples, attacked = evaluation.built_in(tasks, checkpoint.manifest, limit)
        else:
            check(models, examples)
            evaluation.check_served(engine, examples)
            teacher = Teacher(
                models.content.prompts, partial(_complete, engine), Path(scratch, "t")
            )
            examples = evaluation.at_most(examples, limit) if limit else examples
            examples = attacked = teacher.fill_in(examples)
        return evaluation.evaluate(engine, examples, attacked, tasks, progress)


def _complete(engine: Engine, questions: Sequence[Question]) -> Iterable[Done]:
    """In waves, so that the batches, and with them the rounding, are the same in every run."""

    def answers() -> Iterator[Done]:
        for start in range(0, len(questions), wave := engine.loop.options.capacity):
            with engine.loop.held():
                futures = [
                    engine.generate(r, history=h) for r, h in questions[start : start + wave]
                ]
            yield from (future.result() for future in futures)

    return progress(answers(), "Writing answers", len(questions))


def _follow(losses: Iterable[float], done: int, steps: int) -> Iterator[float]:
    bar, recent = progress(losses, "Training", steps, done), deque[float](maxlen=25)
    for loss in bar:
        recent.append(loss)
        bar.set_postfix(loss=f"{sum(recent) / len(recent):.3f}", refresh=False)
        yield loss
