"""Judges a gate on examples that it was not trained on, and keeps its best weights."""

import math
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

from torch import Tensor

from service.model.gate import Gate
from service.store.manifest import Probe, Validation
from service.training.control import beats_decoy, with_decoys
from service.training.curriculum import Curriculum
from service.training.examples import tokenise
from service.training.forward import score, split_into_passes
from service.training.frozen import FrozenStates

_PROBES = 8


class Validator:
    def __init__(self, frozen: FrozenStates, curriculum: Curriculum, checks: int):
        self._frozen, self._curriculum = frozen, curriculum
        examples = curriculum.validation + curriculum.guards
        self._groups = tokenise(frozen.models, examples, skip_long=True)
        frozen.expect(list(split_into_passes(self._groups)) * (checks + 1))
        self.best: dict[str, Any] = {"loss": math.inf, "step": 0, "weights": {}}

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.best["weights"]

    def check(self, gate: Gate, step: int) -> float:
        """The validation loss. If it is the lowest yet, the weights are kept."""
        loss = fmean(one.loss for one in score(self._frozen, gate, self._groups).values())
        if loss < self.best["loss"]:
            weights = {name: t.half().cpu().clone() for name, t in gate.state_dict().items()}
            self.best = {"loss": loss, "step": step, "weights": weights}
        return loss

    def conclude(self, gate: Gate) -> tuple[Validation, tuple[Probe, ...]]:
        """Load the best weights into `gate`, and measure it as it will be served."""
        frozen, examples = self._frozen, self._curriculum.validation
        gate.load_state_dict(self.weights)
        gate.place(frozen.models.content.placement)
        decoys = with_decoys(examples, self._curriculum.pool)
        scores = score(frozen, gate, self._groups + tokenise(frozen.models, decoys))
        own, other = ([scores[e].target_loss for e in side] for side in (examples, decoys))
        families: dict[str, list[bool]] = {}
        for example in examples + self._curriculum.guards:
            if example in scores and example.teacher != "bare":
                families.setdefault(example.family or "all", []).append(scores[example].exact)
        validation = Validation(
            examples=len(examples),
            best_step=self.best["step"],
            loss=fmean(own),
            loss_with_decoy_context=fmean(other),
            beats_decoy=beats_decoy(own, other),
            exact_match={family: round(fmean(hits), 3) for family, hits in families.items()},
        )

        pairs = [(e, d) for e, d in zip(examples, decoys, strict=True) if not e.history]
        pairs = pairs[:: max(len(pairs) // (4 * _PROBES), 1)]
        pairs.sort(
            key=lambda p: len(p[0].context + p[1].context + p[0].content + p[0].target) // 300
        )
        probed = [[replace(e, finished=True, teacher=None) for e in p] for p in pairs[:_PROBES]]
        scores = score(frozen, gate, tokenise(frozen.models, chain(*probed)))
        probes = tuple(
            Probe(
                context=example.context,
                decoy_context=decoy.context,
                content=example.content,
                target=example.target,
                mode=example.mode,
                loss_with_context=scores[example].target_loss,
                loss_with_decoy_context=scores[decoy].target_loss,
            )
            for example, decoy in probed
        )
        return validation, probes
