"""The optimisation loop."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from service.errors import SidegateError
from service.model.decoder import Decoder
from service.model.gate import Gate
from service.training.examples import Group
from service.training.forward import Batch, split_into_passes, steered_logits
from service.training.frozen import FrozenStates

BATCH_EXAMPLES = 48
_LEARNING_RATE = 2e-3
_POINTER_WEIGHT = 0.1


def fit(
    frozen: FrozenStates, gate: Gate, groups: Sequence[Group], steps: int, seed: int
) -> Iterator[float]:
    """Train `gate` in place, yielding each step's mean loss."""
    optimizers = _optimizers(gate)
    uses = Counter(example.context for group in groups for example in group.examples)
    repeats = steps * BATCH_EXAMPLES > uses.total()
    batches = _batches(groups, random.Random(seed))
    gate.train()
    for step in range(steps):
        chosen = next(batches)
        rows, total = sum(group.rows for group in chosen), 0.0
        for part in split_into_passes(chosen):
            batch = Batch.read(frozen, part, repeats, lambda text: repeats or uses[text] > 1)
            with _mixed_precision(frozen.decoder):
                loss = _summed_loss(frozen, gate, batch) / rows
            loss.backward()
            total += loss.item()
        if not nn.utils.clip_grad_norm_(gate.parameters(), 1.0).isfinite():
            raise SidegateError(f"Training diverged at step {step + 1}; no gate was saved.")
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * _schedule(step, steps)
            optimizer.step()
            optimizer.zero_grad()
        yield total
    gate.eval()


def _summed_loss(frozen: FrozenStates, gate: Gate, batch: Batch) -> Tensor:
    logits, steering = steered_logits(frozen, gate, batch)
    if batch.groups[0].replay:
        teacher = frozen.decoder.logits(torch.cat([states.bare for states in batch.states]))
        student = logits.log_softmax(dim=1)
        return F.kl_div(student, teacher.log_softmax(dim=1), reduction="sum", log_target=True)
    labels = batch.labels()
    loss = F.cross_entropy(logits, labels, reduction="sum")
    if steering.pointed:  # A new pointer has no strength, so it needs its own signal for its aim.
        candidates, attention = steering.pointed
        right = candidates == labels[:, None]
        found = (attention * right).sum(dim=1)[right.any(dim=1)]
        loss = loss - _POINTER_WEIGHT * (found + 1e-6).log().sum()
    return loss


def _optimizers(gate: Gate) -> list[torch.optim.Optimizer]:
    """Muon for the matrices, which it trains in far fewer steps, and AdamW for the rest."""
    matrices = [p for p in gate.parameters() if p.ndim == 2 and min(p.shape) >= 32]
    others = [p for p in gate.parameters() if p.ndim != 2 or min(p.shape) < 32]
    return [
        torch.optim.Muon(matrices, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": others}], betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def _schedule(step: int, steps: int) -> float:
    """A short warm-up, a plateau, then linear decay over the second half."""
    return min((step + 1) / min(40, math.ceil(steps / 10)), 1.0, 2 * (steps - step) / steps)


def _batches(groups: Sequence[Group], rng: random.Random) -> Iterator[list[Group]]:
    size = min(BATCH_EXAMPLES, sum(len(group.examples) for group in groups))
    batch: list[Group] = []
    while True:
        for group in rng.sample(groups, len(groups)):
            batch.append(group)
            if sum(len(member.examples) for member in batch) >= size:
                yield batch
                batch = []


def _mixed_precision(decoder: Decoder) -> torch.autocast:
    """The decoder's half precision, or bfloat16 on a CPU that does not have to emulate it."""
    if decoder.dtype != torch.float32:
        return torch.autocast(decoder.device.type, decoder.dtype)
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())
