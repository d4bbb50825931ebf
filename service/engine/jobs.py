"""A request's state while the engine works on it."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from service.engine.detokenizer import Detokenizer
from service.engine.drafts import Drafter
from service.engine.rules import Rules
from service.engine.sampler import Choice, Sampling
from service.engine.scheduler import Sequence
from service.model.content import ContentModel
from service.model.memory import Memory
from service.model.spelling import Words
from service.schemas import Answer, Candidate, Checkpoints, Done, GenerateRequest, Token, Usage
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


class Row(NamedTuple):
    """At one answer position: the token that follows, and its figures."""

    token: int
    logprob: float
    gate: float
    likeliest: list[float]
    """Tokens and their log-probabilities, in turn."""


class Job(Sequence, Generic[T]):
    """A sequence with a result. Cancelling `future` frees its place within a step."""

    def __init__(
        self, model: ContentModel, prompt: list[int], steer: Steer | None, length: int, caller: str
    ):
        """A job shares cache entries only with those of the same model and `caller`."""
        self.caller = caller
        super().__init__(prompt, model.key + caller.encode(), steer.instruction if steer else None)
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


AnyJob = Job[Any]


class Scoring(Job[list[float]]):
    """Finds the log-probability of each token of a given answer."""

    def __init__(
        self,
        model: ContentModel,
        prompt: list[int],
        steer: Steer | None,
        answer: list[int],
        caller: str = "",
    ):
        super().__init__(model, prompt, steer, len(prompt) + len(answer) - 1, caller)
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
        limit: int,
        index: int,
        rules: Rules | None,
        caller: str,
    ):
        """Writes the request's answer number `index`, of up to `limit` tokens."""
        super().__init__(model, prompt, steer, len(prompt) + limit - 1, caller)
        self.request, self._on_token, self._limit = request, on_token, limit
        self._index = index if request.n > 1 else None
        self.sampling = Sampling(request, model.tokenizer.size, index, rules)
        self._text = Detokenizer(request.stop, request.template and model.tokenizer.adds_space)
        self.generated: list[Token] = []
        self._drafter = Drafter(self.instruction.tokens + prompt)

    @property
    def runs_ahead(self) -> bool:
        """Whether its next step can start before this one's token is known."""
        return not (self._drafter.streak or self._follows_tokens)

    @property
    def _follows_tokens(self) -> bool:
        return self.sampling.rules is not None and self.sampling.rules.follow_tokens

    def guess(self, limit: int) -> list[int]:
        return [] if self._follows_tokens else self._drafter.guess(limit)

    def choice(self, position: int) -> Choice:
        """A draw depends on its position alone, so checking guesses changes no token."""
        known = position + 1 < len(self.tokens)
        return super().choice(position) if known else (self.sampling, position - self.boundary)

    def accept(self, row: Row) -> Done | None:
        """Take and deliver the next token, and return the result after the last."""
        request, token = self.request, row.token
        ended = token in self.model.prompts.stop_tokens and not request.ignore_eos
        last = ended or len(self.generated) + 1 == self._limit
        piece = b"" if ended else self.model.tokenizer.token_bytes(token)
        event = Token(
            text=self._text.push(piece, last),
            id=token,
            index=self._index,
            gate=row.gate if request.record_gates else None,
        )
        if request.logprobs or request.top_logprobs:
            event.logprob, event.bytes = row.logprob, list(piece)
            event.top_logprobs = self._candidates(row.likeliest[: 2 * request.top_logprobs]) or None
        if self.sampling.rules and not last:
            self.sampling.rules.push(token)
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
            tokens=self.generated if event.logprob is not None or request.record_gates else None,
        )

    def _candidates(self, numbers: list[float]) -> list[Candidate]:
        candidates = []
        for token, logprob in zip(map(int, numbers[::2]), numbers[1::2], strict=True):
            piece = self.model.tokenizer.token_bytes(token)
            text = piece.decode(errors="replace")
            candidates.append(Candidate(text=text, id=token, bytes=list(piece), logprob=logprob))
        return candidates


def join(each: list[Done]) -> Done:
    """The result of a request with several answers."""
    usage = each[0].usage.model_copy(
        update={"generated_tokens": sum(one.usage.generated_tokens for one in each)}
    )
    choices = [Answer(text=d.text, finish_reason=d.finish_reason, tokens=d.tokens) for d in each]
    return each[0].model_copy(update={"usage": usage, "choices": choices})
