"""Writes answers as OpenAI's objects and chunks."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from service.api.openai.bodies import Body
from service.schemas import Answer, Done, Token

Json = dict[str, Any]


class Reply(ABC):
    """To one request. `kinds` are its id's prefix, and the names of its object and its chunks."""

    kinds: tuple[str, str, str]
    opening: ClassVar[Json | None] = None
    """Each answer's first chunk. OpenAI's client would count any log-probabilities in it twice."""

    def __init__(self, body: Body, request_id: str):
        self._head = {
            "id": f"{self.kinds[0]}-{request_id}",
            "created": int(time.time()),
            "model": body.model,
        }
        self._options, self._streamed = body.stream_options, 0
        self._begun: set[int] = set()

    def whole(self, results: Sequence[Done]) -> Json:
        choices = [
            {"index": index, "finish_reason": answer.finish_reason}
            | self._whole(index, answer.text, answer.tokens or [])
            for index, answer in enumerate(_answers(results))
        ]
        return self._head | {"object": self.kinds[1], "choices": choices, "usage": _usage(results)}

    def chunks(self, tokens: Sequence[Token]) -> Iterator[Json]:
        for token in tokens:
            if (index := token.index or 0) not in self._begun and self.opening:
                yield self._chunk(index, None, self.opening)
            self._begun.add(index)
            self._streamed += 1
            if token.text or token.bytes:
                yield self._chunk(index, None, self._piece(index, token.text, [token]))

    def closing(self, results: Sequence[Done]) -> Iterator[Json]:
        for index, answer in enumerate(_answers(results)):
            yield self._chunk(index, answer.finish_reason, self._piece(index, "", []))
        if self._options.include_usage:
            yield self._head | {"object": self.kinds[2], "choices": [], "usage": _usage(results)}

    def _chunk(self, index: int, reason: str | None, piece: Json) -> Json:
        choices = [{"index": index, "finish_reason": reason} | piece]
        chunk = self._head | {"object": self.kinds[2], "choices": choices}
        if self._options.continuous_usage_stats:
            return chunk | {"usage": {"completion_tokens": self._streamed}}
        return chunk | {"usage": None} if self._options.include_usage else chunk

    @abstractmethod
    def _whole(self, index: int, text: str, tokens: Sequence[Token]) -> Json: ...

    @abstractmethod
    def _piece(self, index: int, text: str, tokens: Sequence[Token]) -> Json: ...


class ChatReply(Reply):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _whole(self, index: int, text: str, tokens: Sequence[Token]) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(tokens)}

    def _piece(self, index: int, text: str, tokens: Sequence[Token]) -> Json:
        return {"delta": {"content": text} if text else {}, "logprobs": self._logprobs(tokens)}

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        content = [
            {"token": _spelling(token), "logprob": token.logprob, "bytes": token.bytes}
            | {
                "top_logprobs": [
                    {"token": one.text, "logprob": one.logprob, "bytes": one.bytes}
                    for one in token.top_logprobs or ()
                ]
            }
            for token in tokens
            if token.bytes
        ]
        return {"content": content, "refusal": None} if _scored(tokens) else None


class CompletionReply(Reply):
    kinds = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Body, request_id: str):
        super().__init__(body, request_id)
        self._written: Counter[int] = Counter()

    def _whole(self, index: int, text: str, tokens: Sequence[Token]) -> Json:
        return self._piece(index, text, tokens)

    def _piece(self, index: int, text: str, tokens: Sequence[Token]) -> Json:
        spelt, offsets = [token for token in tokens if token.bytes], []
        for token in tokens:
            offsets += [self._written[index]] * bool(token.bytes)
            self._written[index] += len(token.text)
        logprobs = {
            "tokens": list(map(_spelling, spelt)),
            "token_logprobs": [token.logprob for token in spelt],
            "top_logprobs": [
                {one.text: one.logprob for one in reversed(token.top_logprobs or [])}
                | {_spelling(token): token.logprob}
                for token in spelt
            ],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs if _scored(tokens) else None}


def _scored(tokens: Sequence[Token]) -> bool:
    return any(token.logprob is not None for token in tokens)


def _spelling(token: Token) -> str:
    return bytes(token.bytes or ()).decode(errors="replace")


def _answers(results: Sequence[Done]) -> list[Answer]:
    return [answer for done in results for answer in done.answers]


def _usage(results: Sequence[Done]) -> Json:
    """The context counts as prompt, as a system message would."""
    each = [done.usage for done in results]
    prompt = sum(one.context_tokens + one.content_tokens for one in each)
    cached = sum(one.cached_context_tokens + one.cached_content_tokens for one in each)
    completion = sum(one.generated_tokens for one in each)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
