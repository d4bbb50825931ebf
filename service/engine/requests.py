"""Checks requests against the models and a gate, and turns them into jobs."""

from collections.abc import Callable
from functools import cache

from service.engine.ablation import DECOYS, Comparison
from service.engine.jobs import Generation, Scoring, Steer
from service.errors import GateMismatch, TooLong
from service.model.pair import ModelPair
from service.model.prompts import Mode
from service.schemas import AblateRequest, GenerateRequest, SteeredRequest, Token
from service.store.gates import Checkpoint

_Tokens = tuple[int, ...]


class JobBuilder:
    """Builds one request's jobs. Items that differ only in their context share the other two."""

    def __init__(self, models: ModelPair):
        self.models = models
        self._scorings: dict[tuple[_Tokens, Steer | None, _Tokens], Scoring] = {}

    def generation(
        self,
        request: GenerateRequest,
        gate: Checkpoint | None,
        on_token: Callable[[Token], object] | None = None,
    ) -> Generation:
        prompts, mode = self.models.content.prompts, _mode(request)
        steer = self._steer(request, request.context, mode, gate)
        prompt = prompts.prompt(request.content, mode, "" if steer else request.context)
        prompts.check_fits(len(prompt), request.max_new_tokens, "max_new_tokens")
        return Generation(self.models.content, prompt, steer, request, on_token)

    def comparison(self, item: AblateRequest, gate: Checkpoint | None) -> Comparison:
        prompts = self.models.content.prompts
        mode = "raw" if item.target is None else _mode(item)

        @cache
        def tokens(system: str) -> tuple[_Tokens, _Tokens]:
            if item.target is None:
                prompt, answer = prompts.raw_continuation(item.content, system)
            else:
                prompt, answer = (
                    prompts.prompt(item.content, mode, system),
                    prompts.answer(item.target),
                )
            return tuple(prompt), tuple(answer)

        def under(context: str) -> Scoring:
            steer = self._steer(item, context, mode, gate)
            prompt, answer = tokens("" if steer else context)
            prompts.check_fits(len(prompt), len(answer), "scored tokens")
            if (key := (prompt, steer, answer)) not in self._scorings:
                self._scorings[key] = Scoring(self.models.content, [*prompt], steer, [*answer])
            return self._scorings[key]

        steered, decoy = under(item.context), item.decoy_context
        if decoy is None and (item.context or item.context_mode == "prompt" or _reads(gate, mode)):
            decoy = next(text for text in DECOYS if text != item.context)
        return Comparison(steered, under(""), None if decoy is None else under(decoy))

    def _steer(
        self, request: SteeredRequest, context: str, mode: Mode, gate: Checkpoint | None
    ) -> Steer | None:
        if not context or request.context_mode == "prompt":
            return None
        if gate is None:
            raise GateMismatch(
                "No trained gate fits these models. Train one with `sidegate train --out DIR` and "
                'serve it with `--gate DIR`, or send `"context_mode": "prompt"`.'
            )
        manifest = gate.manifest
        if not _reads(gate, mode):
            raise GateMismatch(
                f"The gate {gate.name} was trained for {' and '.join(manifest.modes)} mode, not "
                f"{mode}. Raw mode is `template: false`, or an ablation without a target."
            )
        count = self.models.context.count_tokens(context)
        if count > manifest.max_context_tokens:
            raise TooLong(
                f"The context has {count} tokens; the gate {gate.name} was trained for at most "
                f"{manifest.max_context_tokens}."
            )
        return Steer(gate, context, count)


def _mode(request: SteeredRequest) -> Mode:
    return "chat" if request.template else "raw"


def _reads(gate: Checkpoint | None, mode: Mode) -> bool:
    return gate is not None and mode in gate.manifest.modes
