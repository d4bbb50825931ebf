"""Swaps the small preset's content model twenty times under eight streams.

python -m benchmarks.swaps
"""

import itertools
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from alignment.merging import merge
from benchmarks.forks import noisy_fork, save_fork, smollm2
from service.admin_client import AdminClient
from service.bench.process import running_server
from service.client import Client
from service.errors import SidegateError

SWAPS, STREAMS = 20, 8


def stream(app: Client, stop: threading.Event, number: int) -> Counter[str]:
    """Counts the answers by the model that gave them, and the failures."""
    outcomes = Counter[str]()
    for index in itertools.takewhile(lambda _: not stop.is_set(), range(10_000)):
        record = f"id: {number}-{index}, city: Porto, job: florist"
        try:
            *_, done = app.stream(record, "Return the job.", max_new_tokens=16, ignore_eos=True)
            outcomes[done.model_dump()["checkpoints"]["content"]] += 1
        except SidegateError as error:
            outcomes[f"failed: {error}"] += 1
    return outcomes


def main(root: Path) -> None:
    base, instruct = smollm2("360M")
    merge(base, instruct, save_fork(noisy_fork(base, 0.03), base, root / "fork"), root / "merged")
    stop, seconds, resident = threading.Event(), [], []
    # The prefix cache takes memory as it fills. A small one is full before the first swap ends.
    with (
        running_server("--admin-key=bench", "--kv-tokens=1024") as (url, process),
        AdminClient(url, "bench") as admin,
        Client(url) as app,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        admin.publish(root / "merged", "fork")
        clients = [pool.submit(stream, app, stop, number) for number in range(STREAMS)]
        try:
            for name in itertools.islice(itertools.cycle(["fork", "startup"]), SWAPS):
                start = time.perf_counter()
                admin.activate(name)
                seconds.append(time.perf_counter() - start)
                time.sleep(2)  # The old model's last streams finish.
                resident.append(psutil.Process(process.pid).memory_info().rss / 1e6)
        finally:
            stop.set()
        outcomes = sum((client.result() for client in clients), Counter[str]())
    print(f"Requests: {dict(outcomes)}")
    print(f"A swap takes {median(seconds):.1f} s")
    print("Resident MB after each:", *(f"{size:.0f}" for size in resident))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
