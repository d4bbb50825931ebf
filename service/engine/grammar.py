"""Holds an answer to a JSON schema, with llguidance."""

import json
import threading
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from service.errors import InvalidInput
from service.model.content import ContentModel

# With free white space, a model that dislikes the next key can write spaces for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_vocabularies: WeakKeyDictionary[ContentModel, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


class Grammar:
    def __init__(self, matcher: LLMatcher, size: int):
        self._matcher, self._size = matcher, size
        self._look_ahead()

    @classmethod
    def compile(cls, schema: dict[str, Any], model: ContentModel) -> Self:
        """A keyword that cannot be enforced is refused."""
        with _building:
            if model not in _vocabularies:
                stops = sorted(model.prompts.stop_tokens)
                _vocabularies[model] = LLTokenizer(
                    model.tokenizer.to_json(), model.tokenizer.size, stops
                )
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), _LAYOUT)
        except ValueError as error:
            raise _refusal(str(error)) from error
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(_vocabularies[model], grammar, log_level=0, limits=limits)
        return cls(matcher, model.tokenizer.size)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def _look_ahead(self) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())
        self.banned = np.unpackbits(bits, count=self._size, bitorder="little") == 0
        """For each token, whether it cannot come next."""


def _refusal(cause: str) -> InvalidInput:
    return InvalidInput(f"The JSON schema cannot be enforced: {cause[:300]}", code="invalid_schema")
