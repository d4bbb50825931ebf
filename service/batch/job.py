"""Keeps a server busy with a file's requests."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from service.batch.results import Results
from service.batch.tasks import Route, Task, read_tasks
from service.client import AsyncClient
from service.errors import InvalidInput, SidegateError, Unavailable
from service.rows import Fields

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0
_OUTAGE_SECONDS = 60  # How long a server that has gone away is waited for.


class Summary(BaseModel):
    rows: int
    resumed: int
    failed: int
    first_error: str | None


def run(
    route: Route,
    source: Path,
    target: Path,
    options: Fields,
    url: str,
    api_key: str | None,
    concurrency: int,
    progress: Callable[..., Any],
) -> Summary:
    """The same call resumes a job that was interrupted, and retries the rows that failed."""
    tasks = read_tasks(route, source, options)
    results = Results(route, target, tasks)

    async def work(client: AsyncClient, queue: Iterator[Task], bar: Any) -> None:
        for task in queue:
            outcome = await _send(client, route, task.request)
            if isinstance(outcome, SidegateError):
                results.errors[task.fingerprint] = outcome
            else:
                results.record(task, outcome)
            bar.update()

    async def work_together(left: list[Task]) -> None:
        async with AsyncClient(url, api_key) as client:
            await client.info()  # A wrong URL or key fails here, at once.
            with progress(None, "Rows", len(tasks), len(tasks) - len(left)) as bar:
                queue = iter(left)
                try:
                    async with asyncio.TaskGroup() as group:
                        for _ in range(min(concurrency, len(left))):
                            group.create_task(work(client, queue, bar))
                except* (SidegateError, OSError) as stopped:
                    message = f"{stopped.exceptions[0]} Repeat the command to resume."
                    raise Unavailable(message) from stopped

    with results.opened():
        resumed = len(results.done)
        if left := [task for task in tasks if task.fingerprint not in results.done]:
            asyncio.run(work_together(left))
    failures = [f"{t.place}: {e}" for t in tasks if (e := results.errors.get(t.fingerprint))]
    first = failures[0] if failures else None
    return Summary(rows=len(tasks), resumed=resumed, failed=len(failures), first_error=first)


async def _send(
    client: AsyncClient, route: Route, request: Fields | InvalidInput
) -> Fields | SidegateError:
    """The result, or the row's own error. What would fail every row is raised."""
    if isinstance(request, InvalidInput):
        return request
    pause, deadline = _FIRST_PAUSE, None
    while True:
        try:
            return (await getattr(client, route)(**request)).model_dump()
        except SidegateError as error:
            if error.status in (401, 403):
                raise
            if error.status not in (429, 502, 503, 504) or error.code == "out_of_memory":
                return error
            deadline = (
                None if error.status == 429 else deadline or time.monotonic() + _OUTAGE_SECONDS
            )
            if deadline and time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause * random.uniform(1, 2))
        pause = min(2 * pause, _LONGEST_PAUSE)
