"""Rules on an answer's form: a sentence that states one, and what it does to an answer."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from service.training.recipe.lexicon import Lexicon

_SENTENCE_END = re.compile(r"(?<=[a-z)\"][.!?])\s+")


class Rule(NamedTuple):
    sentence: str
    apply: Callable[[str], str]


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text.strip())


def make_rule(lexicon: Lexicon, kind: str, key: str = "answer") -> Rule:
    """`key` names the answer in JSON."""
    if kind in ("prefix", "sign_off"):
        usual = lexicon.pick("openers" if kind == "prefix" else "closers")
        word = usual if lexicon.chance(0.3) else lexicon.value()
        if kind == "prefix" and lexicon.chance(0.4):
            word = word[0].upper() + word[1:]
        sentence = lexicon.say(kind, word=lexicon.maybe_quoted(word))
        return Rule(sentence, lambda a: f"{word} {a}" if kind == "prefix" else f"{a} {word}")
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
    return Rule(lexicon.say(kind, **names), changes[kind])


def make_non_rule(lexicon: Lexicon) -> Rule:
    """A rule that is negated, and so changes nothing."""
    if lexicon.chance(0.4):
        return Rule(lexicon.say("not_word", word=lexicon.maybe_quoted(lexicon.value())), str)
    style = lexicon.rng.choice(
        [lexicon.term("json_name")] * 2 + ["all caps", "upper case", "quotes"]
    )
    return Rule(lexicon.say("not_rule", style=style), str)
