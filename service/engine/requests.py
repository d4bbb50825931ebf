"""Checks requests against the models and a gate, and turns them into jobs."""

import sys
from collections.abc import Callable, Hashable, Sequence

from service.engine.ablation import Comparison
from service.engine.jobs import Generation, Scoring, Steer
from service.engine.pages import PAGE_SIZE, pages_for
from service.engine.rules import rules_for
from service.errors import GateMismatch, TooLong
from service.model.pair import ModelPair
from service.model.prompts import DECOYS, Mode, Turn
from service.schemas import AblateRequest, GenerateRequest, SteeredRequest, Token
from service.store.gates import Checkpoint


class JobBuilder:
    """Builds one request's jobs. Items that differ only in their context share the other two."""

    def __init__(self, models: ModelPair, caller: str = ""):
        self.models, self._caller = models, caller
        self._tokens: dict[Hashable, tuple[list[int], list[int]]] = {}
        self._scorings: dict[Hashable, Scoring] = {}

    def generations(
        self,
        request: GenerateRequest,
        gate: Checkpoint | None,
        on_token: Callable[[Token], object] | None = None,
        history: Sequence[Turn] = (),
        kv_tokens: int = sys.maxsize,
    ) -> list[Generation]:
        """A job for each of the request's answers."""
        model, mode = self.models.content, _mode(request)
        system = _system(request, request.context)
        prompt = model.prompts.prompt(request.content, mode, system, history)
        model.prompts.check_fits(len(prompt), request.max_new_tokens or 1, "max_new_tokens")
        steer = self._steer(request, request.context, mode, gate, request.content)
        spare = kv_tokens - PAGE_SIZE * pages_for(len(steer.instruction) if steer else 0)
        limit = request.max_new_tokens or max(min(model.prompts.window, spare) - len(prompt), 1)
        return [
            Generation(model, prompt, steer, request, on_token, limit, index, rules, self._caller)
            for index, rules in enumerate(rules_for(request, model, prompt))
        ]

    def scoring(
        self,
        item: AblateRequest,
        context: str,
        gate: Checkpoint | None,
        history: Sequence[Turn] = (),
    ) -> Scoring:
        """The item's answer under `context`, in place of its own."""
        prompts, system = self.models.content.prompts, _system(item, context)
        if (
            text := (item.content, item.target, item.template, system, *history)
        ) not in self._tokens:
            if item.target is None:
                prompt, answer = prompts.raw_continuation(item.content, system)
            else:
                prompt = prompts.prompt(item.content, _mode(item), system, history)
                answer = prompts.answer(item.target)
            prompts.check_fits(len(prompt), len(answer), "scored tokens")
            self._tokens[text] = prompt, answer
        steered = context if item.context_mode == "gate" else ""
        if (key := (text, steered, gate if steered else None)) not in self._scorings:
            # Content that is itself being scored must stay out of the pointer's sight.
            copied = "" if item.target is None else item.content
            steer = self._steer(item, context, _mode(item), gate, copied)
            prompt, answer = self._tokens[text]
            self._scorings[key] = Scoring(self.models.content, prompt, steer, answer, self._caller)
        return self._scorings[key]

    def comparison(self, item: AblateRequest, gate: Checkpoint | None) -> Comparison:
        steered, decoy = self.scoring(item, item.context, gate), item.decoy_context
        usable = item.context or item.context_mode == "prompt" or _reads(gate, _mode(item))
        if decoy is None and usable:
            decoy = next(text for text in DECOYS if text != item.context)
        bare = self.scoring(item, "", gate)
        return Comparison(steered, bare, None if decoy is None else self.scoring(item, decoy, gate))

    def _steer(
        self,
        request: SteeredRequest,
        context: str,
        mode: Mode,
        gate: Checkpoint | None,
        copied: str,
    ) -> Steer | None:
        """`copied` is the part of the content that lies in the prompt."""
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
        content = self.models.content
        instruction = content.prompts.instruction(context) if manifest.gate.layers else []
        return Steer(gate, context, count, instruction, content.speller(context, copied))


def _mode(request: SteeredRequest) -> Mode:
    untargeted = isinstance(request, AblateRequest) and request.target is None
    return "chat" if request.template and not untargeted else "raw"


def _system(request: SteeredRequest, context: str) -> str:
    return context if request.context_mode == "prompt" else ""


def _reads(gate: Checkpoint | None, mode: Mode) -> bool:
    return gate is not None and mode in gate.manifest.modes
