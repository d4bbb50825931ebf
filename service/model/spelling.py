"""Splits a context and a content into the words that the pointer can copy."""

import re
from functools import lru_cache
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


class Words(NamedTuple):
    """The context's words and then the content's. Marks of punctuation count as words."""

    spellings: Tensor
    """[words, FORMS, 1 + LONGEST]: the last token of the word before, then its own; -1 pads."""
    links: Tensor
    """[words, 3]: the word's first place in the other text or -1; 1 if it is the content's; and 1
    if a space precedes it."""


class Speller:
    def __init__(self, tokenizer: Tokenizer):
        @lru_cache(1 << 16)
        def spell(word: str) -> np.ndarray[Any, Any]:
            cases = word, word.upper(), word.lower(), word.capitalize()
            forms = [space + case for case in cases for space in ("", " ")]
            tokens = {form: tokenizer.encode_short(form) or [-1] for form in {*forms}}
            padded = ([*tokens[form][-1:], *tokens[form], *[-1] * LONGEST] for form in forms)
            return np.array([row[: 1 + LONGEST] for row in padded], np.int32)

        self._spell = spell

    def __call__(self, context: str, content: str) -> Words:
        first, second = ([*_WORD.findall(text), ("", _BREAK)] for text in (context, content))
        links = []
        for side, (own, other, start) in enumerate(
            [(first, second, len(first)), (second, first, 0)]
        ):
            places = {w.casefold(): i for i, (_, w) in reversed(list(enumerate(other, start)))}
            del places[_BREAK]
            links += [(places.get(word.casefold(), -1), side, len(space)) for space, word in own]
        spellings = np.array([self._spell(word) for _, word in first + second])
        spellings[:, :, 0] = np.roll(spellings[:, :, 0], 1, axis=0)
        return Words(torch.from_numpy(spellings), torch.from_numpy(np.array(links)))
