"""Makes examples of the rows in a user's file."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from service.model.prompts import Mode, Turn
from service.rows import Fields, read_rows
from service.schemas import well_formed
from service.training.examples import Example, refuse

_FAMILY = ("family", "task", "category")
_COLUMNS = ("context", "content", "target")
_LIKE_A_TARGET = "target answer response completion label expected reply result gold".split()


def read_examples(path: Path) -> list[Example]:
    """Every example in the file, or one error that lists the malformed rows."""
    examples: list[Example] = []
    problems = []
    for place, row in read_rows(path, required=("context", "content")):
        try:
            examples += _examples(row, f"{path}, {place}")
        except ValueError as error:
            problems.append(f"{path}, {place}: {error}")
    refuse(problems or [f"{path} has no examples."] * (not examples))
    return examples


def _examples(fields: Fields | ValueError, source: str) -> list[Example]:
    if isinstance(fields, ValueError):
        raise fields
    family = str(next((fields[key] for key in _FAMILY if fields.get(key) is not None), "")).strip()
    if "messages" in fields:
        return _conversation(fields["messages"], well_formed(family), source)
    context, content = (_text(fields.get(name), name) for name in _COLUMNS[:2])
    target = "" if fields.get("target") is None else _text(fields["target"], "target")
    if "target" not in fields:  # Distilling would silently pass over the user's own labels.
        for name in fields.keys() - {*_COLUMNS, "template"}:
            if any(w in name for w in _LIKE_A_TARGET) or get_close_matches(
                name, ["target"], 1, 0.75
            ):
                raise ValueError(f"there is no target; if {name!r} holds it, rename that to target")
    template = str(fields.get("template", "")).strip().lower() or "true"
    if template not in ("true", "false"):
        raise ValueError(f"template must be true or false, not {template!r}")
    mode: Mode = "chat" if template == "true" else "raw"
    target, family = target if target.strip() else "", well_formed(family)
    return [Example(_context(context), content, target, mode, family=family, source=source)]


def _conversation(messages: Any, family: str, source: str) -> list[Example]:
    """One example per assistant turn, or an unlabelled one if there is none. System messages are
    the context."""
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise ValueError("messages must be a list of objects with role and content")
    system: list[str] = []
    turns: list[Turn] = []
    examples = []

    def answered(target: str) -> Example:
        if not turns or turns[-1][0] != "user":
            raise ValueError("an answer must follow a user message")
        context, history = _context("\n\n".join(system)), tuple(turns[:-1])
        return Example(context, turns[-1][1], target, history=history, family=family, source=source)

    for message in messages:
        role, text = message.get("role"), _text(message.get("content"), "content of a message")
        if role in ("system", "developer"):
            system.append(text)
            continue
        if role not in ("user", "assistant"):
            raise ValueError(f"the role {role!r} is not system, developer, user or assistant")
        if role == "assistant":
            examples.append(answered(text))
        turns.append((role, text))
    return examples or [answered("")]


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"the {name} is missing" if value is None else f"the {name} must be text")
    return well_formed(value)


def _context(text: str) -> str:
    if not text.strip():
        raise ValueError("the context is empty, and an empty context bypasses the gate")
    return text.strip()
