"""One training run, from examples or the built-in recipe to a saved gate."""

import hashlib
import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import torch

from service.errors import SidegateError
from service.machine import available_memory
from service.model.gate import Gate
from service.model.pair import ModelPair
from service.options import Design
from service.store.gates import Checkpoint, check_destination, save_gate
from service.store.manifest import Fit, Manifest, TrainingRecord
from service.training.cache import StateCache
from service.training.curriculum import Curriculum, from_examples, from_recipe, usual_epochs
from service.training.examples import Example
from service.training.frozen import FrozenStates
from service.training.teacher import Complete, Teacher
from service.training.trainer import Trainer
from service.training.validation import Validator
from service.training.workspace import Workspace, workspace

_CHECKS = 6
_SAVE_SECONDS = 15
_USUAL_DISK_BYTES = 16 << 30


@dataclass(frozen=True)
class Plan:
    examples: Sequence[Example] | None = None
    """None trains on the built-in recipe."""
    design: Design = "deep"
    steps: int | None = None
    seed: int = 0
    injection: bool = True
    """Add copies of the examples whose content holds a conflicting instruction."""
    cache_memory: int | None = None
    cache_disk: int | None = None
    start: Checkpoint | None = None
    """A gate to train further, in place of a new one of `design`."""


@dataclass(frozen=True)
class Reporter:
    note: Callable[[str], None] = lambda _: None
    follow: Callable[[Iterable[float], int, int], Iterable[float]] = lambda losses, *_: losses
    """Wraps the steps' losses, given how many steps are done and how many there are in all."""


def train(
    models: ModelPair, plan: Plan, out: Path, complete: Complete, reporter: Reporter | None = None
) -> Manifest:
    """Train a gate and save it in `out`. The same call resumes one that was interrupted."""
    check_destination(out)
    if plan.start:
        plan.start.require_fit(models)
    with workspace(out, _identify(models, plan)) as space:
        started, reporter = time.monotonic(), reporter or Reporter()
        teacher = Teacher(models.content.prompts, complete, space.notebook)
        if plan.examples is None:
            curriculum = from_recipe(models, teacher, plan.steps, plan.seed)
        else:
            options = plan.steps, plan.seed, plan.injection
            curriculum = from_examples(models, teacher, plan.examples, *options)

        torch.manual_seed(plan.seed)
        gate = _first_gate(models, plan).to(models.content.decoder.device)
        frozen = FrozenStates(models, gate.config, _cache(models, plan, space))
        validator = Validator(frozen, curriculum, _CHECKS)
        trainer = Trainer(frozen, gate, curriculum.batches, plan.seed)
        seconds = _fit(trainer, validator, space, reporter, started)
        validation, probes = validator.conclude(gate)
        manifest = Manifest(
            gate=gate.config,
            fit=Fit.of(models),
            max_context_tokens=_context_limit(models, curriculum),
            modes=curriculum.modes,
            probes=probes,
            training=TrainingRecord(
                data="recipe" if plan.examples is None else "file",
                examples=len({e for b in curriculum.batches for g in b for e in g.examples}),
                steps=trainer.done,
                seed=plan.seed,
                quantization=models.content.placement.quantization,
                started_from=plan.start.manifest.weights_sha256 if plan.start else None,
                seconds=round(seconds),
                validation=validation,
            ),
        )
        folder = out if validation.beats_decoy else _aside(out)
        manifest = save_gate(folder, validator.weights, manifest)
    if not validation.beats_decoy:
        raise SidegateError(
            "Training failed: the gate is no better than its decoy control. On "
            f"{validation.examples} validation examples its loss is {validation.loss:.3f} with the "
            f"right context and {validation.loss_with_decoy_context:.3f} with another. Check that "
            "the targets depend on the contexts, or train for more steps. The gate was set aside "
            f"in {folder}.",
            code="gate_failed",
        )
    return manifest


def _first_gate(models: ModelPair, plan: Plan) -> Gate:
    if not plan.start:
        return Gate(models.gate_config(plan.design))
    gate = Gate(plan.start.gate.config)
    gate.load_state_dict(plan.start.gate.state_dict())
    return gate


def _fit(
    trainer: Trainer, validator: Validator, space: Workspace, reporter: Reporter, started: float
) -> float:
    """Take the remaining steps. Returns the seconds spent, earlier attempts included."""
    steps = trainer.total
    if state := space.load():
        trainer.load_state_dict(state["trainer"])
        validator.best, started = state["best"], started - state["seconds"]
        reporter.note(f"Resuming from step {trainer.done} of {steps}, saved in {space.folder}")
    checks, saved = {-(-steps * n // _CHECKS) for n in range(1, _CHECKS + 1)}, time.monotonic()
    for _ in reporter.follow(trainer.steps(), trainer.done, steps):
        if trainer.done in checks:
            loss = validator.check(trainer.gate, trainer.done)
            best = ", the best so far" * (validator.best["step"] == trainer.done)
            reporter.note(f"Step {trainer.done}: validation loss {loss:.4f}{best}")
        if trainer.done in checks or time.monotonic() > saved + _SAVE_SECONDS:
            seconds = (saved := time.monotonic()) - started
            space.save(
                {"trainer": trainer.state_dict(), "best": validator.best, "seconds": seconds}
            )
    return time.monotonic() - started


def _identify(models: ModelPair, plan: Plan) -> str:
    """A digest of all that decides the result. Where the data's file lies does not."""
    first = plan.start.manifest.weights_sha256 if plan.start else plan.design
    options = first, plan.steps, usual_epochs(models), plan.seed, plan.injection
    digest = hashlib.sha256(repr((Fit.of(models), models.content.placement, options)).encode())
    for example in plan.examples or ():
        digest.update(repr(astuple(replace(example, source=""))).encode())
    return digest.hexdigest()


def _cache(models: ModelPair, plan: Plan, space: Workspace) -> StateCache:
    memory, disk, device = plan.cache_memory, plan.cache_disk, models.content.decoder.device
    if memory is None:
        on_gpu = device.type == "cuda"
        memory = (torch.cuda.mem_get_info(device)[0] if on_gpu else available_memory()) // 3
    if disk is None:
        disk = min(shutil.disk_usage(space.folder).free // 2, _USUAL_DISK_BYTES)
    return StateCache(memory, disk, space.cache)


def _context_limit(models: ModelPair, curriculum: Curriculum) -> int:
    longest = max(group.longest_context for batch in curriculum.batches for group in batch)
    longest = max(longest, *(models.context.count_tokens(e.context) for e in curriculum.validation))
    return min(max(1 << (longest - 1).bit_length(), 64), models.context.window)


def _aside(out: Path) -> Path:
    out = out.resolve()
    names = (f"{out.name}.failed{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(folder for name in names if not (folder := out.with_name(name)).exists())
