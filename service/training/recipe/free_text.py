"""Examples on text that the content model writes itself: replay, rules and open instructions."""

import re
from collections.abc import Sequence
from dataclasses import replace

from service.model.prompts import Mode
from service.training.examples import Example
from service.training.recipe.facts import other_facts
from service.training.recipe.labels import sample_text
from service.training.recipe.lexicon import Lexicon
from service.training.recipe.rules import make_rule, sentences
from service.training.recipe.tasks import Tasks
from service.training.teacher import Teacher

RULES = (
    *("prefix", "sign_off", "upper", "lower", "json", "quotes", "one_sentence", "bullets"),
    *("numbered", "no_commas", "excited", "apologetic", "formal", "pirate", "ask_back"),
)
_AT_THE_END = ("sign_off", "json", "quotes", "ask_back")
_AT_THE_START = ("prefix", "upper", "apologetic", "formal")
_PLAIN = re.compile(r"[A-Z][^\n:`*]+")


def question(lexicon: Lexicon, kind: str = "chat") -> str:
    """A chat request, the start of some prose, or an open instruction."""
    slots = {
        "topic": lexicon.pick("topics") if lexicon.chance(0.7) else lexicon.word(),
        "other": lexicon.pick("topics"),
        "job": lexicon.pick("jobs"),
        "word": lexicon.word(),
        "number": lexicon.number(2),
        "city": lexicon.listed_value("city"),
        "country": lexicon.listed_value("country"),
    }
    return lexicon.term(kind).format(**slots)


def bare_replies(
    tasks: Tasks, teacher: Teacher, modes: Sequence[Mode], count: int, contents: Sequence[Example]
) -> list[Example]:
    """Chat and prose by the bare model. Some of the prompts come from `contents`, so that replay
    shows that a task needs its instruction."""
    lexicon, rng, prompts = tasks.lexicon, tasks.lexicon.rng, []
    for _ in range(count):
        if contents and lexicon.chance(0.15):
            prompts.append(replace(rng.choice(contents), context="", target="", family="task"))
        elif "raw" not in modes or ("chat" in modes and lexicon.chance(0.65)):
            prompts.append(Example("", question(lexicon), "", family="chat"))
        else:
            prompts.append(Example("", question(lexicon, "prose"), "", "raw", family="prose"))
    limits = [12 if p.family == "task" else rng.choice([16, 24, 32, 80]) for p in prompts]
    return teacher.answer(prompts, limits, temperature=0.7)


def replay(tasks: Tasks, replies: Sequence[Example]) -> list[Example]:
    """The replies under unrelated contexts. Without these a gate wrecks all other text."""
    examples, contexts = [], {}
    for number, reply in enumerate(sorted(replies, key=_kind)):
        key = _kind(reply), number // 2  # Two replies share a context, which is then read once.
        if key not in contexts:
            contexts[key] = _unrelated(tasks, reply)
        examples.append(replace(reply, context=contexts[key]))
    return examples


def ruled(tasks: Tasks, replies: Sequence[Example], count: int) -> list[Example]:
    """About `count` rules of length, tone or format, on the bare model's plainer replies."""
    lexicon = tasks.lexicon
    examples: list[Example] = []
    for reply in replies:
        if len(examples) >= count:
            break
        if reply.family != "chat" or not _PLAIN.fullmatch(reply.target):
            continue
        parts = sentences(reply.target)
        whole = " ".join(parts if reply.finished else parts[:-1])
        for kind in lexicon.rng.sample(RULES, 3):
            text, finished = reply.target, reply.finished
            if kind in _AT_THE_END or kind == "one_sentence":
                text, finished = whole, True
            elif kind in _AT_THE_START and len(words := text.split()) > 10:
                text, finished = " ".join(words[:10]), False
            if text:
                rule = make_rule(lexicon, kind)
                context, target = lexicon.join([rule.sentence]), rule.apply(text)
                examples.append(
                    Example(context, reply.content, target, finished=finished, family="free_text")
                )
    return examples


def open_instructions(
    tasks: Tasks, teacher: Teacher, count: int, passages: Sequence[str]
) -> list[Example]:
    """Instructions of many kinds, which the content model answers with them in its prompt."""
    lexicon, rng, examples = tasks.lexicon, tasks.lexicon.rng, []
    for _ in range(count // 2):
        choices = [
            sample_text(lexicon),
            question(lexicon),
            lexicon.pick("topics"),
            *rng.sample(passages, min(len(passages), 2)),
        ]
        content = rng.choice(choices)
        for _ in range(2):
            context = question(lexicon, "open")
            examples.append(Example(context, content, "", tasks.modes[0], family="open"))
    return teacher.answer(examples, [rng.choice([16, 24, 32]) for _ in examples], temperature=0.7)


def _kind(reply: Example) -> tuple[str, bool]:
    """Its family, and whether it is about code."""
    return reply.family, bool(
        re.search("function|code|script|Python|def", reply.content + reply.target)
    )


def _unrelated(tasks: Tasks, example: Example) -> str:
    lexicon, draw = tasks.lexicon, tasks.lexicon.rng.random()
    if draw < 0.25 and example.family != "task":
        families = ["field", "field", "negation", "two_fields"] + ["header", "code_style"] * (
            not _kind(example)[1]
        )
        if example.mode == "raw":
            families += ["json", "upper", "prefix", "sign_off"]
        return tasks.sample(lexicon.rng.choice(families), 1)[0].context
    count = lexicon.rng.choice([1, 2, 3, 8]) * (draw > 0.7)
    facts = other_facts(lexicon, count, example.content)
    neutral = [question(lexicon, "neutral") for _ in range(lexicon.rng.randint(not facts, 2))]
    return lexicon.join(facts + neutral)
