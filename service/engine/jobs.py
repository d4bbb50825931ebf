"""A request's state while the engine works on it."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from service.engine.detokenizer import Detokenizer
from service.engine.drafts import Drafter
from service.engine.sampler import Choice, Sampling
from service.engine.scheduler import Sequence
from service.model.content import ContentModel
from service.model.memory import Memory
from service.model.spelling import Words
from service.schemas import Checkpoints, Done, GenerateRequest, Token, Usage
from service.store.gates import Checkpoint

T = TypeVar("T")
_serials = itertools.count()


@dataclass(frozen=True)
class Steer:
    """A context, and the gate that will read it."""

    checkpoint: Checkpoint
    text: str
    tokens: int
    """Its length for the context model."""
    instruction: list[int]
    """Its tokens for the content model, if the gate has that model read it."""
    words: Words


@dataclass(frozen=True)
class Bound:
    """A job's encoded context."""

    memory: Memory
    cached: bool


class Job(Sequence, Generic[T]):
    """A sequence with a result. Cancelling `future` frees its place within a step."""

    def __init__(self, model: ContentModel, prompt: list[int], steer: Steer | None, length: int):
        super().__init__(prompt, model.key, steer.instruction if steer else None)
        self.model, self.steer, self.length = model, steer, length
        self.serial = next(_serials)
        self.bound: Bound | None = None
        self.future: Future[T] = Future()

    def choice(self, position: int) -> Choice:
        """How the token after an answer position is chosen."""
        return self.tokens[position + 1]

    @property
    def checkpoints(self) -> Checkpoints:
        gate = self.steer.checkpoint.name if self.steer else None
        return Checkpoints(content=self.model.name, gate=gate)


def settle(future: Future[T], outcome: T | BaseException) -> None:
    """End a future, unless its owner has just cancelled it."""
    with suppress(InvalidStateError):
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


AnyJob = Job[Any]


class Scoring(Job[list[float]]):
    """Finds the log-probability of each token of a given answer."""

    def __init__(
        self, model: ContentModel, prompt: list[int], steer: Steer | None, answer: list[int]
    ):
        super().__init__(model, prompt, steer, len(prompt) + len(answer) - 1)
        self.tokens += answer[:-1]
        self.answer = answer
        self._logprobs = [0.0] * len(answer)

    def choice(self, position: int) -> Choice:
        return self.answer[position - self.boundary]

    def accept(self, position: int, logprobs: list[float]) -> list[float] | None:
        """Record the scores from `position` on, and return all of them after the last."""
        start = position - self.boundary
        self._logprobs[start : start + len(logprobs)] = logprobs
        return self._logprobs if start + len(logprobs) == len(self.answer) else None


class Generation(Job[Done]):
    def __init__(
        self,
        model: ContentModel,
        prompt: list[int],
        steer: Steer | None,
        request: GenerateRequest,
        on_token: Callable[[Token], object] | None,
    ):
        super().__init__(model, prompt, steer, len(prompt) + request.max_new_tokens - 1)
        self.request, self._on_token = request, on_token
        self.sampling = Sampling(request, model.tokenizer.size)
        self._text = Detokenizer(request.stop, request.template and model.tokenizer.adds_space)
        self.generated: list[Token] = []
        self._drafter = Drafter(self.instruction.tokens + prompt)

    @property
    def guessing(self) -> bool:
        return self._drafter.streak > 0

    def guess(self, limit: int) -> list[int]:
        return self._drafter.guess(limit)

    def choice(self, position: int) -> Choice:
        """A draw depends on its position alone, so checking guesses changes no token."""
        known = position + 1 < len(self.tokens)
        return super().choice(position) if known else (self.sampling, position - self.boundary)

    def accept(self, token: int, logprob: float, gate: float) -> Done | None:
        """Take and deliver the next token, and return the result after the last."""
        request = self.request
        ended = token in self.model.prompts.stop_tokens and not request.ignore_eos
        last = ended or len(self.generated) + 1 == request.max_new_tokens
        event = Token(
            text=self._text.push(b"" if ended else self.model.tokenizer.token_bytes(token), last),
            id=token,
            logprob=logprob if request.logprobs else None,
            gate=gate if request.record_gates else None,
        )
        self.computed = len(self.tokens)
        self.tokens.append(token)
        self._drafter.push(token)
        self.generated.append(event)
        if self._on_token:
            self._on_token(event)
        if not (last or self._text.stopped):
            return None
        context_tokens = self.steer.tokens if self.steer else 0
        return Done(
            text="".join(token.text for token in self.generated),
            finish_reason="stop" if ended or self._text.stopped else "length",
            checkpoints=self.checkpoints,
            usage=Usage(
                context_tokens=context_tokens,
                content_tokens=self.boundary + 1,
                generated_tokens=len(self.generated),
                cached_context_tokens=context_tokens if self.bound and self.bound.cached else 0,
                cached_content_tokens=self.cached,
            ),
            tokens=self.generated if request.logprobs or request.record_gates else None,
        )
