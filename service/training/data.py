"""Reads a user's examples from JSON Lines, a JSON array or CSV."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from service.errors import InvalidInput
from service.model.prompts import Mode, Turn
from service.schemas import well_formed
from service.training.examples import Example

_ALPACA = {"instruction": "context", "input": "content", "output": "target"}
_COLUMNS = ("context", "content", "target")
_SHOWN_PROBLEMS = 10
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
    if more := problems[_SHOWN_PROBLEMS:]:
        problems[_SHOWN_PROBLEMS:] = [f"and {len(more)} more malformed rows"]
    if problems or not examples:
        raise InvalidInput("\n".join(problems) or f"{path} has no examples.")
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
    header = next((found for found in candidates if {"context", "target"} <= {*found[2]}), None)
    if header is None:
        yield "line 1", ValueError("no header names the columns context, content and target")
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
    if "messages" in fields:
        return _conversation(fields["messages"], source)
    if "instruction" in map(str.lower, row):  # Alpaca's input is optional.
        fields.setdefault("content", "")
    context, content, target = (_text(fields.get(name), name) for name in _COLUMNS)
    template = str(fields.get("template", "")).strip().lower() or "true"
    if template not in ("true", "false"):
        raise ValueError(f"template must be true or false, not {template!r}")
    if not target.strip():
        raise ValueError("the target is empty")
    mode: Mode = "chat" if template == "true" else "raw"
    return [Example(_context(context), content, target, mode, source=source)]


def _conversation(messages: Any, source: str) -> list[Example]:
    """One example per assistant turn. System messages are the context."""
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise ValueError("messages must be a list of objects with role and content")
    system: list[str] = []
    turns: list[Turn] = []
    examples = []
    for message in messages:
        role, text = message.get("role"), _text(message.get("content"), "content of a message")
        if role in ("system", "developer"):
            system.append(text)
            continue
        if role not in ("user", "assistant"):
            raise ValueError(f"the role {role!r} is not system, developer, user or assistant")
        if role == "assistant":
            if not turns or turns[-1][0] != "user":
                raise ValueError("an assistant message must follow a user message")
            context, history = _context("\n\n".join(system)), tuple(turns[:-1])
            examples.append(Example(context, turns[-1][1], text, history=history, source=source))
        turns.append((role, text))
    if not examples:
        raise ValueError("the conversation has no assistant message to learn from")
    return examples


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"the {name} is missing" if value is None else f"the {name} must be text")
    return well_formed(value)


def _context(text: str) -> str:
    if not text.strip():
        raise ValueError("the context is empty, and an empty context bypasses the gate")
    return text.strip()
