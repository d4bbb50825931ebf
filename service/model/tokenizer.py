"""Text to tokens and tokens to bytes, such that users' text can never spell a control token."""

import hashlib
import json
import re
import secrets
from functools import cached_property
from typing import Any

import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from service.errors import InvalidInput, TooLong

_MARKUP = re.compile(r"\s*(<.+>|\[.+\])\s*")
_PUNCTUATED = re.compile(r"[^\w\s]\w|\w[^\w\s]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}


class Tokenizer:
    """An immutable copy of a transformers tokenizer, safe to share between threads.

    A control token is an added token that is special, looks like markup, or is a marker in the chat
    template. Its own spelling is encoded as ordinary text. Only its alias, a random string that
    never leaves the process, produces it; `controls` maps spellings to aliases.
    """

    def __init__(self, name: str, source: Any):
        if not hasattr(source, "backend_tokenizer"):
            raise InvalidInput(f"{name} needs a tokenizer.json, the `tokenizers` library's format.")
        self.name = name
        self._decoder = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
        self.vocabulary: dict[str, int] = self._decoder.get_vocab()
        self.size = max(self.vocabulary.values()) + 1
        self._longest_token = max(map(len, self.vocabulary))
        self._added = self._decoder.get_added_tokens_decoder()
        self._byte_level = isinstance(self._decoder.decoder, tokenizers.decoders.ByteLevel)

        template = str(source.chat_template or "")
        controls = {
            token.content: token
            for token in self._added.values()
            if token.special
            or _MARKUP.fullmatch(token.content)
            or (token.content in template and _PUNCTUATED.search(token.content))
        }
        self.controls = {spelling: f"<{secrets.token_hex(16)}>" for spelling in controls}
        self._encoder = self._encoder_without(controls)
        self._encoder.add_tokens(
            [
                tokenizers.AddedToken(
                    self.controls[spelling], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for spelling, t in controls.items()
            ]
        )
        self._aliased = {
            self._encoder.token_to_id(alias): self.vocabulary[spelling]
            for spelling, alias in self.controls.items()
        }

    def _encoder_without(self, controls: dict[str, Any]) -> tokenizers.Tokenizer:
        spec = json.loads(self._decoder.to_str()) | {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            token["special"] = token["content"] in controls
        if spec["model"]["type"] == "Unigram":  # It would pick a control token as a likely piece.
            pieces = spec["model"]["vocab"]
            spec["model"]["vocab"] = [[p, -1e6 if p in controls else score] for p, score in pieces]
        encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
        encoder.encode_special_tokens = True
        return encoder

    @cached_property
    def digest(self) -> str:
        """Identifies which token each id stands for."""
        return hashlib.sha256(json.dumps(sorted(self.vocabulary.items())).encode()).hexdigest()

    def to_json(self) -> str:
        """In the `tokenizers` library's format."""
        return self._decoder.to_str()

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """Token ids; `framed` adds what the tokenizer puts around a whole text, such as BOS."""
        # The batch call releases the GIL, so a long text does not stall the engine.
        ids = self._encoder.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return [self._aliased.get(token, token) for token in ids]

    def encode_each(self, words: list[str]) -> list[list[int]]:
        """Each word's token ids, as if it stood alone. One call leaves the GIL free throughout."""
        (done,) = self._encoder.encode_batch(
            [words], is_pretokenized=True, add_special_tokens=False
        )
        each: dict[int | None, list[int]] = {place: [] for place in range(len(words))}
        for place, token in zip(done.word_ids, done.ids, strict=True):
            each[place].append(token)
        return list(each.values())

    def refuse_oversized(self, text: str, limit: int, what: str) -> None:
        """Refuse, without tokenising it, text that cannot possibly fit in `limit` tokens."""
        if len(text) > limit * self._longest_token:
            raise TooLong(f"The {what} has {len(text)} characters, far more than {limit} tokens.")

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to running text. It may be part of a character."""
        if added := self._added.get(token):
            return b"" if added.special else str(added.content).encode()
        piece = self._decoder.id_to_token(token) or ""
        if self._byte_level:
            return b"".join(_BYTE_OF.get(char) or char.encode() for char in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoders strip the first token's space, so read the second of two.
        once = self._decoder.decode([token])
        return str(self._decoder.decode([token, token])[len(once) :]).encode()

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    @cached_property
    def adds_space(self) -> bool:
        """Whether encoding puts a space before the text, as SentencePiece does."""
        return self.decode(self.encode("a")).startswith(" ")

    def check_round_trip(self) -> None:
        sample = "def f(x):\n    return x + 1"
        result = self.decode(self.encode(sample))
        if result.removeprefix(" ") != sample:
            raise InvalidInput(
                f"The tokenizer of {self.name} turns {sample!r} into {result!r}. "
                "Check its tokenizer.json, or upgrade transformers."
            )
