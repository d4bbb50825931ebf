"""Has the content model write answers, and remembers them for a run that resumes."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from service import notebook
from service.model.prompts import Prompts, Turn
from service.schemas import Done, GenerateRequest
from service.training.examples import Example

Question = tuple[GenerateRequest, tuple[Turn, ...]]
"""A request, and the turns before its content."""
Complete = Callable[[Sequence[Question]], Iterable[Done]]
"""Answers questions in order, with no gate."""


class Teacher:
    def __init__(self, prompts: Prompts, complete: Complete, notes: Path):
        self._prompts, self._complete, self._notes = prompts, complete, notes
        self._known: dict[str, tuple[str, bool]] = notebook.read(notes)

    def answer(
        self, examples: Sequence[Example], limits: Sequence[int], temperature: float = 0
    ) -> list[Example]:
        """Each example with a target of up to its limit, written with its context in the prompt."""
        keys, questions = [], {}
        for number, (example, limit) in enumerate(zip(examples, limits, strict=True)):
            request = GenerateRequest(
                content=example.content,
                context=example.context,
                context_mode="prompt",
                template=example.mode == "chat",
                max_new_tokens=max(min(limit, room_for_answer(self._prompts, example) // 2), 1),
                temperature=temperature,
                seed=number if temperature else None,
            )
            question = request, example.history
            keys.append(hashlib.sha256(repr(question).encode()).hexdigest())
            if keys[-1] not in self._known:
                questions[keys[-1]] = question
        with notebook.appending(self._notes) as append:
            answers = self._complete(list(questions.values())) if questions else []
            for done, key in zip(answers, questions, strict=True):
                self._known[key] = done.text, done.finish_reason == "stop"
                append(key, self._known[key])
        return [
            replace(
                example,
                target=self._known[key][0],
                finished=self._known[key][1],
                teacher="prompted" if example.context else "bare",
            )
            for example, key in zip(examples, keys, strict=True)
        ]

    def fill_in(self, examples: Sequence[Example], limit: int = 96) -> list[Example]:
        """Give a target to the examples that have none."""
        blank = [example for example in examples if not example.target]
        written = iter(self.answer(blank, [limit] * len(blank)))
        return [example if example.target else next(written) for example in examples]


def room_for_answer(prompts: Prompts, example: Example) -> int:
    """Tokens left in the window when the context is in the prompt."""
    prompt = prompts.prompt(example.content, example.mode, example.context, example.history)
    return prompts.window - len(prompt)
