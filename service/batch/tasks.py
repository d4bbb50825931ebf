"""Makes requests of a file's rows."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from service.errors import InvalidInput
from service.rows import Cell, Fields, read_rows
from service.schemas import AblateRequest, GenerateRequest, SteeredRequest, describe_invalid

Route = Literal["generate", "ablate"]
_BODIES: dict[Route, type[SteeredRequest]] = {"generate": GenerateRequest, "ablate": AblateRequest}
_JSON_CELLS = ("json_schema", "logit_bias")
_ELSEWHERE = {"max_tokens": "max_new_tokens", "system": "context", "messages": "content"}


@dataclass(frozen=True)
class Task:
    fields: Fields
    """The row, with the columns that are no part of the request."""
    request: Fields | InvalidInput
    fingerprint: str
    """Of the request, and of how many like it came before; a result is kept under it."""
    place: str


def read_tasks(route: Route, path: Path, options: Fields) -> list[Task]:
    """A row's own fields override the `options`."""
    try:
        _BODIES[route](content="", **options)
    except ValidationError as error:
        raise InvalidInput(describe_invalid(error.errors())) from error
    tasks, seen = [], Counter[str]()
    for place, row in read_rows(path, required=("content",)):
        request: Fields | InvalidInput
        try:
            request = _request(route, options, row)
        except ValueError as error:
            request = InvalidInput(str(error))
        text = json.dumps([route, request], sort_keys=True, default=str)
        seen[text := hashlib.sha256(text.encode()).hexdigest()] += 1
        digest = hashlib.sha256(f"{text} {seen[text]}".encode()).hexdigest()
        # The letter keeps a spreadsheet from reading it as a number.
        tasks.append(Task(row if isinstance(row, dict) else {}, request, f"r{digest[:20]}", place))
    if not tasks:
        raise InvalidInput(f"{path} has no rows.")
    return tasks


def _request(route: Route, options: Fields, row: Fields | ValueError) -> Fields:
    if isinstance(row, ValueError):
        raise row
    body, fields = _BODIES[route], dict(options)
    for name, value in row.items():
        if name not in body.model_fields:
            if meant := _meant(route, name):
                raise ValueError(f"{name!r} is no field; rename it, to {meant} if that is meant")
        elif name == "content" or value not in (None, ""):
            fields[name] = _typed(route, name, value) if isinstance(value, Cell) else value
    try:
        checked = body.model_validate(fields)
    except ValidationError as error:
        raise ValueError(describe_invalid(error.errors())) from error
    return checked.model_dump(exclude_defaults=True, exclude={"stream"})


@cache
def _meant(route: Route, name: str) -> str | None:
    """The field that a column probably should be. Carrying it along would silently ignore it."""
    close = get_close_matches(name, _BODIES[route].model_fields, 1, 0.88)
    return close[0] if close else _ELSEWHERE.get(name)


def _typed(route: Route, name: str, cell: str) -> Any:
    try:
        if name in _JSON_CELLS or (name == "stop" and cell.startswith('["')):
            return json.loads(cell)
        return str(cell) if name == "stop" else _reader(route, name).validate_python(str(cell))
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise ValueError(f"{name} is {cell[:40]!r}: {cause}") from error


@cache
def _reader(route: Route, name: str) -> TypeAdapter[Any]:
    kind: Any = _BODIES[route].model_fields[name].annotation
    return TypeAdapter(kind)
