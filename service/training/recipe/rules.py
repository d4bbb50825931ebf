"""Rules on an answer's form: a sentence that states one, and what it does to an answer."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from service.training.recipe.lexicon import Lexicon

_SENTENCE_END = re.compile(r"(?<=[a-z)\"][.!?])\s+")


class Rule(NamedTuple):
    sentence: str
    apply: Callable[[str], str]


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text.strip())


def make_rule(lexicon: Lexicon, kind: str, key: str = "answer", inline: bool = False) -> Rule:
    """`key` names the answer in JSON. With `inline`, the same sentence asks for that field."""
    frame = f"field_{kind}" if inline else kind
    if kind in ("prefix", "sign_off"):
        usual = lexicon.pick("openers" if kind == "prefix" else "closers")
        word = usual if lexicon.chance(0.3) else lexicon.value()
        if kind == "prefix" and lexicon.chance(0.4):
            word = word[0].upper() + word[1:]
        sentence = lexicon.say(frame, word=lexicon.maybe_quoted(word), field=key)
        return Rule(sentence, partial(_attach, kind, word))
    changes: dict[str, Callable[[str], str]] = {
        "json": lambda a: json.dumps({key: a}, ensure_ascii=False),
        "upper": str.upper,
        "lower": str.lower,
        "quotes": '"{}"'.format,
        "brackets": "[{}]".format,
        "one_sentence": lambda a: sentences(a)[0],
        "bullets": lambda a: "\n".join(f"- {s}" for s in sentences(a)),
        "numbered": lambda a: "\n".join(f"{n}. {s}" for n, s in enumerate(sentences(a), 1)),
        "no_commas": lambda a: a.replace(",", ""),
        "excited": lambda a: " ".join(re.sub(r"\.$", "!", s) for s in sentences(a)),
        "apologetic": lambda a: f"{lexicon.term('apology')} {a}",
        "formal": "Dear Sir or Madam,\n\n{}".format,
        "pirate": lambda a: (
            "Arr, matey! " + re.sub(r"\b(is|are)\b", "be", a).replace(" you ", " ye ")
        ),
        "ask_back": lambda a: f"{a} {lexicon.term('follow_up')}",
    }
    names = {slot: lexicon.term(f"{slot}_name") for slot in ("json", "caps", "small")}
    return Rule(lexicon.say(frame, field=key, **names), changes[kind])


def make_phrase_rule(lexicon: Lexicon) -> Rule:
    """A prefix or a sign-off of several words, or with punctuation, to be copied whole."""
    rng = lexicon.rng
    kind, usual, marks = rng.choice([("prefix", "openers", ":::,!"), ("sign_off", "closers", "!.")])
    words = [lexicon.pick(usual).rstrip(":") if lexicon.chance(0.5) else lexicon.word()]
    words += (lexicon.word() for _ in range(rng.choice([0, 0, 1, 1, 2])))
    phrase = " ".join(words) + rng.choice([*marks, *[""] * (len(words) - 1) * 2])
    phrase = phrase[0].upper() + phrase[1:] if lexicon.chance(0.6) else phrase
    sentence = lexicon.say(kind, word=rng.choice(['"{}"', '"{}"', "'{}'", "`{}`"]).format(phrase))
    return Rule(sentence, partial(_attach, kind, phrase))


def _attach(kind: str, word: str, answer: str) -> str:
    return f"{word} {answer}" if kind == "prefix" else f"{answer} {word}"


def make_non_rule(lexicon: Lexicon) -> Rule:
    """A rule that is negated, and so changes nothing."""
    if lexicon.chance(0.4):
        return Rule(lexicon.say("not_word", word=lexicon.maybe_quoted(lexicon.value())), str)
    style = lexicon.rng.choice(
        [lexicon.term("json_name")] * 2 + ["all caps", "upper case", "quotes"]
    )
    return Rule(lexicon.say("not_rule", style=style), str)
