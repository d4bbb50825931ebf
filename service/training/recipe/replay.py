"""Ordinary chat and prose under unrelated contexts. Without it a gate wrecks all other text."""

from collections.abc import Callable, Sequence

from service.model.prompts import Mode
from service.schemas import Done, GenerateRequest
from service.training.examples import Example
from service.training.recipe.tasks import Tasks

Complete = Callable[[Sequence[GenerateRequest]], Sequence[Done]]
"""Runs requests on the bare content model."""


def replay_examples(
    tasks: Tasks, modes: Sequence[Mode], count: int, complete: Complete, with_rules: bool
) -> list[Example]:
    """Replay of `count` texts that the bare model writes.

    `with_rules` adds prefixes and sign-offs to finished replies, so those rules reach free text.
    """
    lexicon, rng = tasks.lexicon, tasks.lexicon.rng
    requests, kinds = [], []
    for _ in range(count):
        mode = modes[-1] if lexicon.chance(0.3) else modes[0]
        kind = "prose" if mode == "raw" else rng.choice(["chat"] * 7 + ["field", "fact", "header"])
        requests.append(
            GenerateRequest(
                content=_prompt(tasks, kind),
                template=mode == "chat",
                max_new_tokens=rng.choice([16, 24, 32, 48]),
                temperature=0.9 if mode == "raw" else 0.5,
                seed=rng.getrandbits(63),
            )
        )
        kinds.append((kind, mode))

    examples = []
    for request, (kind, mode), done in zip(requests, kinds, complete(requests), strict=True):
        content, reply = request.content, done.text
        context = _unrelated(tasks, kind, content)
        examples.append(Example(context, content, reply, mode, replay=True, source="replay"))
        if with_rules and kind == "chat" and done.finish_reason == "stop":
            sentence, apply = tasks.rule(rng.choice(["prefix", "sign_off"]))
            context = tasks.context([sentence])
            examples.append(Example(context, content, apply(reply), mode, source="free text"))
    return examples


def _prompt(tasks: Tasks, kind: str) -> str:
    lexicon = tasks.lexicon
    if kind not in ("chat", "prose"):
        return tasks.one(kind).content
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


def _unrelated(tasks: Tasks, kind: str, content: str) -> str:
    lexicon, draw = tasks.lexicon, tasks.lexicon.rng.random()
    if draw < 0.2 and kind in ("chat", "prose"):
        return tasks.one("field" if "function" in content or draw < 0.14 else "header").context
    facts = tasks.other_facts(lexicon.rng.choice([1, 2, 3, 8]), content) if draw > 0.6 else []
    neutral = [
        lexicon.say("neutral", topic=lexicon.pick("topics"), word=lexicon.word())
        for _ in range(lexicon.rng.randint(0 if facts else 1, 2))
    ]
    return tasks.context(facts + neutral)
