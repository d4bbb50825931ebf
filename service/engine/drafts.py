"""Guesses an answer's next tokens from where its last few occurred before."""

from collections.abc import Iterable

_MATCHES = (8, 4, 2)
_GROWTH = 4


class Drafter:
    """It predicts each token for free, and offers guesses only once predictions come true."""

    def __init__(self, seen: Iterable[int]):
        self._text = "".join(map(chr, seen))  # As a string, the tokens are searched in C.
        self._source = -1
        self.streak = 0
        """How many of the latest tokens it predicted."""

    def push(self, token: int) -> None:
        text = self._text = self._text + chr(token)
        if self._source >= 0 and text[self._source] == text[-1]:
            self._source, self.streak = self._source + 1, self.streak + 1
            return
        self._source, self.streak = -1, 0
        for length in _MATCHES:
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                self._source, self.streak = found + length, length // _MATCHES[1]
                return

    def guess(self, limit: int) -> list[int]:
        count = max(min(limit, _GROWTH * self.streak - 1), 0)
        return list(map(ord, self._text[self._source : self._source + count]))
