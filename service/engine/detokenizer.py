"""Turns generated tokens into text that is safe to send."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back part of a character, and text that may turn out to begin a stop string.

    Invalid bytes become U+FFFD. A character that the token limit cuts short is dropped.
    """

    def __init__(self, stops: Sequence[str] = (), strip_space: bool = False):
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops, self._strip_space = stops, strip_space
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes, last: bool = False) -> str:
        """The text that `piece` settles."""
        if piece and self._strip_space:
            piece, self._strip_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece)
        # The stop that is complete first wins, so the result does not depend on token boundaries.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        cut = len(text) if last else self._undecided(text)
        self._held = text[cut:]
        return text[:cut]

    def _undecided(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
