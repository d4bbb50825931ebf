"""The prompt format that training, serving and the baselines share."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, Literal

from jinja2 import TemplateError

from service.errors import InvalidInput, TooLong
from service.model.tokenizer import Tokenizer

Mode = Literal["chat", "raw"]
Turn = tuple[str, str]
"""A role and what it said."""

SYSTEM = "You are a helpful assistant."
"""Without a system turn, templates insert a persona of their own."""
DECOYS = ("Water the ferns on Sunday mornings.", "The ferry leaves the harbour at noon.")
"""Contexts that bear on nothing."""

# Some templates print today's date, which would change every prompt at midnight.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}{{ '' }}"
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>")


class Prompts:
    """Builds the content model's prompts and answers, and knows which tokens end an answer."""

    def __init__(
        self,
        source: Any,
        tokenizer: Tokenizer,
        window: int,
        stops: Iterable[int | list[int] | None],
    ):
        self._source, self._tokenizer, self.window = source, tokenizer, window
        spellings = sorted(tokenizer.controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._mark = f"z{secrets.token_hex(16)}z"
        self._system_role = self._has_system_role()

        ids = [i for stop in stops for i in (stop if isinstance(stop, list) else [stop])]
        ids = [self._end_of_turn(), source.eos_token_id, *ids]
        ids += [tokenizer.vocabulary[s] for s in _END_OF_TEXT if s in tokenizer.controls]
        known = [i for i in ids if i is not None and i < tokenizer.size]
        if not known:
            raise InvalidInput(f"{tokenizer.name} names no end-of-text token.")
        self.end_token: int = known[0]
        self.stop_tokens = frozenset(known)
        pairs = zip(self._frame("a"), self._frame("b"), strict=False)
        self.opening = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        """The tokens that begin every instruction, and every chat prompt too."""

    @property
    def modes(self) -> tuple[Mode, ...]:
        return ("chat", "raw") if self._source.chat_template else ("raw",)

    @property
    def digest(self) -> str:
        """Identifies the tokens that surround a chat prompt's content."""
        tokens = self._chat([("user", "content")], SYSTEM) if "chat" in self.modes else []
        return hashlib.sha256(repr(tokens).encode()).hexdigest()

    def prompt(
        self, content: str, mode: Mode = "chat", system: str = "", history: Sequence[Turn] = ()
    ) -> list[int]:
        """The tokens that precede the answer. `system` replaces the neutral system turn."""
        if mode not in self.modes:
            raise InvalidInput(
                f"{self._tokenizer.name} has no chat template; send `template: false`."
            )
        whole = "".join([system, content, *(text for _, text in history)])
        self._tokenizer.refuse_oversized(whole, self.window, "content")
        if mode == "chat":
            tokens = self._chat([*history, ("user", content)], system or SYSTEM)
        else:
            text = f"{system}\n\n{content}" if system else content
            tokens = self._tokenizer.encode(text, framed=True)
        if not tokens:
            raise InvalidInput("The content is empty, so there is no raw text to continue.")
        return tokens

    def instruction(self, context: str) -> list[int]:
        """The context as the content model reads it, apart from any content."""
        tokens = self._frame(context)
        if len(tokens) > self.window:
            raise TooLong(
                f"The context has {len(tokens)} of the content model's tokens, and that model "
                f"reads at most {self.window}."
            )
        return tokens

    def answer(self, target: str, finished: bool = True) -> list[int]:
        """The target's tokens and, if it is a whole answer, the end-of-turn token."""
        self._tokenizer.refuse_oversized(target, self.window, "target")
        tokens = self._tokenizer.encode(target)
        return [*tokens, self.end_token] if finished or not tokens else tokens

    def raw_continuation(self, content: str, system: str = "") -> tuple[list[int], list[int]]:
        """Raw text as a prompt of its first token, after `system`, and an answer of the rest."""
        self._tokenizer.refuse_oversized(system + content, self.window, "content")
        tokens = self._tokenizer.encode(content, framed=True)
        frame = self._tokenizer.encode("", framed=True)
        if len(tokens) - len(frame) < 2:
            raise InvalidInput("Without a target, the content needs at least two tokens to score.")
        if not system:
            return tokens[:1], tokens[1:]
        first = [] if tokens[:1] == frame[:1] else tokens[:1]
        return self.prompt("", "raw", system) + first, tokens[1:]

    def check_fits(self, prompt: int, answer: int, what: str) -> None:
        if prompt + answer > self.window:
            raise TooLong(
                f"The content ({prompt} tokens) and {what} ({answer}) exceed the content "
                f"model's window of {self.window} tokens."
            )

    def _frame(self, context: str) -> list[int]:
        if "chat" in self.modes:  # Small models heed a user's turn more than a system turn.
            return self._chat([("user", context)], SYSTEM, then_answer=False)
        sink = self._tokenizer.encode("", framed=True)[:1] or [self.end_token]
        return sink + self._tokenizer.encode(context)

    def _chat(self, turns: list[Turn], system: str, then_answer: bool = True) -> list[int]:
        if self._system_role:
            turns = [("system", system), *turns]
        else:
            turns = [(turns[0][0], f"{system}\n\n{turns[0][1]}"), *turns[1:]]
        # Control spellings in the turns hide, as hex, while the template's own get their aliases.
        hidden = [
            (role, self._control.sub(lambda m: m[0].encode().hex().join([self._mark] * 2), text))
            for role, text in turns
        ]
        try:
            text = self._render(hidden, add_generation_prompt=then_answer)
        except TemplateError as error:
            raise InvalidInput(f"The chat template refused the turns: {error}") from error
        text = self._control.sub(lambda match: self._tokenizer.controls[match[0]], text)
        parts = text.split(self._mark)
        parts[1::2] = [bytes.fromhex(part).decode() for part in parts[1::2]]
        return self._tokenizer.encode("".join(parts))

    def _render(self, turns: list[Turn], **options: bool) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        template = _FIXED_DATE + self._source.get_chat_template()
        return self._source.apply_chat_template(
            messages, chat_template=template, tokenize=False, **options
        )

    def _has_system_role(self) -> bool:
        try:
            turns = [("system", self._mark), ("user", "a")]
            return "chat" in self.modes and self._mark in self._render(turns)
        except TemplateError:
            return False

    def _end_of_turn(self) -> int | None:
        if "chat" not in self.modes:
            return None
        text = self._render([("user", "a"), ("assistant", self._mark)])
        match = self._control.search(text.partition(self._mark)[2])
        return self._tokenizer.vocabulary[match[0]] if match else None
