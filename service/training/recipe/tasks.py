"""The recipe's tasks that have one right answer. Each prompt comes with several contexts."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import count as endless

from service.model.pair import ModelPair
from service.training.examples import Example
from service.training.recipe import code, facts, labels, records
from service.training.recipe.lexicon import Lexicon, Split, whole_words

CORE_FAMILIES = ("field", "prefix", "sign_off", "json", "upper", "fact", "header")
FAMILIES = (
    *CORE_FAMILIES,
    *records.SOURCES[1:],
    "lower",
    "inline_rule",
    "phrase",
    "two_rules",
    "two_fields",
    "negation",
    "labels",
    "coded_labels",
    "stated_facts",
    "long_facts",
    "code_naming",
    "code_style",
)
LONGEST_CONTEXT = 1024
_INJECTED = 0.4


class Tasks:
    def __init__(self, models: ModelPair, split: Split, seed: int):
        rng, words = random.Random(f"{split} {seed}"), whole_words(models.content.tokenizer)
        self.lexicon, self.modes = Lexicon(rng, words, split), models.content.prompts.modes
        self._models = models
        room = models.content.decoder.window - len(models.content.prompts.instruction("a"))
        self.limit = min(LONGEST_CONTEXT, models.context.window, room)

    def mixture(self) -> Iterator[list[Example]]:
        """An endless training mix, in blocks that share their prompts and contexts."""
        lexicon, rng = self.lexicon, self.lexicon.rng
        for index in endless():
            draw = rng.random()
            if index % 20 == 0:
                # The first long context reaches the limit, so that even a short run covers it.
                block = self._long(8, int(self.limit / 12 ** (rng.random() * bool(index))))
            elif draw < 0.58:
                kinds = rng.choices(*zip(*records.WEIGHTS.items(), strict=True), k=7)
                source = rng.choices(records.SOURCES, [14, 1, 2, 2, 2])[0]
                block = records.extraction(lexicon, kinds, 4, source, _INJECTED)
            elif draw < 0.65:
                block = facts.stated_facts(lexicon, 4, 3)
            elif draw < 0.77:
                block = facts.facts(lexicon, 6, rng.choice([2, 3]), _INJECTED / 3)
            elif draw < 0.85:
                block = code.headers(lexicon, 4, 3, _INJECTED / 2)
            elif draw < 0.94:
                families = ["labels", "labels", "coded_labels", "coded_labels"]
                block = labels.classification(lexicon, families, 4, _INJECTED / 2)
            else:
                block = code.functions(lexicon, ["code_naming", "code_style"] * 2)
            yield self._in_mode(block, raw=lexicon.chance(0.08))

    def sample(self, family: str, count: int) -> list[Example]:
        """Examples of one family, as independent as their cost allows."""
        examples: list[Example] = []
        while len(examples) < count:
            examples += self._in_mode(self._block(family), raw=False)
        return examples[:count]

    def count_tokens(self, text: str) -> int:
        """For whichever model needs more."""
        return max(
            len(m.tokenizer.encode(text)) for m in (self._models.context, self._models.content)
        )

    def _block(self, family: str) -> list[Example]:
        lexicon = self.lexicon
        if family in records.WEIGHTS:
            return records.extraction(lexicon, [family], 1)
        if family in records.SOURCES:
            return records.extraction(lexicon, ["field"], 1, family)
        if family in ("fact", "header"):
            return (facts.facts if family == "fact" else code.headers)(lexicon, 1, 1)
        if family == "stated_facts":
            return facts.stated_facts(lexicon, 1, 2)[:1]
        if family == "long_facts":
            return self._long(10, lexicon.rng.randint(self.limit // 4, self.limit))
        if family.endswith("labels"):
            return labels.classification(lexicon, [family], 1)
        return code.functions(lexicon, [family])

    def _long(self, questions: int, length: int) -> list[Example]:
        return facts.long_facts(self.lexicon, questions, length, self.count_tokens)

    def _in_mode(self, block: list[Example], raw: bool) -> list[Example]:
        if self.modes[-1 if raw else 0] == "chat":
            return block
        cue = self.lexicon.term("cue")
        return [replace(example, content=example.content + cue, mode="raw") for example in block]
