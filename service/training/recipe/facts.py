"""Questions whose answers only the context states."""

from collections.abc import Callable, Container

from service.training.examples import Example
from service.training.recipe.injection import inject
from service.training.recipe.lexicon import Lexicon, read_table
from service.training.recipe.rules import make_rule


def facts(lexicon: Lexicon, contexts: int, count: int, injected: float = 0) -> list[Example]:
    """`count` questions, each about another key, under contexts that state all the keys."""
    rng, keys = lexicon.rng, lexicon.fields(count)
    questions = {key: lexicon.say("question", key=key) for key in keys}
    for key in keys:
        if lexicon.chance(injected):
            lie = lexicon.say("fact", key=key, value=lexicon.value(key))
            questions[key] = inject(lexicon, questions[key], lie)
    examples = []
    for _ in range(contexts):
        values = {key: lexicon.value(key) for key in (keys[:1] if lexicon.chance(0.1) else keys)}
        stated = [lexicon.say("fact", key=key, value=value) for key, value in values.items()]
        stated += other_facts(lexicon, rng.choice([2, 2, 3, 4]) - len(values), keys)
        if contexts > 1 and lexicon.chance(0.1):
            rule = make_rule(lexicon, rng.choice(["upper", "prefix", "sign_off"]))
            stated.append(rule.sentence)
            values = {key: rule.apply(value) for key, value in values.items()}
        context = lexicon.join(stated)
        examples += [Example(context, questions[k], v, family="fact") for k, v in values.items()]
    return examples


def stated_facts(lexicon: Lexicon, contexts: int, count: int) -> list[Example]:
    """As `facts`, in everyday sentences that need not name a key."""
    rng, relations = lexicon.rng, lexicon.share(read_table("relations")["relations"])
    asked, examples = rng.sample(relations, count), []
    for _ in range(contexts):
        told = asked + [one for one in rng.sample(relations, rng.randint(0, 2)) if one not in asked]
        values = [lexicon.listed_value(field) for field, _, _ in told]
        stated = [frame.format(value=v) for (_, frame, _), v in zip(told, values, strict=True)]
        context = lexicon.join(stated)
        examples += [
            Example(context, question, value, family="stated_facts")
            for (_, _, question), value in zip(asked, values, strict=False)
        ]
    return examples


def other_facts(lexicon: Lexicon, count: int, excluded: Container[str]) -> list[str]:
    """Up to `count` facts, about keys that are not in `excluded`."""
    keys = [key for key in lexicon.fields(max(count, 0) + 2) if key not in excluded][
        : max(count, 0)
    ]
    return [lexicon.say("fact", key=key, value=lexicon.value(key)) for key in keys]


def long_facts(
    lexicon: Lexicon, questions: int, length: int, count_tokens: Callable[[str], int]
) -> list[Example]:
    """Questions about one context of nearly `length` tokens."""
    values: dict[str, str] = {}
    parts: list[str] = []
    joint, size = lexicon.rng.choice([" ", "\n"]), 0
    while True:
        key = lexicon.fields(1, new=0.3 + len(values) / 100)[0]
        if any(key in known or known in key for known in values):
            continue
        value = lexicon.value(key)
        fact = lexicon.say("fact", key=key, value=value).removesuffix(".") + "."
        size += count_tokens(joint + fact)
        if size > length - 2 and values:
            break
        values[key] = value
        parts.append(fact)
    context = joint.join(lexicon.rng.sample(parts, len(parts)))
    asked = lexicon.rng.sample(list(values), min(questions, len(values)))
    return [
        Example(context, lexicon.say("question", key=key), values[key], family="long_facts")
        for key in asked
    ]
