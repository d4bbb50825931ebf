"""The Muon optimiser. torch's own always works in bfloat16, which many CPUs only emulate."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _WEIGHT_DECAY, _ITERATIONS = 0.9, 0.05, 5
_QUINTIC = 3.4445, -4.7750, 2.0315  # From Jordan et al., 2024.


class Muon(torch.optim.Optimizer):
    """Steps along each matrix's momentum, orthogonalised in `dtype`, as far as AdamW would."""

    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype):
        super().__init__([{"params": list(matrices)}], {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in (one for one in group["params"] if one.grad is not None):
            average = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            average.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalise(matrix.grad.lerp(average, _MOMENTUM).to(self._dtype))
            matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY)
            matrix.sub_(update, alpha=group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


def _orthogonalise(x: Tensor) -> Tensor:
    if len(x) > x.shape[1]:
        return _orthogonalise(x.T).T
    x, (linear, cubic, quintic) = x / x.norm().clamp(min=1e-7), _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
