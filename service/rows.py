"""Reads a user's rows from JSON Lines, a JSON array or CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from service.errors import InvalidInput

Fields = dict[str, Any]
_ALPACA = {"instruction": "context", "input": "content", "output": "target"}
_KNOWN = {*_ALPACA.values()}
_HEADER_LINES = 20

_Raw = Iterator[tuple[str, object]]


class Cell(str):
    """A value from CSV, which may stand for a number or a flag."""


def read_rows(path: Path, required: Sequence[str]) -> Iterator[tuple[str, Fields | ValueError]]:
    """Each row's place in the file, and its fields or why it has none.

    Names are in lower case, with Alpaca's turned into ours. A CSV header must have the `required`.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not UTF-8 text ({error}); save it as UTF-8.") from error
    start, is_json = text.lstrip()[:1], path.suffix.lower() in (".json", ".jsonl")
    if is_json and start == "[":
        rows = _json_array(text)
    else:
        rows = _json_lines(text) if is_json or start == "{" else _table(text, required)
    try:
        for place, row in rows:
            yield place, row if isinstance(row, ValueError) else _fields(row)
    except ValueError as error:  # Nothing after this place can be trusted.
        raise InvalidInput(f"{path}, {error}") from error


def _fields(row: object) -> Fields | ValueError:
    if not isinstance(row, dict):
        return ValueError("a row must be an object with named fields, such as content")
    names = list(map(_name, row))
    if repeated := [name for name in names if name in _KNOWN and names.count(name) > 1]:
        return ValueError(f"two fields give the {repeated[0]}")
    return _implied(row) | dict(zip(names, row.values(), strict=True))


def _implied(columns: Iterable[str]) -> Fields:
    """Alpaca's input is optional."""
    return {"content": ""} if "instruction" in map(_plain, columns) else {}


def _json_lines(text: str) -> _Raw:
    for number, line in enumerate(text.split("\n"), 1):  # splitlines() would also cut at U+2028.
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                yield f"line {number}", ValueError(f"not JSON at column {error.colno}: {error.msg}")


def _json_array(text: str) -> _Raw:
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: not JSON: {error.msg}") from error
    for number, row in enumerate(rows, 1):
        yield f"item {number}", row


def _table(text: str, required: Sequence[str]) -> _Raw:
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    skipped, delimiter, header = _header(lines, required)
    names = list(map(_name, header))
    reader = csv.reader(lines[skipped:], delimiter=delimiter, strict=True, skipinitialspace=True)
    start = skipped + 1
    try:
        for cells in reader:
            if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
                row: object = ValueError(f"{len(cells)} cells under {len(names)} columns")
            else:
                pairs = zip(header, map(Cell, cells), strict=False)
                row = {name: cell for name, cell in pairs if _name(name) or cell}
            if "".join(cells).strip() and list(map(_name, cells)) != names:
                yield f"line {start}", row
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {start}: broken quoting: {error}") from error


def _header(lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the most columns: its number, its delimiter and its cells."""
    rows = (
        (number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(lines[:_HEADER_LINES], 1)
        for delimiter in ",;\t|"
    )
    candidates = [row for row in rows if {*required} <= {*map(_name, row[2]), *_implied(row[2])}]
    if not candidates:
        raise ValueError(f"line 1: no header names the columns {' and '.join(required)}")
    best = max(candidates, key=lambda found: len(_KNOWN & {*map(_name, found[2])}))
    names = list(map(_name, best[2]))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"line {best[0]}: two columns give the {repeated[0]}")
    return best[0], best[1], list(map(_plain, best[2]))


def _plain(column: str) -> str:
    return column.strip().strip('"').lower()


def _name(column: str) -> str:
    return _ALPACA.get(_plain(column), _plain(column))
