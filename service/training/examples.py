"""Training examples, as text and as tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from service.errors import InvalidInput, SidegateError
from service.model.pair import ModelPair
from service.model.prompts import Mode, Turn

_GROUP_SIZE = 8


@dataclass(frozen=True)
class Example:
    context: str
    content: str
    target: str
    mode: Mode = "chat"
    history: tuple[Turn, ...] = ()
    """The turns before `content`. They are prompt, like the content."""
    replay: bool = False
    """The context is unrelated, so along `target` the gate should match the bare model."""
    source: str = ""
    """A task family, or a file and line."""


@dataclass(frozen=True, eq=False)
class Group:
    """Examples that share a prompt, which is then read once for all of them."""

    prompt: list[int]
    examples: list[Example]
    answers: list[list[int]]
    longest_context: int

    @property
    def replay(self) -> bool:
        return self.examples[0].replay

    @property
    def inputs(self) -> list[list[int]]:
        """The tokens at each example's answer positions."""
        return [[self.prompt[-1], *answer[:-1]] for answer in self.answers]

    @property
    def rows(self) -> int:
        return sum(map(len, self.answers))


def tokenise(models: ModelPair, examples: Iterable[Example]) -> list[Group]:
    """Group examples by prompt. One that does not fit the models is refused by its source."""
    prompts, count_tokens = models.content.prompts, cache(models.context.count_tokens)
    by_prompt: dict[tuple[object, ...], list[Example]] = {}
    for example in examples:
        key = example.content, example.mode, example.history, example.replay
        by_prompt.setdefault(key, []).append(example)

    groups = []
    for shared in by_prompt.values():
        example, answers, lengths = shared[0], [], []
        try:
            prompt = prompts.prompt(example.content, example.mode, history=example.history)
            for example in shared:
                answers.append(prompts.answer(example.target))
                lengths.append(count_tokens(example.context))
                prompts.check_fits(len(prompt), len(answers[-1]), "target")
        except SidegateError as error:
            raise InvalidInput(f"{example.source}: {error}") from error
        for start in range(0, len(shared), _GROUP_SIZE):
            part = slice(start, start + _GROUP_SIZE)
            groups.append(Group(prompt, shared[part], answers[part], max(lengths[part])))
    return groups
