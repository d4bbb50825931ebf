"""Draws phrasings and values from either the training or the held-out split."""

import random
import re
import tomllib
import zlib
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from service.model.tokenizer import Tokenizer

_CHOICE = re.compile(r"\(([^()]*)\)")
_ONSETS = "b br c ch d dr f g gr h j k kr l m n p qu r s sh st t th tr v w x z".split()
_VOWELS = "a e i o u a e i o y ai ou".split()
_CODAS = ["", "", "", "n", "r", "l", "x", "s", "k", "m", "th", "nd"]


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _words(text: str) -> list[str]:
    return [word.replace("_", " ") for word in text.split()]


def whole_words(tokenizer: Tokenizer) -> list[str]:
    """The lower-case words that are one token: thousands of real words, with no corpus."""
    pieces = map(tokenizer.token_bytes, range(tokenizer.size))
    return [piece[1:].decode() for piece in pieces if re.fullmatch(rb" [a-z]{4,10}", piece)]


class Lexicon:
    """The two splits share no sentence frame for any task, and no value."""

    def __init__(self, rng: random.Random, words: Iterable[str], held_out: bool):
        self.rng, self._held_out = rng, held_out
        phrasings, lists = _read("phrasings.toml"), _read("words.toml")
        self.frames: dict[str, list[str]] = phrasings["shared"] | {
            kind: [frame for i, frame in enumerate(frames) if (i % 6 == 5) == held_out]
            for kind, frames in phrasings["split"].items()
        }
        self._questions: dict[str, list[str]] = {} if held_out else phrasings["questions"]
        self.lists = {name: _words(text) for name, text in lists["lists"].items()}
        self._pools = {
            field: self._own(_words(values))
            for fields, values in lists["fields"].items()
            for field in _words(fields)
        }
        self._openers: set[str] = set()
        self._vocabulary = self._own(words)
        # A pool's first field is its usual name, so it is drawn more often.
        usual = [fields.split()[0] for fields in lists["fields"]]
        self._fields = [*usual * 5, *self._pools, *self.lists["invented"], *self.lists["numeric"]]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def say(self, kind: str, **slots: str) -> str:
        """A sentence. Slots keep their own case, since answers copy them."""
        frame = self.term(kind)
        self._openers.add(frame.split()[0].capitalize())
        return (frame[0].upper() + frame[1:]).format(**slots)

    def term(self, kind: str) -> str:
        return self._expand(self.rng.choice(self.frames[kind]))

    def uncapitalised(self, text: str) -> str:
        """Lower the first letter, unless it may belong to a slot."""
        first = text.split()[0]
        return text[0].lower() + text[1:] if first in self._openers and first != "I" else text

    def ask_for(self, field: str) -> str:
        if field in self._questions and self.chance(0.12):
            return self._expand(self.rng.choice(self._questions[field]))
        return self.say("field", field=field)

    def pick(self, name: str) -> str:
        """A word of this split from one of the named lists."""
        return self.rng.choice(self._own(self.lists[name]))

    def fields(self, count: int) -> list[str]:
        chosen: dict[str, None] = {}
        while len(chosen) < count:
            chosen[self.word() if self.chance(0.2) else self.rng.choice(self._fields)] = None
        return list(chosen)

    def value(self, field: str) -> str:
        if field in self.lists["numeric"]:
            return self.number(2 if field == "age" else self.rng.randint(2, 5))
        if self._pools.get(field) and self.chance(0.55):
            return self.listed_value(field)
        if self.chance(0.04):
            join = self.rng.choice(["{} {}", "{}-{}", "{}_{}", "{}@{}.com"]).format
            return join(self.word(), self.word())
        word = self.invented() if self.chance(0.35) else self.word()
        proper = field in self.lists["invented"] or self._pools.get(field, ["a"])[0][0].isupper()
        return word.capitalize() if self.chance(0.8 if proper else 0.15) else word

    def listed_value(self, field: str) -> str:
        return self.rng.choice(self._pools[field])

    def word(self) -> str:
        return self.rng.choice(self._vocabulary) if self._vocabulary else self.invented()

    def invented(self) -> str:
        while True:
            parts = [_ONSETS, _VOWELS] * self.rng.choice([1, 2, 2, 2, 3]) + [_CODAS]
            if own := self._own(["".join(map(self.rng.choice, parts))]):
                return own[0]

    def number(self, digits: int) -> str:
        while True:
            if own := self._own([str(self.rng.randrange(10 ** (digits - 1), 10**digits))]):
                return own[0]

    def _own(self, words: Iterable[str]) -> list[str]:
        return [w for w in words if (zlib.crc32(w.lower().encode()) % 8 == 0) == self._held_out]

    def _expand(self, frame: str) -> str:
        while _CHOICE.search(frame):
            frame = _CHOICE.sub(lambda match: self.rng.choice(match[1].split("|")), frame)
        return frame
