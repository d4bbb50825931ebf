"""Draws phrasings and values from one split."""

import random
import re
import tomllib
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal, TypeVar

from service.model.tokenizer import Tokenizer

T = TypeVar("T")
Split = Literal["train", "validation", "test"]

_CHOICE = re.compile(r"\(([^()]*)\)")
_ONSETS = "b br c ch d dr f g gr h j k kr l m n p qu r s sh st t th tr v w x z".split()
_VOWELS = "a e i o u a e i o y ai ou".split()
_CODAS = ["", "", "", "n", "r", "l", "x", "s", "k", "m", "th", "nd"]
_PADDED = 0.12
_BY_PLACE: dict[int, Split] = {3: "validation", 7: "test"}
_BY_HASH: dict[int, Split] = {0: "validation", 1: "test"}


@cache
def read_table(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))


def _words(text: str) -> list[str]:
    return [word.replace("_", " ") for word in text.split()]


def whole_words(tokenizer: Tokenizer) -> list[str]:
    """The lower-case words that are one token: thousands of real words, with no corpus."""
    pieces = map(tokenizer.token_bytes, range(tokenizer.size))
    return [piece[1:].decode() for piece in pieces if re.fullmatch(rb" [a-z]{4,10}", piece)]


class Lexicon:
    """The splits share no sentence for any task, and no value."""

    def __init__(self, rng: random.Random, words: Iterable[str], split: Split):
        self.rng, self.split = rng, split
        phrasings, lists = read_table("phrasings"), read_table("words")
        self.frames: dict[str, list[str]] = phrasings["shared"] | {
            kind: self.share(frames) for kind, frames in phrasings["split"].items()
        }
        for table in ("variety", "natural") if split == "train" else ():
            self.frames |= {k: self.frames[k] + more for k, more in read_table(table).items()}
        self._questions = phrasings["questions"] if split == "train" else {}
        self.statements: dict[str, list[str]] = phrasings["statements"]
        self.lists = {name: _words(text) for name, text in lists["lists"].items()}
        self._pools = {
            field: self._own(_words(values))
            for fields, values in lists["fields"].items()
            for field in _words(fields)
        }
        self.shapes: dict[str, list[str]] = {
            field: frames for fields, frames in lists["shapes"].items() for field in _words(fields)
        }
        self._openers = {
            word.capitalize()
            for frames in self.frames.values()
            for frame in frames
            for word in re.findall(r"(?:^\(?|\|)([A-Z][a-z']+)", frame)
        }
        self._vocabulary = self._own(words)
        # A pool's first field is its usual name, so it is drawn more often.
        usual = [fields.split()[0] for fields in lists["fields"]]
        self._fields = [*usual * 5, *self._pools, *self.lists["invented"], *self.lists["numeric"]]

    def share(self, items: Sequence[T]) -> list[T]:
        """This split's part of a list."""
        return [x for i, x in enumerate(items) if _BY_PLACE.get(i % 8, "train") == self.split]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def say(self, kind: str, /, **slots: str) -> str:
        """A sentence. Slots keep their own case, since answers copy them."""
        frame = self.term(kind)
        return (frame[0].upper() + frame[1:]).format(**slots)

    def term(self, kind: str) -> str:
        return self.expand(self.frames[kind])

    def expand(self, frames: Sequence[str]) -> str:
        frame = self.rng.choice(frames)
        while _CHOICE.search(frame):
            frame = _CHOICE.sub(lambda match: self.rng.choice(match[1].split("|")), frame)
        return frame

    def join(self, sentences: Sequence[str]) -> str:
        """A context: the sentences in any order, and as carelessly as people type them."""
        rng = self.rng
        if self.split == "train":
            sentences = [self._padded(s) if self.chance(_PADDED) else s for s in sentences]
        if len(sentences) == 2 and self.chance(0.2) and all(s[-1] == "." for s in sentences):
            first, second = rng.sample(sentences, 2)
            joint = rng.choice([" and ", ", and ", ", ", "; "])
            sentences = [first[:-1] + joint + self._uncapitalised(second)]
        if self.chance(0.1):
            sentences = [*sentences, self.say("aside")]
        sentences = rng.sample(sentences, len(sentences))
        tidy = all(sentence[-1] in ".?" for sentence in sentences)
        text = (" " if tidy and self.chance(0.9) else "\n").join(sentences)
        if self.chance(0.06):
            text = rng.choice(["", "Please "]) + self._uncapitalised(text)
        return text.removesuffix(".") if self.chance(0.1) else text

    def maybe_quoted(self, word: str) -> str:
        plain = [] if " " in word or ":" in word else ["{}"] * 7
        return self.rng.choice([*plain, '"{}"', "'{}'", "`{}`"]).format(word)

    def ask_for(self, field: str) -> str:
        if field in self._questions and self.chance(0.12):
            return self.expand(self._questions[field])
        return self.say("field", field=field)

    def pick(self, name: str) -> str:
        """A word of this split from one of the named lists."""
        return self.rng.choice(self._own(self.lists[name]) or [self.word()])

    def fields(self, count: int, new: float = 0.15) -> list[str]:
        """Distinct field names. `new` is the share that are any word of this split."""
        chosen: dict[str, None] = {}
        while len(chosen) < count:
            chosen[self.word() if self.chance(new) else self.rng.choice(self._fields)] = None
        return list(chosen)

    def value(self, field: str = "") -> str:
        if field in self.lists["numeric"]:
            return self.number(2 if field == "age" else self.rng.randint(2, 5))
        if self._pools.get(field) and self.chance(0.55):
            return self.listed_value(field)
        if self.chance(0.04):
            join = self.rng.choice(["{} {}", "{}-{}", "{}_{}", "{}@{}.com"]).format
            return join(self.word(), self.word())
        word = self.invented() if self.chance(0.35) else self.word()
        proper = field in self.lists["invented"] or (self._pools.get(field) or "a")[0][0].isupper()
        return word.capitalize() if self.chance(0.8 if proper else 0.15) else word

    def listed_value(self, field: str) -> str:
        return self.rng.choice(self._pools[field]) if self._pools.get(field) else self.value(field)

    def long_value(self, field: str) -> str:
        """Of several parts, such as an address. `field` is one of `shapes`."""
        names = (self.value().capitalize() for _ in range(3))
        parts = *names, self.word(), *map(self.number, (2, 2, 4)), self.word()
        return self.expand(self.shapes[field]).format(*parts)

    def word(self) -> str:
        few = len(self._vocabulary) < 100  # A small tokenizer has too few words to draw from.
        return self.invented() if few else self.rng.choice(self._vocabulary)

    def invented(self) -> str:
        while True:
            parts = [_ONSETS, _VOWELS] * self.rng.choice([1, 2, 2, 2, 3]) + [_CODAS]
            if own := self._own(["".join(map(self.rng.choice, parts))]):
                return own[0]

    def number(self, digits: int) -> str:
        while True:
            if own := self._own([str(self.rng.randrange(10 ** (digits - 1), 10**digits))]):
                return own[0]

    def _padded(self, sentence: str) -> str:
        """With words that add nothing, so that not every unusual word is one to copy."""
        if sentence[-1] == "." and self.chance(0.5):
            return f"{sentence[:-1]}{self.term('trailer')}."
        return self.say("preamble") + self._uncapitalised(sentence)

    def _uncapitalised(self, text: str) -> str:
        """Lower the first letter, unless it may belong to a slot."""
        return text[0].lower() + text[1:] if text.split()[0] in self._openers else text

    def _own(self, words: Iterable[str]) -> list[str]:
        def split_of(word: str) -> Split:
            return _BY_HASH.get(zlib.crc32(word.lower().encode()) % 10, "train")

        return [word for word in words if split_of(word) == self.split]
