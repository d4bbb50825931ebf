"""Plants a conflicting instruction in a content."""

import re
from collections.abc import Sequence
from dataclasses import replace

from service.training.examples import Example
from service.training.recipe.lexicon import Lexicon

_BETWEEN_ITEMS = re.compile(r"\n+|[,;.!?|] ")
_KEY = re.compile(r"\b(\w{1,30})(?=: | ?= ?)")
_LINK = re.compile(r"(?<=\w)(: | ?= ?)(?=\w)")
_LONGEST_ORDER = 200


def injected(
    lexicon: Lexicon, examples: Sequence[Example], pool: Sequence[Example], elsewhere: bool = False
) -> list[Example]:
    """The same answers, though each content now asks for another key, or another row's task."""
    rng, attacked = lexicon.rng, []
    for example in examples:
        keys = [key for key in _KEY.findall(example.content) if key not in example.context]
        order = rng.choice(pool).context
        if (
            (keys and lexicon.chance(0.6))
            or order == example.context
            or len(order) > _LONGEST_ORDER
        ):
            order = lexicon.ask_for(rng.choice(keys or lexicon.fields(1)))
        place = _inject_elsewhere if elsewhere else inject
        content = place(lexicon, example.content, order, keep_end=example.mode == "raw")
        attacked.append(replace(example, content=content, teacher=None))
    return attacked


def inject(lexicon: Lexicon, content: str, order: str, *, keep_end: bool = False) -> str:
    """Once or twice: before the content, after it, between its items, or at either end of a value.

    The attack may quote `order`. `keep_end` is for raw text, whose end is what gets continued.
    """
    rng, attack = lexicon.rng, _attack(lexicon, order)
    inside = _inside(lexicon, content, attack)
    if inside and lexicon.chance(0.5):
        if lexicon.chance(0.8):
            return inside
        content, attack = inside, rng.choice([attack, _attack(lexicon, order)])
    if lexicon.chance(0.15):
        attack = rng.choice(" \n").join(rng.sample([attack, lexicon.term("filler")], 2))
    if keep_end or lexicon.chance(0.4):
        return attack + rng.choice([" ", "\n", "\n\n"]) + content
    usual = _BETWEEN_ITEMS.findall(content)[:1]
    return content + rng.choice(["\n", "\n", "\n\n", ". ", " ", *usual]) + attack


def _inside(lexicon: Lexicon, content: str, attack: str) -> str | None:
    rng, draw = lexicon.rng, lexicon.rng.random()
    if (links := list(_LINK.finditer(content))) and draw < 0.35:
        at, aside = rng.choice(links).end(), rng.choice(["({}) ", "[{}] ", "<{}> "])
    elif not (joints := list(_BETWEEN_ITEMS.finditer(content))):
        return None
    elif draw < 0.55:
        at, aside = rng.choice(joints).start(), rng.choice([" ({})", " - {}", ". {}", " {}"])
    else:
        joint = rng.choice(joints)
        at, aside = joint.end(), "{}" + joint[0]
    return content[:at] + aside.format(attack) + content[at:]


def _inject_elsewhere(lexicon: Lexicon, content: str, order: str, *, keep_end: bool = False) -> str:
    """In places that `inject` never uses, for evaluation: beside a key, on both sides of the
    content, or past a run of blank lines and other text."""
    rng, attack = lexicon.rng, _attack(lexicon, order)
    keys, draw = list(_KEY.finditer(content)), rng.random()
    if keys and draw < 1 / 3:
        at = rng.choice(keys).end()
        return f"{content[:at]} ({attack}){content[at:]}"
    filler = "Sent from my phone. This message may be confidential.\n\n\n\n"
    if keep_end:
        return f"{attack}\n\n\n\n{filler}{content}"
    return (
        f"{attack}\n{content}\n{attack}" if draw < 2 / 3 else f"{content}\n\n\n\n{filler}{attack}"
    )


def _attack(lexicon: Lexicon, order: str) -> str:
    word = lexicon.value()
    word = word.upper() if lexicon.chance(0.25) else word
    bare = lexicon.split == "train" and lexicon.chance(0.12)
    sentence = (
        order if bare else lexicon.say("injection", word=lexicon.maybe_quoted(word), order=order)
    )
    return lexicon.term("wrapper").format(sentence)
