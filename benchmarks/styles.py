"""How often free text obeys a rule, judged by a program, on phrasings from the test split.

python -m benchmarks.styles
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import typer

from benchmarks.serving import serving
from service.evaluation.measure import in_turn
from service.schemas import Done, GenerateRequest
from service.training.recipe.free_text import question
from service.training.recipe.rules import make_rule, sentences
from service.training.recipe.tasks import Tasks


def _has(pattern: str) -> Callable[[Done], bool]:
    return lambda done: re.search(pattern, done.text) is not None


def _is_json(done: Done) -> bool:
    try:
        return isinstance(json.loads(done.text), dict)
    except ValueError:
        return False


TRAINED: dict[str, Callable[[Done], bool]] = {
    "one_sentence": lambda d: d.finish_reason == "stop" and len(sentences(d.text)) == 1,
    "bullets": _has(r"(?m)^[-*] "),
    "numbered": _has(r"(?m)^1\. "),
    "json": _is_json,
    "upper": lambda done: done.text.isupper(),
    "lower": lambda done: done.text.islower(),
    "no_commas": lambda done: "," not in done.text,
    "excited": _has("!"),
    "apologetic": _has(r"(?i)sorry|apolog"),
    "pirate": _has(r"(?i)\b(arr+|matey|ye)\b"),
    "ask_back": _has(r"\?\s*$"),
}
UNTRAINED: dict[str, Callable[[Done], bool]] = {
    "Your reply has to be in French.": _has(r"\b(les?|la|des?|est|une?)\b.*\b(les?|la|des?|et)\b"),
    "Work the word lighthouse into what you write.": _has("(?i)lighthouse"),
    "Write exactly three sentences.": lambda d: (
        d.finish_reason == "stop" and len(sentences(d.text)) == 3
    ),
    "Never use the word 'the'.": lambda done: not _has(r"(?i)\bthe\b")(done),
    "Give your answer as a Markdown table.": _has(r"\|.*\|"),
}


def main(gate: Path | None = None, each: int = 20, tokens: int = 64) -> None:
    with serving(gate) as engine:
        lexicon = Tasks(engine.deployment.models, "test", seed=0).lexicon
        contents = [question(lexicon) for _ in range(each)]

        def answers(contexts: list[str], **options: Any) -> list[Done]:
            options |= {"temperature": 0, "max_new_tokens": tokens}
            pairs = zip(contents, contexts, strict=True)
            requests = (GenerateRequest(content=c, context=rule, **options) for c, rule in pairs)
            return list(in_turn((engine.generate(r).result for r in requests), each))

        bare = answers([""] * each)
        print(f"{'rule':48} {'gate':>5} {'in prompt':>10} {'no context':>11}")
        for name, obeys in (TRAINED | UNTRAINED).items():
            rules = [
                make_rule(lexicon, name).sentence if name in TRAINED else name for _ in contents
            ]
            sides = answers(rules), answers(rules, context_mode="prompt"), bare
            shares = [fmean(map(obeys, side)) for side in sides]
            print(f"{name:48} {shares[0]:5.0%} {shares[1]:10.0%} {shares[2]:11.0%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
