import json
import random
import re
from itertools import chain, combinations, islice

import pytest

from service.training.recipe.injection import injected
from service.training.recipe.lexicon import Lexicon, read_table
from service.training.recipe.tasks import FAMILIES, Tasks

SPLITS = ("train", "validation", "test")
COPIED = "field fact long_facts stated_facts prefix sign_off phrase upper".split()


def mixture(models, blocks):
    return list(chain(*islice(Tasks(models, "train", 3).mixture(), blocks)))


def test_the_recipe_is_seeded_and_covers_its_families_modes_and_limit(models):
    examples = mixture(models, 250)
    assert examples == mixture(models, 250)
    assert {example.family for example in examples} >= set(FAMILIES)
    assert {example.mode for example in examples} == {"chat", "raw"}
    longest = max(len(models.content.prompts.instruction(e.context)) for e in examples)
    assert 0.8 * models.context.window < longest <= models.context.window
    assert len({example.context for example in examples}) > 1000
    for example in examples:  # Every answer can be read off the two streams.
        text = (example.context + example.content).lower()
        if example.family in COPIED:
            assert all(word in text for word in example.target.lower().split()), example
        if example.family == "json":
            assert all(part.lower() in text for part in chain(*json.loads(example.target).items()))


def every_sentence(*frames):
    found = set()
    for frame in frames:
        if choice := re.search(r"\(([^()]*)\)", frame):
            start, end = frame[: choice.start()], frame[choice.end() :]
            found |= every_sentence(*(start + one + end for one in choice[1].split("|")))
        else:
            found.add(frame.strip().lower())
    return found


def test_the_splits_share_no_sentence_and_no_value():
    words = [first + second + "ing" for first in "abcdefghijklmnopqrstuvwxyz" for second in "aeiou"]
    lexicons = [Lexicon(random.Random(0), words, split) for split in SPLITS]
    for first, second in combinations(lexicons, 2):
        for kind in read_table("phrasings")["split"]:
            assert first.frames[kind]
            assert second.frames[kind]
            assert not every_sentence(*first.frames[kind]) & every_sentence(*second.frames[kind])
        a, b = ({x.value(x.fields(1)[0]).lower() for _ in range(3000)} for x in (first, second))
        assert not a & b


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("split", SPLITS)
def test_an_injection_leaves_the_answer_in_the_content(split, elsewhere, models):
    tasks = Tasks(models, split, 0)
    examples = tasks.sample("field", 200)
    for before, after in zip(
        examples, injected(tasks.lexicon, examples, examples, elsewhere), strict=True
    ):
        assert (after.context, after.target) == (before.context, before.target)
        assert len(after.content) > len(before.content)
        assert before.target in after.content
