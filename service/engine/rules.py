"""What changes an answer's logits before sampling: biases, penalties and a grammar."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from service.engine.grammar import Grammar
from service.errors import InvalidInput
from service.model.content import ContentModel
from service.model.placement import upload
from service.schemas import GenerateRequest


class Rules:
    """Of one answer. The repetition penalty counts the prompt too; the other two do not."""

    def __init__(self, request: GenerateRequest, prompt: Iterable[int], grammar: Grammar | None):
        self._request, self._grammar = request, grammar
        self._biases = {int(token): bias for token, bias in request.logit_bias.items()}
        self._seen = set(prompt) if request.repetition_penalty != 1 else None
        self._counted = bool(request.presence_penalty or request.frequency_penalty)
        self._counts: Counter[int] = Counter()
        self.follow_tokens = bool(self._seen or self._counted or grammar)
        """Whether they depend on the answer so far."""

    def push(self, token: int) -> None:
        if self._seen:
            self._seen.add(token)
        if self._counted:
            self._counts[token] += 1
        if self._grammar:
            self._grammar.push(token)

    def apply(self, logits: Tensor) -> None:
        """Change one row in place."""
        request, device = self._request, logits.device
        if self._seen:
            tokens, penalty = upload(np.array([*self._seen]), device), request.repetition_penalty
            old = logits[tokens]
            logits[tokens] = (old / penalty).where(old > 0, old * penalty)
        penalties = {
            token: -request.presence_penalty - count * request.frequency_penalty
            for token, count in self._counts.items()
        }
        for added in filter(None, (self._biases, penalties)):
            values = upload(np.array([*added.values()], np.float32), device)
            logits.index_add_(0, upload(np.array([*added]), device), values)
        if self._grammar:
            logits.masked_fill_(upload(self._grammar.banned, device), -math.inf)


def rules_for(
    request: GenerateRequest, model: ContentModel, prompt: list[int]
) -> list[Rules | None]:
    """For each of the request's answers; None if it needs none."""
    if (highest := max(map(int, request.logit_bias), default=0)) >= model.tokenizer.size:
        raise InvalidInput(
            f"logit_bias names the token {highest}; the ids end at {model.tokenizer.size - 1}."
        )
    grammar = None
    if request.json_schema is not None:
        if request.ignore_eos:
            raise InvalidInput("ignore_eos cannot go with a JSON schema, which ends the answer.")
        grammar = Grammar.compile(request.json_schema, model)
    each = (Rules(request, prompt, grammar and grammar.copy()) for _ in range(request.n))
    return [rules if rules.follow_tokens or request.logit_bias else None for rules in each]
