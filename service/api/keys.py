"""The keys that a server accepts."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

ADMIN = "admin"


@dataclass(frozen=True)
class Keys:
    """Only digests, so no log or cluster holds a key, and comparing shows not even its length."""

    digests: dict[str, bytes]
    """By caller: ADMIN, and the API keys' numbers from 1."""

    @classmethod
    def of(cls, admin: str, api: Sequence[str] = ()) -> Self:
        named = {ADMIN: admin} | {str(number): key for number, key in enumerate(api, 1)}
        return cls({name: _digest(key.encode()) for name, key in named.items()})

    @property
    def required(self) -> bool:
        """Whether apps need a key."""
        return len(self.digests) > 1

    def identify(self, authorization: bytes) -> str | None:
        scheme, _, key = authorization.partition(b" ")
        given = _digest(key)
        found = [name for name, known in self.digests.items() if hmac.compare_digest(given, known)]
        return found[0] if found and scheme.lower() == b"bearer" else None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()
