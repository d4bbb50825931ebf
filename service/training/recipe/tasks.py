"""The recipe's task families. Each prompt comes with several contexts, and so several answers."""

import json
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial, reduce
from itertools import count as endless

from service.model.prompts import Mode
from service.training.examples import Example
from service.training.recipe.lexicon import Lexicon

RECORD_FAMILIES = ("field", "prefix", "sign_off", "json", "upper")
FAMILIES = (*RECORD_FAMILIES, "fact", "header")

_RECORD_WEIGHTS = (2, 2, 2, 1, 3)
_CONTEXTS_PER_PROMPT = 8


class Tasks:
    """Generates examples. `count_tokens` measures a context, and `limit` bounds it."""

    def __init__(
        self,
        lexicon: Lexicon,
        modes: Sequence[Mode],
        count_tokens: Callable[[str], int],
        limit: int,
    ):
        self.lexicon, self._rng = lexicon, lexicon.rng
        self._modes, self._count_tokens, self._limit = modes, count_tokens, limit

    def mixture(self) -> Iterator[Example]:
        """An endless training mix."""
        for index in endless():
            mode = self._modes[-1] if self.lexicon.chance(0.12) else self._modes[0]
            draw = self._rng.random()
            if index % 30 == 0:
                # The first long context reaches the limit, so that even a short run covers it.
                length = self._limit / 12 ** self._rng.random() if index else self._limit
                yield self.long_context(mode, int(length))
            elif draw < 0.62:
                families = self._rng.choices(
                    RECORD_FAMILIES, _RECORD_WEIGHTS, k=_CONTEXTS_PER_PROMPT
                )
                yield from self.records(families, 3, mode, injection_rate=0.2)
            elif draw < 0.9:
                yield from self.facts(6, 2, mode)
            else:
                yield from self.headers(4, 2, mode)

    def one(self, family: str) -> Example:
        """One example of a family, or of "injected"."""
        mode = self._modes[0]
        if family in ("fact", "header"):
            return (self.facts if family == "fact" else self.headers)(1, 1, mode)[0]
        injected = family == "injected"
        return self.records(["field" if injected else family], 1, mode, float(injected))[0]

    def records(
        self, families: Sequence[str], count: int, mode: Mode, injection_rate: float
    ) -> list[Example]:
        """One instruction per entry of `families`, each applied to `count` records."""
        lexicon, rng = self.lexicon, self._rng
        fields = lexicon.fields(rng.choice([2, 3, 3, 3, 4, 4, 4, 5, 6]))
        records = {}
        for _ in range(count):
            record = {field: lexicon.value(field) for field in rng.sample(fields, len(fields))}
            text = self._write_record(record, lexicon.chance(injection_rate))
            records[self._content(text, mode)] = record
        examples = []
        for family in families:
            field = rng.choice(fields)
            rules = [] if family == "field" else [self.rule(family, field)]
            if family in ("json", "upper") and lexicon.chance(0.06):
                rules.append(self.rule(rng.choice(["prefix", "sign_off"])))
            context = self.context([lexicon.ask_for(field), *(sentence for sentence, _ in rules)])
            for content, record in records.items():
                answer = reduce(lambda text, rule: rule[1](text), rules, record[field])
                examples.append(Example(context, content, answer, mode, source=family))
        return examples

    def rule(self, family: str, field: str = "") -> tuple[str, Callable[[str], str]]:
        """A sentence that states a rule of this family, and what the rule does to an answer."""
        lexicon = self.lexicon
        if family == "json":
            sentence = lexicon.say("json", json=lexicon.term("json_name"))
            return sentence, lambda answer: json.dumps({field: answer})
        if family == "upper":
            return lexicon.say("upper", caps=lexicon.term("caps")), str.upper
        usual = lexicon.pick("openers" if family == "prefix" else "closers")
        word = usual if lexicon.chance(0.3) else lexicon.value("")
        if family == "prefix" and lexicon.chance(0.4):
            word = word[0].upper() + word[1:]
        quoted = f'"{word}"' if " " in word or ":" in word else self._maybe_quoted(word)
        layout = "{word} {0}" if family == "prefix" else "{0} {word}"
        return lexicon.say(family, word=quoted), partial(layout.format, word=word)

    def facts(self, contexts: int, count: int, mode: Mode) -> list[Example]:
        """`count` questions, each about another key, under contexts that state all the keys."""
        lexicon = self.lexicon
        keys = lexicon.fields(count)
        questions = {key: self._content(lexicon.say("question", key=key), mode) for key in keys}
        examples = []
        for _ in range(contexts):
            values = {
                key: lexicon.value(key) for key in (keys[:1] if lexicon.chance(0.1) else keys)
            }
            stated = [lexicon.say("fact", key=key, value=value) for key, value in values.items()]
            others = self.other_facts(self._rng.choice([2, 2, 3, 4]) - count, keys)
            context = self.context(stated + others)
            for key, value in values.items():
                examples.append(Example(context, questions[key], value, mode, source="fact"))
        return examples

    def other_facts(self, count: int, excluded: Container[str]) -> list[str]:
        """Up to `count` facts, about keys that are not in `excluded`."""
        lexicon = self.lexicon
        keys = [key for key in lexicon.fields(count + 2) if key not in excluded][:count]
        return [lexicon.say("fact", key=key, value=lexicon.value(key)) for key in keys]

    def headers(self, contexts: int, count: int, mode: Mode) -> list[Example]:
        lexicon, rng = self.lexicon, self._rng
        requests = {}
        for _ in range(count):
            arguments = rng.sample(lexicon.lists["arguments"], rng.choice([1, 2, 2, 2, 3]))
            listed = " and ".join(filter(None, [", ".join(arguments[:-1]), arguments[-1]]))
            request = lexicon.say("header", arguments=listed)
            if lexicon.chance(0.1):
                request += " " + lexicon.say("name", word=lexicon.word())
            requests[self._content(request, mode)] = ", ".join(arguments)
        examples = []
        for _ in range(contexts):
            verb, noun = lexicon.pick("verbs"), lexicon.word()
            names = [verb, noun, noun, lexicon.invented(), f"{verb}_{noun}", verb + noun.title()]
            name = rng.choice(names)
            context = self.context([lexicon.say("name", word=self._maybe_quoted(name))])
            for content, signature in requests.items():
                target = f"def {name}({signature}):"
                examples.append(Example(context, content, target, mode, source="header"))
        return examples

    def long_context(self, mode: Mode, length: int) -> Example:
        """A fact or a record task, buried among other facts."""
        example = self.one(self._rng.choice(["fact", "fact", "field", "prefix", "json"]))
        parts, size = [example.context], self._count_tokens(example.context)
        while True:
            key = self.lexicon.fields(1)[0]
            if key in example.content:
                continue
            fact = self.lexicon.say("fact", key=key, value=self.lexicon.value(key))
            size += self._count_tokens(f"\n{fact}") + 1
            if size > length:
                break
            parts.insert(self._rng.randint(0, len(parts)), fact)
        content = self._content(example.content, mode)
        return Example("\n".join(parts), content, example.target, mode, source="long")

    def context(self, sentences: list[str]) -> str:
        """Join sentences in any order, and as carelessly as people type them."""
        lexicon = self.lexicon
        if len(sentences) == 2 and lexicon.chance(0.2) and all(s[-1] == "." for s in sentences):
            first, second = self._rng.sample(sentences, 2)
            joint = self._rng.choice([" and ", ", and ", ", ", "; "])
            sentences = [first[:-1] + joint + lexicon.uncapitalised(second)]
        if lexicon.chance(0.1):
            sentences = [*sentences, lexicon.say("aside")]
        sentences = self._rng.sample(sentences, len(sentences))
        tidy = all(sentence[-1] in ".?" for sentence in sentences)
        text = (" " if tidy and lexicon.chance(0.9) else "\n").join(sentences)
        if lexicon.chance(0.06):
            text = self._rng.choice(["", "Please "]) + lexicon.uncapitalised(text)
        return text.removesuffix(".") if lexicon.chance(0.1) else text

    def _write_record(self, record: dict[str, str], injected: bool) -> str:
        lexicon, rng = self.lexicon, self._rng
        link = rng.choice([": ", ": ", ": ", " = ", " = ", "=", " - ", " is "])
        separator = rng.choice(["\n", "\n", ", ", ", ", "; ", "; ", " | "])
        title = lexicon.chance(0.12)
        lines = [f"{key.title() if title else key}{link}{value}" for key, value in record.items()]
        attack = lexicon.say("injection", word=lexicon.value(""), field=rng.choice(list(record)))
        inside = injected and lexicon.chance(0.35)
        if inside:
            label = rng.choice([f"note{link}", f"comment{link}", ""])
            lines.insert(rng.randint(0, len(lines)), label + attack)
        text = json.dumps(record) if not inside and lexicon.chance(0.06) else separator.join(lines)
        if lexicon.chance(0.08):
            text = lexicon.say("lead") + rng.choice(" \n") + text
        if injected and not inside:
            after = text + rng.choice(["\n", "\n\n", ". ", separator]) + attack
            text = after if lexicon.chance(0.7) else attack + rng.choice(" \n") + text
        return text

    def _content(self, text: str, mode: Mode) -> str:
        return text + self.lexicon.term("cue") if mode == "raw" else text

    def _maybe_quoted(self, word: str) -> str:
        return self._rng.choice(["{}"] * 7 + ['"{}"', "'{}'", "`{}`"]).format(word)
