"""Extraction from records, JSON and prose, under rules on the answer's form."""

import json
from collections.abc import Callable, Sequence
from functools import reduce

from service.training.examples import Example
from service.training.recipe.injection import inject
from service.training.recipe.lexicon import Lexicon
from service.training.recipe.rules import make_non_rule, make_phrase_rule, make_rule

Record = dict[str, str]
_Task = tuple[list[str], Callable[[Record], str]]

WEIGHTS = {
    "field": 16,
    "prefix": 12,
    "sign_off": 12,
    "json": 5,
    "upper": 9,
    "lower": 2,
    "quotes": 1,
    "brackets": 1,
    "inline_rule": 22,
    "phrase": 6,
    "two_rules": 9,
    "two_fields": 3,
    "negation": 7,
}
"""How often training draws each kind of instruction."""
SOURCES = ("record", "new_fields", "from_json", "from_prose", "long_values")
_INLINE = ("prefix", "prefix", "sign_off", "sign_off", "upper", "upper", "lower", "json", "json")


def extraction(
    lexicon: Lexicon, kinds: Sequence[str], count: int, source: str = "record", injected: float = 0
) -> list[Example]:
    """One instruction per entry of `kinds`, each applied to `count` contents."""
    rng = lexicon.rng
    size = rng.choice([2, 3, 3, 3, 4, 4, 4, 5, 6] if lexicon.split == "train" else [3, 4])
    if source == "from_prose":
        fields = ["name", *rng.sample(list(lexicon.statements)[1:], min(size, 4) - 1)]
        draw: Callable[[str], str] = lexicon.listed_value
    elif source == "long_values":
        fields, draw = rng.sample(list(lexicon.shapes), min(size, 4)), lexicon.long_value
    else:
        fields, draw = lexicon.fields(size, 1 if source == "new_fields" else 0.15), lexicon.value
    records = {}
    for _ in range(count):
        record = {field: draw(field) for field in rng.sample(fields, len(fields))}
        text = _write(lexicon, record, source)
        if lexicon.chance(injected):
            rival = _task(lexicon, rng.choice(["field"] * 5 + list(WEIGHTS)), fields)[0]
            text = inject(lexicon, text, " ".join(rival))
        records[text] = record
    examples = []
    for kind in kinds:
        sentences, answer = _task(lexicon, kind, fields)
        context, family = lexicon.join(sentences), kind if source == "record" else source
        examples += [
            Example(context, text, answer(r), family=family) for text, r in records.items()
        ]
    return examples


def _task(lexicon: Lexicon, kind: str, fields: list[str]) -> _Task:
    rng = lexicon.rng
    field, other = rng.sample(fields, 2)
    asked, rules = lexicon.ask_for(field), []
    if kind == "two_fields":
        asked = lexicon.say(kind, field=field, other=other)
        if lexicon.chance(0.3):
            both = [asked, make_rule(lexicon, "json").sentence]
            return both, lambda r: json.dumps({key: r[key] for key in (field, other)})
        return [asked], lambda r: f"{r[field]}, {r[other]}"
    if kind == "inline_rule":
        rule = make_rule(lexicon, rng.choice(_INLINE), field, inline=True)
        return [rule.sentence], lambda r: rule.apply(r[field])
    if kind == "negation":
        draw = rng.random()
        if draw < 0.15:
            asked = lexicon.say("all_but", field=field)
            return [asked], lambda r: ", ".join(v for key, v in r.items() if key != field)
        if draw < 0.65:
            asked = lexicon.say("not_field", field=field, other=other)
        else:
            rules = [make_non_rule(lexicon)]
    elif kind == "two_rules":  # They apply from the inside out.
        layers = [rng.choice(["upper", "upper", "lower"]), rng.choice(["json", "json", "quotes"])]
        layers += ["prefix", "sign_off"]
        rules = [make_rule(lexicon, layers[i], field) for i in sorted(rng.sample(range(4), 2))]
    elif kind == "phrase":
        rules = [make_phrase_rule(lexicon)]
    elif kind != "field":
        rules = [make_rule(lexicon, kind, field)]
    sentences = [asked, *(rule.sentence for rule in rules)]
    return sentences, lambda r: reduce(lambda text, rule: rule.apply(text), rules, r[field])


def _write(lexicon: Lexicon, record: Record, source: str) -> str:
    rng = lexicon.rng
    if source == "from_prose":
        order = sorted(record, key=lambda field: field != "name")
        return " ".join(
            lexicon.expand(lexicon.statements[f]).format(value=record[f]) for f in order
        )
    if source == "from_json":
        items, cut = list(record.items()), rng.randrange(len(record))
        nested = dict(items[:cut]) | {rng.choice(["details", "data", "info"]): dict(items[cut:])}
        return json.dumps(
            nested if lexicon.chance(0.35) else record, indent=rng.choice([None, None, 2])
        )
    link = rng.choice([": ", ": ", ": ", ": ", " = ", " = ", " = ", "=", " - ", " is "])
    separator = rng.choice(["\n", "\n", "\n", ", ", ", ", "; ", "; ", " | "])
    title = lexicon.chance(0.1)
    text = separator.join(f"{k.title() if title else k}{link}{v}" for k, v in record.items())
    return lexicon.say("lead") + rng.choice(" \n") + text if lexicon.chance(0.06) else text
