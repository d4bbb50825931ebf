"""Which KV pages are free, in use, or kept as a cached prompt prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

PAGE_SIZE = 16
SCRATCH_PAGE = 0
"""Never allocated: the rows that pad a CUDA graph's batch write here."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def prefix_keys(tokens: Sequence[int], salt: bytes) -> list[bytes]:
    """A key for each page of `tokens`, which covers every token up to the page's end."""
    keys, digest = [], hashlib.sha256(salt)
    for start in range(0, len(tokens), PAGE_SIZE):
        digest.update(array("q", tokens[start : start + PAGE_SIZE]))
        keys.append(digest.digest())
    return keys


class PagePool:
    """Reference-counted pages. A published page outlives its users until its space is needed."""

    def __init__(self, size: int):
        self.size = size
        self._free = list(range(size, SCRATCH_PAGE, -1))
        self._users = [0] * (size + 1)
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unused, oldest first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def acquire(self, count: int, keys: Sequence[bytes] = ()) -> tuple[list[int], int] | None:
        """`count` pages, and how many of them are cached ones for the leading `keys`.

        Returns None, changing nothing, if there is no room.
        """
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        hits = len(pages)
        if count - hits > self.available - sum(page in self._idle for page in pages):
            return None
        for page in pages:
            self._idle.pop(page, None)
        pages += [self._free.pop() if self._free else self._evict() for _ in range(count - hits)]
        for page in pages:
            self._users[page] += 1
        return pages, hits

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix's tail is evicted before its head.
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self) -> None:
        """Drop every cached prefix."""
        self._free += self._idle
        for table in (self._idle, self._page_of, self._key_of):
            table.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
