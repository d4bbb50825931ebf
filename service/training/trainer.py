"""The optimisation steps."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from service.errors import SidegateError
from service.model.decoder import Decoder
from service.model.gate import Gate
from service.training.examples import Group
from service.training.forward import Inputs, Pass, split_into_passes
from service.training.frozen import FrozenStates
from service.training.muon import Muon

BATCH_EXAMPLES = 48
_LEARNING_RATE, _FURTHER_RATE = 3e-3, 1.5e-3
_POINTER_WEIGHT = 0.5
_WEIGHTS = {None: 1.0, "prompted": 1.0, "bare": 3.0}
"""Of a token, by its teacher. Replay is a small share of the examples, and must hold its own."""

Batch = list[Group]


def batches(rounds: Iterable[Sequence[Group]], rng: random.Random) -> Iterator[Batch]:
    """Each round's groups, shuffled. A round smaller than a batch is a batch of its own."""
    batch: Batch = []
    for groups in rounds:
        size = min(BATCH_EXAMPLES, sum(len(group.examples) for group in groups))
        for group in rng.sample(groups, len(groups)):
            batch.append(group)
            if sum(len(member.examples) for member in batch) >= size:
                yield batch
                batch = []


class Trainer:
    """Trains `gate` in place, on each of `plan`'s batches in turn."""

    def __init__(self, frozen: FrozenStates, gate: Gate, plan: Sequence[Batch], seed: int):
        self._frozen, self.gate, self._plan, self._seed = frozen, gate, plan, seed
        self._optimizers = _optimizers(gate)
        self.done, self.total = 0, len(plan)
        self._rate = _LEARNING_RATE if gate.is_untrained else _FURTHER_RATE
        if gate.is_untrained:
            gate.open()

    def steps(self) -> Iterator[float]:
        """Take the remaining steps, yielding each one's mean loss."""
        frozen, gate = self._frozen, self.gate
        frozen.expect(p for batch in self._plan[self.done :] for p in split_into_passes(batch))
        for batch in self._plan[self.done :]:
            torch.manual_seed(self._seed + self.done)  # So that a resumed run drops out alike.
            rows, total = sum(group.rows for group in batch), 0.0
            gate.train()
            for part in split_into_passes(batch):
                inputs = Inputs(frozen, part)
                with _mixed_precision(frozen.decoder):
                    loss = _summed_loss(inputs.run(gate)) / rows
                loss.backward()
                total += loss.item()
            gate.eval()
            if not nn.utils.clip_grad_norm_(gate.parameters(), 1.0).isfinite():
                raise SidegateError(
                    f"Training diverged at step {self.done + 1}; no gate was saved."
                )
            for optimizer in self._optimizers:
                optimizer.param_groups[0]["lr"] = self._rate * schedule(self.done, self.total)
                optimizer.step()
                optimizer.zero_grad()
            self.done += 1
            yield total

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"done": self.done, "gate": self.gate.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.gate.load_state_dict(state["gate"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def schedule(step: int, steps: int) -> float:
    """A short warm-up, a plateau, then linear decay over the second half."""
    return min((step + 1) / min(40, math.ceil(steps / 10)), 1.0, 2 * (steps - step) / steps)


def _summed_loss(done: Pass) -> Tensor:
    pairs = zip(done.examples, done.lengths, strict=True)
    teachers = [example.teacher for example, length in pairs for _ in range(length)]
    loss = (done.losses * done.losses.new_tensor([_WEIGHTS[one] for one in teachers])).sum()
    if done.pointed:  # A new pointer has no strength, so it needs its own signal for its aim.
        candidates, attention = done.pointed
        right = (candidates == done.labels[:, None]) & (attention > 0)
        found = (attention * right).sum(dim=1).where(right.any(dim=1), 1 - attention.sum(dim=1))
        labelled = right.new_tensor([not one for one in teachers])
        loss = loss - _POINTER_WEIGHT * (found[labelled] + 1e-4).log().sum()
    return loss


def _optimizers(gate: Gate) -> list[torch.optim.Optimizer]:
    """Muon for the matrices, which it trains in far fewer steps, and AdamW for the rest."""
    matrices = [p for p in gate.parameters() if p.ndim == 2 and min(p.shape) >= 32]
    others = [p for p in gate.parameters() if p.ndim != 2 or min(p.shape) < 32]
    return [
        Muon(matrices, torch.bfloat16 if _has_bfloat16(matrices[0].device) else torch.float32),
        torch.optim.AdamW([{"params": others}], betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def _mixed_precision(decoder: Decoder) -> torch.autocast:
    """The decoder's half precision, or bfloat16 on a CPU that does not have to emulate it."""
    if decoder.dtype != torch.float32:
        return torch.autocast(decoder.device.type, decoder.dtype)
    return torch.autocast("cpu", torch.bfloat16, enabled=_has_bfloat16(decoder.device))


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
