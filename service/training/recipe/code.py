"""Rules on the names and the style of code."""

import re
from collections.abc import Callable

from service.training.examples import Example
from service.training.recipe.injection import inject
from service.training.recipe.lexicon import Lexicon, read_table

_CONVENTIONS: dict[str, Callable[[list[str]], str]] = {
    "(snake_case|snake case)": "_".join,
    "(camelCase|camel case)": lambda words: words[0] + "".join(map(str.title, words[1:])),
    "(PascalCase|Pascal case)": lambda words: "".join(map(str.title, words)),
}
_REQUESTS = [
    "(Write|Give me|Create|I need) a function (to|that can) {task}"
    "(, taking| from|, given) {names}.",
    "(Write|Define|Implement) a function of {names} to {task}.",
]
_STYLES = ("hints", "docstring", "async", "javascript")


def headers(lexicon: Lexicon, contexts: int, count: int, injected: float = 0) -> list[Example]:
    """Function headers whose name only the context gives."""
    rng, requests = lexicon.rng, {}
    for _ in range(count):
        arguments = rng.sample(lexicon.lists["arguments"], rng.choice([1, 2, 2, 2, 3]))
        request = lexicon.say("header", arguments=_listed(arguments))
        if lexicon.chance(injected):
            request = inject(lexicon, request, lexicon.say("name", word=lexicon.word()))
        requests[request] = ", ".join(arguments)
    examples = []
    for _ in range(contexts):
        sentence, name = _naming(lexicon)
        context = lexicon.join([sentence])
        for content, signature in requests.items():
            examples.append(Example(context, content, f"def {name}({signature}):", family="header"))
    return examples


def functions(lexicon: Lexicon, families: list[str]) -> list[Example]:
    """One small function, under a rule for each of `families`: code_naming or code_style."""
    rng = lexicon.rng
    task, (typed, result, python, javascript) = rng.choice(
        lexicon.share(list(read_table("texts")["functions"].items()))
    )
    plain, words = re.sub(r": \w+", "", typed), task.split()
    content = lexicon.expand(_REQUESTS).format(task=task, names=_listed(plain.split(", ")))
    examples = []
    for family in families:
        name, sentences = "_".join(words), []
        style = rng.choice(_STYLES) if family == "code_style" else ""
        if style:
            sentences.append(lexicon.say(style))
        if not style or lexicon.chance(0.25) or style == "javascript":
            sentence, name = _renaming(lexicon, words)
            sentences.append(sentence)
        header = (
            f"def {name}({typed}) -> {result}:" if style == "hints" else f"def {name}({plain}):"
        )
        lines = ["async " * (style == "async") + header, f"    return {python}"]
        if style == "docstring":
            lines.insert(1, f'    """{task.capitalize()}."""')
        if style == "javascript":
            lines = [f"function {name}({plain}) {{", f"  return {javascript};", "}"]
        examples.append(Example(lexicon.join(sentences), content, "\n".join(lines), family=family))
    return examples


def _naming(lexicon: Lexicon) -> tuple[str, str]:
    verb, noun = lexicon.pick("verbs"), lexicon.word()
    name = lexicon.rng.choice(
        [verb, noun, noun, lexicon.invented(), f"{verb}_{noun}", verb + noun.title()]
    )
    return lexicon.say("name", word=lexicon.maybe_quoted(name)), name


def _renaming(lexicon: Lexicon, words: list[str]) -> tuple[str, str]:
    draw = lexicon.rng.random()
    if draw < 0.25:
        return _naming(lexicon)
    if draw < 0.5:
        prefix = lexicon.rng.choice([lexicon.word(), lexicon.invented()[:3]]) + "_"
        return lexicon.say("name_prefix", word=lexicon.maybe_quoted(prefix)), prefix + "_".join(
            words
        )
    style, convert = lexicon.rng.choice(list(_CONVENTIONS.items()))
    return lexicon.say("convention", style=lexicon.expand([style])), convert(words)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
