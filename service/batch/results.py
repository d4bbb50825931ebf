"""A job's output, and the journal beside it from which an interrupted job resumes."""

import csv
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from alignment.durable import put_in_place
from service import notebook
from service.batch.tasks import Route, Task
from service.errors import InvalidInput, SidegateError
from service.rows import Fields

_LOSSES = "loss_with_context", "loss_without_context", "loss_with_decoy_context"
_COLUMNS = {"generate": ("text", "finish_reason"), "ablate": (*_LOSSES, "contribution_pct")}
_OWN = "row", "input", "error", "fingerprint"
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class Results:
    """The output appears, whole, once every row has a result or an error."""

    def __init__(self, route: Route, path: Path, tasks: Sequence[Task]):
        self._route, self._path, self._tasks = route, path, tasks
        self._table = path.suffix.lower() == ".csv"
        self._journal = path.with_name(f"{path.name}.partial")
        self.done: dict[str, Fields] = {}
        self.errors: dict[str, SidegateError] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Take up what earlier runs finished. Rows that failed are tried again."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = self._path.with_name(f".{self._path.name}.lock")
        try:
            held = FileLock(lock).acquire(timeout=0)
        except Timeout as error:
            raise InvalidInput(f"Another job is writing {self._path}.") from error
        with held:
            try:
                self._resume()
                with notebook.appending(self._journal) as self._append:
                    yield
                self._write()
                self._journal.unlink()
            finally:
                lock.unlink(missing_ok=True)

    def record(self, task: Task, result: Fields) -> None:
        self._append(task.fingerprint, result)
        self.done[task.fingerprint] = result

    def _resume(self) -> None:
        wanted = {task.fingerprint for task in self._tasks}
        try:
            self.done = {row["fingerprint"]: self._result(row) for row in self._written()}
            ours = self.done.keys() <= wanted
        except (KeyError, TypeError, AttributeError, ValueError, csv.Error):
            ours = False
        if not ours:
            raise InvalidInput(
                f"{self._path} exists, and holds something other than results of these requests. "
                "Remove it, or choose another --output."
            )
        noted = notebook.read(self._journal)
        self.done |= {fingerprint: noted[fingerprint] for fingerprint in noted.keys() & wanted}

    def _written(self) -> Iterator[Fields]:
        if not self._path.exists():
            return
        csv.field_size_limit(max(self._path.stat().st_size, csv.field_size_limit()))
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file) if self._table else map(json.loads, file)
            if isinstance(rows, csv.DictReader) and (rows.fieldnames or _OWN)[-1] != _OWN[-1]:
                raise ValueError("These are not our columns.")
            yield from (row for row in rows if not (row["fingerprint"] and row.get("error")))

    def _result(self, row: Fields) -> Fields:
        if not self._table:
            return {name: value for name, value in row.items() if name not in _OWN}
        result = {name: row[name] for name in (*_COLUMNS[self._route], "choices") if row.get(name)}
        numbers = {name: float(result[name]) for name in result.keys() & _COLUMNS["ablate"]}
        return result | numbers

    def _write(self) -> None:
        staged = self._path.with_name(f".{self._path.name}.new")
        try:
            # Excel needs the byte-order mark to read UTF-8. A lone surrogate stays a JSON escape.
            encoding = "utf-8-sig" if self._table else "utf-8"
            with staged.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                (self._write_table if self._table else self._write_lines)(file)
            put_in_place(staged, self._path)
        finally:
            staged.unlink(missing_ok=True)

    def _write_lines(self, file: TextIO) -> None:
        for number, task in enumerate(self._tasks, 1):
            error = self.errors.get(task.fingerprint)
            failed = {"error": {"code": error.code, "message": str(error)}} if error else {}
            record = {"row": number, "input": task.fields} | (failed or self.done[task.fingerprint])
            print(
                json.dumps(record | {"fingerprint": task.fingerprint}, ensure_ascii=False),
                file=file,
            )

    def _write_table(self, file: TextIO) -> None:
        several = ["choices"] * any("choices" in result for result in self.done.values())
        results = [*_COLUMNS[self._route], *several]
        inputs = list(dict.fromkeys(name for task in self._tasks for name in task.fields))
        taken = {*results, *_OWN, "choices"}
        carried = [f"input_{name}" if name in taken else name for name in inputs]
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # Whatever the reader splits on.
        writer.writerow(map(_inert, ["row", *carried, *results, "error", "fingerprint"]))
        for number, task in enumerate(self._tasks, 1):
            result, error = (
                self.done.get(task.fingerprint, {}),
                self.errors.get(task.fingerprint, ""),
            )
            cells = [number, *map(task.fields.get, inputs), *map(result.get, results), str(error)]
            writer.writerow([*map(_inert, cells), task.fingerprint])


def _inert(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA) or value[:1] in ("\t", "\r")
    ):
        return f"'{value}"
    return value
