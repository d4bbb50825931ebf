"""A real server in a child process."""

import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from service.errors import SidegateError
from service.options import READY

_LAST_LINES = 10


def _show_problems(line: str) -> None:
    if '"level": "info"' not in line:
        sys.stderr.write(line)


@contextmanager
def running_server(
    *arguments: str, log: Callable[[str], object] = _show_problems
) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Start `sidegate serve` on a free port, and yield its URL once it is ready.

    Its store is a scratch folder, unless the arguments name one. `log` gets its later lines.
    """
    command = [sys.executable, "-m", "service", "serve", "--host=127.0.0.1", "--port=0"]
    with (
        tempfile.TemporaryDirectory() as store,
        subprocess.Popen(
            [*command, f"--store={store}", *arguments], stderr=subprocess.PIPE, text=True
        ) as process,
    ):
        try:
            said = []
            for line in process.stderr or ():
                if line.startswith(READY):
                    break
                said.append(line)
            else:
                status, last = process.wait(), "".join(said[-_LAST_LINES:]).strip()
                raise SidegateError(f"The server did not start, and ended with {status}:\n{last}")
            # A full pipe would block the server.
            forward = threading.Thread(target=deque, args=[map(log, process.stderr or ()), 0])
            forward.start()
            try:
                yield line.removeprefix(READY).strip(), process
            finally:
                process.terminate()
                forward.join()
        finally:
            process.kill()
