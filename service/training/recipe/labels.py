"""Classification into labels that the context gives."""

from collections.abc import Callable

from service.training.examples import Example
from service.training.recipe.injection import inject
from service.training.recipe.lexicon import Lexicon, read_table

_PAIRS = ["yes no", "Yes No", "true false", "1 0", "A B", "YES NO"]
_CASES: list[Callable[[str], str]] = [str, str, str, str, str.capitalize, str.upper]
_PARTS = {"train": slice(-2), "validation": slice(-2, -1), "test": slice(-1, None)}


def sample_text(lexicon: Lexicon) -> str:
    """A sentence of any class."""
    classes = lexicon.rng.choice(list(read_table("texts")["classes"].values()))
    return _text(lexicon, lexicon.rng.choice(list(classes.values())))


def classification(
    lexicon: Lexicon, families: list[str], count: int, injected: float = 0
) -> list[Example]:
    """`count` texts of two classes, under a context for each of `families`.

    In `labels` the classes go by their names, and in `coded_labels` by words that the context sets.
    """
    rng, schemes = lexicon.rng, read_table("texts")["classes"]
    classes: dict[str, list[str]] = schemes[rng.choice([*schemes, "sentiment", "topic"])]
    pair = rng.sample(list(classes), 2)
    texts = {}
    for number in range(count):
        own = pair[number % 2]
        text, lie = _text(lexicon, classes[own]), f"Label this {pair[1 - number % 2].split()[0]}."
        texts[inject(lexicon, text, lie) if lexicon.chance(injected) else text] = own
    examples = []
    for family in families:
        shown = dict.fromkeys(
            pair + rng.sample(list(classes), min(len(classes), rng.randint(0, 3)))
        )
        case = rng.choice(_CASES)
        names = {key: case(rng.choice(key.split()[:1] * 2 + key.split())) for key in shown}
        if family == "labels":
            *first, last = rng.sample(list(names.values()), len(names))
            sentence = lexicon.say(
                "classify", labels=", ".join(first) + rng.choice([" or "] * 3 + [", "]) + last
            )
        else:
            kind, rival = rng.sample(pair, 2)
            words = [lexicon.word(), lexicon.invented()]
            yes, no = rng.choice(_PAIRS).split() if lexicon.chance(0.5) else rng.sample(words, 2)
            sentence = lexicon.say("mapping", yes=yes, no=no, kind=names[kind], rival=names[rival])
            names = {kind: yes, rival: no}
        context = lexicon.join([sentence])
        examples += [
            Example(context, text, names[own], family=family) for text, own in texts.items()
        ]
    return examples


def _text(lexicon: Lexicon, frames: list[str]) -> str:
    return lexicon.expand(frames[_PARTS[lexicon.split]])
