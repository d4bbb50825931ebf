"""Splits a context and a content into the words that the pointer can copy."""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from service.model.tokenizer import Tokenizer

FORMS, LONGEST = 8, 6
"""A word is spelt as written, in upper case, in lower case and capitalised, each without and with
a leading space. The content model finishes a spelling of more than LONGEST tokens unaided."""

_WORD = re.compile(r"( ?)([^\W\d_]{1,40}|\d{1,40}|\n|[^\w\s]{1,4}|_)")
_BREAK = "\n"
_MOST_KNOWN = 1 << 16
_Spelling = np.ndarray[Any, Any]


class Words(NamedTuple):
    """The context's words and then the content's. Marks of punctuation count as words."""

    spellings: Tensor
    """[words, FORMS, 1 + LONGEST]: the last token of the word before, then its own; -1 pads."""
    links: Tensor
    """[words, 3]: the word's first place in the other text or -1; 1 if it is the content's; and 1
    if a space precedes it."""


class Speller:
    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._known: dict[str, _Spelling] = {}

    def __call__(self, context: str, content: str) -> Words:
        first, second = ([*_WORD.findall(text), ("", _BREAK)] for text in (context, content))
        links = []
        for side, (own, other, start) in enumerate(
            [(first, second, len(first)), (second, first, 0)]
        ):
            places = {w.casefold(): i for i, (_, w) in reversed(list(enumerate(other, start)))}
            del places[_BREAK]
            links += [(places.get(word.casefold(), -1), side, len(space)) for space, word in own]
        spellings = np.array(self._spell([word for _, word in first + second]))
        spellings[:, :, 0] = np.roll(spellings[:, :, 0], 1, axis=0)
        return Words(torch.from_numpy(spellings), torch.from_numpy(np.array(links)))

    def _spell(self, words: list[str]) -> list[_Spelling]:
        if len(known := self._known) > _MOST_KNOWN:  # Another thread may still read the old one.
            known = self._known = {}
        if new := list(dict.fromkeys(word for word in words if word not in known)):
            cases = (c for w in new for c in (w, w.upper(), w.lower(), w.capitalize()))
            forms = [space + case for case in cases for space in ("", " ")]
            places = {form: place for place, form in enumerate(dict.fromkeys(forms))}
            each = self._tokenizer.encode_each(list(places))
            padding = [-1] * (1 + LONGEST)
            rows = np.array([(t[-1:] + t + padding)[: 1 + LONGEST] for t in each], np.int32)
            spelt = rows[[places[form] for form in forms]].reshape(len(new), FORMS, -1)
            known.update(zip(new, spelt, strict=True))
        return [known[word] for word in words]
