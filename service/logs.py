"""The server's log: one JSON object a line, on standard error, with none of the users' text."""

import atexit
import json
import logging
import queue
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

_BACKLOG = 10_000
_SILENT_ON_INPUT = (RuntimeError, OSError, MemoryError)
"""What torch and the system raise. Any other message might quote a request."""


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
        } | getattr(record, "fields", {})
        if record.exc_info and (error := record.exc_info[1]):
            said = f": {error}" if isinstance(error, _SILENT_ON_INPUT) else ""
            frames = traceback.extract_tb(error.__traceback__)
            entry["exception"] = type(error).__name__ + said
            entry["stack"] = [f"{one.filename}:{one.lineno} {one.name}" for one in frames]
        return json.dumps(entry)


class _Dropping(QueueHandler):
    """A reader that stalls loses lines, and stops no request."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


def start() -> None:
    lines: queue.Queue[logging.LogRecord] = queue.Queue(_BACKLOG)
    handler = _Dropping(lines)
    handler.setFormatter(_Json())
    for name, level in (("service", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
    (listener := QueueListener(lines, logging.StreamHandler())).start()
    atexit.register(listener.stop)
