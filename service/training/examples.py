"""Training examples, as text and as tokens."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal

from service.errors import InvalidInput, SidegateError, TooLong
from service.model.pair import ModelPair
from service.model.prompts import Mode, Turn

_GROUP_SIZE = 8
_SHOWN_PROBLEMS = 10


@dataclass(frozen=True)
class Example:
    context: str
    content: str
    target: str
    """Empty in a row without a label, until the teacher has written one."""
    mode: Mode = "chat"
    history: tuple[Turn, ...] = ()
    """The turns before `content`. They are prompt, like the content."""
    teacher: Literal["bare", "prompted"] | None = None
    """Along the target, match the content model alone, or with the context in its prompt."""
    finished: bool = True
    """False if the target is only the start of an answer."""
    family: str = ""
    source: str = ""
    """A file and line."""


@dataclass(frozen=True, eq=False)
class Group:
    """Examples that share a prompt, which is then read once for all of them."""

    prompt: list[int]
    examples: list[Example]
    answers: list[list[int]]
    longest_context: int

    @property
    def inputs(self) -> list[list[int]]:
        """The tokens at each example's answer positions."""
        return [[self.prompt[-1], *answer[:-1]] for answer in self.answers]

    @property
    def rows(self) -> int:
        return sum(map(len, self.answers))


def refuse(problems: list[str]) -> None:
    """Raise one error that lists the first of these rows' problems, if there are any."""
    if more := problems[_SHOWN_PROBLEMS:]:
        problems = [*problems[:_SHOWN_PROBLEMS], f"and {len(more)} more rows"]
    if problems:
        raise InvalidInput("\n".join(problems))


def check(models: ModelPair, examples: Iterable[Example]) -> None:
    """Refuse, by their sources, the examples that do not fit the models."""
    prompts, context_length, problems = models.content.prompts, _measure(models), []
    for example in examples:
        try:
            context_length(example.context)
            system = "" if example.target else example.context  # The teacher must read both.
            prompt = prompts.prompt(example.content, example.mode, system, example.history)
            prompts.check_fits(len(prompt), len(prompts.answer(example.target)), "target")
        except SidegateError as error:
            problems.append(f"{example.source}: {error}")
    refuse(problems)


def tokenise(
    models: ModelPair, examples: Iterable[Example], skip_long: bool = False
) -> list[Group]:
    """Group examples by prompt. `skip_long` leaves out those that exceed the window."""
    prompts, context_length = models.content.prompts, _measure(models)
    by_prompt: dict[tuple[str, Mode, tuple[Turn, ...]], list[Example]] = {}
    for example in examples:
        by_prompt.setdefault((example.content, example.mode, example.history), []).append(example)

    groups = []
    for (content, mode, history), shared in by_prompt.items():
        with suppress(*[TooLong] * skip_long):
            prompt = prompts.prompt(content, mode, history=history)
            for start in range(0, len(shared), _GROUP_SIZE):
                part = shared[start : start + _GROUP_SIZE]
                answers = [prompts.answer(e.target, e.finished) for e in part]
                prompts.check_fits(len(prompt), max(map(len, answers)), "target")
                longest = max(context_length(example.context) for example in part)
                groups.append(Group(prompt, part, answers, longest))
    return groups


def _measure(models: ModelPair) -> Callable[[str], int]:
    @cache
    def context_length(text: str) -> int:
        count = models.context.count_tokens(text)
        models.content.prompts.instruction(text)
        return count

    return context_length
