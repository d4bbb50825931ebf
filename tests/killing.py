"""Jobs that kill their own process at a chosen change to the disk."""

import hashlib
import itertools
import multiprocessing
import os
import signal
import sys

import torch

from alignment.merging import merge
from service.cli.training import train_with_progress
from service.store.store import Choice, Selection, Store
from service.training.examples import Example
from service.training.run import Plan
from tests.parts import ROWS, load_pair

_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.truncate")
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


def _dying(point, job, arguments):
    """Points come in pairs: just before a change, and at the first chance after it."""
    points, after = itertools.count(), False

    def watch(event, details):
        nonlocal after
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        changes = bool(writes or event in _CHANGES)
        if (changes or after) and event != "os.kill":
            after = changes
            if next(points) == point:
                os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(1)
    sys.addaudithook(watch)
    job(*arguments)


def was_killed(point, job, *arguments):
    """Whether the job reached that point; otherwise it has finished."""
    process = _processes.Process(target=_dying, args=(point, job, arguments))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def publish_and_activate(root, folder):
    store, files = Store(root), {}
    for path in sorted(folder.iterdir()):
        data = bytearray(path.read_bytes())
        files[path.name] = hashlib.sha256(data).hexdigest()
        with store.blobs.receive(files[path.name], len(data)) as write:
            write(data)
    store.choose("pair", Choice(active=Selection(gate=store.add("gate", files))))


def merge_into(out, models):
    merge(*models, out)


def train_into(out, folders):
    plan = Plan([Example(*row) for row in ROWS], "single", steps=40, injection=False, cache_disk=0)
    train_with_progress(load_pair(folders / "content", folders / "context"), plan, out)
