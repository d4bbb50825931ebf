"""The engine's public face: it checks requests, and turns them into jobs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache
from importlib.metadata import version
from typing import Self

from service import schemas
from service.engine.ablation import DECOYS, Comparison, when_all
from service.engine.jobs import Generation, Scoring, Steer
from service.engine.loop import Loop
from service.errors import GateMismatch, InvalidInput, SidegateError, TooLong
from service.model.pair import ModelPair
from service.model.prompts import Mode
from service.options import EngineOptions
from service.schemas import AblateRequest, Ablation, Done, GenerateRequest, SteeredRequest, Token
from service.store.gates import Checkpoint

_Score = Callable[[tuple[int, ...], Steer | None, tuple[int, ...]], Scoring]


class Engine:
    """Serves one pair of models. Its methods are thread-safe, and raise before any work starts.

    Cancelling a returned future frees the request's place within a step.
    """

    def __init__(self, models: ModelPair, options: EngineOptions | None = None):
        self.models, self.loop = models, Loop(models, options or EngineOptions())
        self._gates: dict[str, Checkpoint] = {}
        self._active: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.close()

    def activate(self, checkpoint: Checkpoint) -> None:
        """Make a gate the default. Running requests finish on the gate that they began with.

        This trusts the gate to fit; `service.engine.canary.install` checks first.
        """
        decoder = self.models.content.decoder
        checkpoint.gate.to(decoder.device, decoder.dtype)
        self._gates = self._gates | {checkpoint.name: checkpoint}
        self._active = checkpoint.name

    def generate(
        self, request: GenerateRequest, on_token: Callable[[Token], object] | None = None
    ) -> Future[Done]:
        """`on_token` runs on the engine's thread, so it must return quickly."""
        prompts, mode = self.models.content.prompts, _mode(request)
        steer = self._steer(request, request.context, mode, self._find_gate(request))
        prompt = prompts.prompt(request.content, mode, "" if steer else request.context)
        prompts.check_fits(len(prompt), request.max_new_tokens, "max_new_tokens")
        job = Generation(prompt, steer, request, self.models.content, on_token)
        self.loop.submit([job])
        return job.future

    def ablate(
        self, items: Sequence[AblateRequest], candidate: Checkpoint | None = None
    ) -> Future[list[Ablation]]:
        """`candidate` is a gate to try in place of the served ones."""

        @cache  # Items that differ only in their context share the bare and decoy jobs.
        def score(prompt: tuple[int, ...], steer: Steer | None, answer: tuple[int, ...]) -> Scoring:
            self.models.content.prompts.check_fits(len(prompt), len(answer), "scored tokens")
            return Scoring(list(prompt), steer, list(answer))

        comparisons = []
        for index, item in enumerate(items):
            try:
                comparisons.append(self._compare(item, candidate or self._find_gate(item), score))
            except SidegateError as error:
                if len(items) > 1:
                    error.args = (f"items.{index}: {error}",)
                raise
        jobs = list(dict.fromkeys(job for one in comparisons for job in one.jobs))
        self.loop.submit(jobs)
        content = self.models.content
        return when_all([j.future for j in jobs], lambda: [c.result(content) for c in comparisons])

    def info(self) -> schemas.Info:
        content, context, options = self.models.content, self.models.context, self.loop.options
        content_info, context_info = (
            schemas.ModelInfo(
                name=model.name,
                device=str(model.placement.device),
                quantization=model.placement.quantization,
                window=sized.window,
                weight_bytes=sized.nbytes,
            )
            for model, sized in ((content, content.decoder), (context, context))
        )
        return schemas.Info(
            version=version("sidegate"),
            content_model=content_info,
            context_model=context_info,
            checkpoints=schemas.Checkpoints(content=content.name, gate=self._active),
            gates={
                name: schemas.GateInfo(
                    design=one.manifest.gate.design,
                    max_context_tokens=one.manifest.max_context_tokens,
                    modes=list(one.manifest.modes),
                )
                for name, one in self._gates.items()
            },
            limits={
                "max_running": options.max_running,
                "max_waiting": options.max_waiting,
                "kv_tokens": self.loop.kv_tokens,
                "context_cache_bytes": options.context_cache_bytes,
                "max_body_bytes": schemas.MAX_BODY_BYTES,
                "max_items": schemas.MAX_ITEMS,
                "max_stops": schemas.MAX_STOPS,
            },
            load=self.loop.load,
        )

    def _compare(self, item: AblateRequest, gate: Checkpoint | None, score: _Score) -> Comparison:
        prompts = self.models.content.prompts
        mode = "raw" if item.target is None else _mode(item)

        @cache
        def tokens(system: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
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
            return score(prompt, steer, answer)

        steered, decoy = under(item.context), item.decoy_context
        if decoy is None and (item.context or item.context_mode == "prompt" or _reads(gate, mode)):
            decoy = next(text for text in DECOYS if text != item.context)
        return Comparison(steered, under(""), None if decoy is None else under(decoy))

    def _find_gate(self, request: SteeredRequest) -> Checkpoint | None:
        name = self._active if request.gate is None else request.gate
        if name is not None and name not in self._gates:
            known = ", ".join(self._gates) or "none"
            message = f"There is no gate named {name[:100]!r}; this server has: {known}."
            raise InvalidInput(message, code="unknown_gate", status=404)
        return None if name is None else self._gates[name]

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
