"""Runs examples through the engine under each condition."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from service.engine.engine import Engine
from service.errors import TooLong
from service.evaluation.report import Condition
from service.schemas import AblateRequest, Done, GenerateRequest
from service.training.examples import Example

T = TypeVar("T")
_IN_FLIGHT = 8  # Examples; each is up to eight sequences.
_SPARE_TOKENS = 8


@dataclass(frozen=True)
class Outcome:
    """A condition is absent if its prompt does not fit the window, or was not asked for."""

    example: Example
    answers: dict[Condition, str]
    correct: dict[Condition, bool]
    losses: dict[Condition, float]


def in_turn(starts: Iterable[Callable[[], T]], in_flight: int = _IN_FLIGHT) -> Iterator[T]:
    """Drawing from `starts` begins a piece of work, and gives the call that waits for it."""
    pending: deque[Callable[[], T]] = deque()
    for wait in starts:
        pending.append(wait)
        if len(pending) >= in_flight:
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def measure(
    engine: Engine, examples: Sequence[Example], decoys: Sequence[Example] | None
) -> Iterator[Outcome]:
    """Without `decoys`, only the gate's and the prompt's answers."""
    contexts = [decoy.context for decoy in decoys] if decoys else [None] * len(examples)
    return in_turn(_start(engine, *pair) for pair in zip(examples, contexts, strict=True))


def _start(engine: Engine, example: Example, decoy: str | None) -> Callable[[], Outcome]:
    prompts, history = engine.deployment.models.content.prompts, example.history
    length = len(prompts.answer(example.target, example.finished))
    ways: dict[Condition, dict[str, Any]] = {"gate": {"context": example.context}}
    if decoy:
        ways |= {"decoy": {"context": decoy}, "no_context": {}}
    ways["in_prompt"] = {"context": example.context, "context_mode": "prompt"}

    texts, scores = {}, {}
    for condition, way in ways.items():
        fields = {"content": example.content, "template": example.mode == "chat", **way}
        system = example.context if condition == "in_prompt" else ""
        try:
            used = len(prompts.prompt(example.content, example.mode, system, history))
            prompts.check_fits(used, length + 1, "target")
        except TooLong:
            continue
        limit = min(length + _SPARE_TOKENS, prompts.window - used)
        request = GenerateRequest(**fields, temperature=0, max_new_tokens=limit)
        texts[condition] = engine.generate(request, history=history)
        if decoy:
            scores[condition] = engine.score(
                AblateRequest(**fields, target=example.target), history
            )

    def wait() -> Outcome:
        done = {condition: future.result() for condition, future in texts.items()}
        correct = {condition: _is_right(one, example) for condition, one in done.items()}
        losses = {c: -sum(future.result()[:length]) / length for c, future in scores.items()}
        return Outcome(example, {c: one.text for c, one in done.items()}, correct, losses)

    return wait


def _is_right(done: Done, example: Example) -> bool:
    text, target = done.text.strip(), example.target.strip()
    return (
        text == target and done.finish_reason == "stop"
        if example.finished
        else text.startswith(target)
    )
