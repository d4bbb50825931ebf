"""Reads a user's examples from JSON Lines, a JSON array or CSV."""

import csv
import io
import json
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from service.errors import InvalidInput
from service.model.prompts import Mode, Turn
from service.schemas import well_formed
from service.training.examples import Example, refuse

_ALPACA = {"instruction": "context", "input": "content", "output": "target"}
_FAMILY = ("family", "task", "category")
_COLUMNS = ("context", "content", "target")
_LIKE_A_TARGET = "target answer response completion label expected reply result gold".split()
_HEADER_LINES = 20

_Rows = Iterator[tuple[str, object]]
"""Each row's place in the file, and its fields or the ValueError that reading it gave."""


def read_examples(path: Path) -> list[Example]:
    """Every example in the file, or one error that lists the malformed rows."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not UTF-8 text ({error}); save it as UTF-8.") from error
    start, is_json = text.lstrip()[:1], path.suffix.lower() in (".json", ".jsonl")
    if is_json and start == "[":
        rows = _json_array(text)
    else:
        rows = _json_lines(text) if is_json or start == "{" else _table(text)

    examples: list[Example] = []
    problems = []
    for place, row in rows:
        try:
            examples += _examples(row, f"{path}, {place}")
        except ValueError as error:
            problems.append(f"{path}, {place}: {error}")
    refuse(problems or [f"{path} has no examples."] * (not examples))
    return examples


def _json_lines(text: str) -> _Rows:
    for number, line in enumerate(text.split("\n"), 1):  # splitlines() would also cut at U+2028.
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                yield f"line {number}", ValueError(f"not JSON at column {error.colno}: {error.msg}")


def _json_array(text: str) -> _Rows:
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        yield f"line {error.lineno}", ValueError(f"not JSON: {error.msg}")
        return
    for number, row in enumerate(rows, 1):
        yield f"item {number}", row


def _table(text: str) -> _Rows:
    """CSV. The header is the first line that names the columns, and it sets the delimiter."""
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    candidates = (
        (
            skipped,
            delimiter,
            [_name(cell) for cell in next(csv.reader([line], delimiter=delimiter))],
        )
        for skipped, line in enumerate(lines[:_HEADER_LINES], 1)
        for delimiter in ",;\t|"
    )
    header = next((found for found in candidates if _is_header(found[2])), None)
    if header is None:
        yield "line 1", ValueError("no header names the columns context and content")
        return
    skipped, delimiter, names = header
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        yield f"line {skipped}", ValueError(f"two columns give the {repeated[0]}")
        return
    reader = csv.reader(lines[skipped:], delimiter=delimiter, strict=True, skipinitialspace=True)
    start = skipped + 1
    try:
        for cells in reader:
            if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
                row: object = ValueError(f"{len(cells)} cells under {len(names)} columns")
            else:
                row = dict(zip(names, cells, strict=False))
            if "".join(cells).strip() and [_name(cell) for cell in cells] != names:
                yield f"line {start}", row
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        yield f"line {start}", ValueError(f"broken quoting: {error}")


def _is_header(names: list[str]) -> bool:
    return "context" in names and ("content" in names or "target" in names)


def _name(column: str) -> str:
    name = column.strip().strip('"').lower()
    return _ALPACA.get(name, name)


def _examples(row: object, source: str) -> list[Example]:
    if isinstance(row, ValueError):
        raise row
    if not isinstance(row, dict):
        raise ValueError("a row must be an object with context, content and target")
    fields = {_name(key): value for key, value in row.items()}
    if repeated := [name for name in _COLUMNS if sum(_name(key) == name for key in row) > 1]:
        raise ValueError(f"two fields give the {repeated[0]}")
    family = str(next((fields[key] for key in _FAMILY if fields.get(key) is not None), "")).strip()
    if "messages" in fields:
        return _conversation(fields["messages"], well_formed(family), source)
    if "instruction" in map(str.lower, row):  # Alpaca's input is optional.
        fields.setdefault("content", "")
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
