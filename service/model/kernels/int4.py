"""4-bit weights: each group of 64 inputs has its own step and offset."""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP, PLANES = 64, 4
BLOCK = GROUP * PLANES
"""Inputs whose codes share 64 half-words: each of the four groups has one nibble of them."""
_REFITS = 2
_CHUNK = 1 << 24


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [outputs, inputs / 4] in int16, and each group's step and offset [outputs, groups, 2].

    Inputs are padded to whole blocks. The steps and offsets have the weight's own type.
    """
    parts = [_quantize(rows) for rows in weight.split(max(_CHUNK // weight.shape[1], 1))]
    return torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])


def dequantize(codes: Tensor, scales: Tensor, inputs: int) -> Tensor:
    shifts = 4 * torch.arange(PLANES, device=codes.device)[:, None]
    levels = (codes.unflatten(1, (-1, 1, GROUP)) >> shifts & 15).flatten(1, 2)
    steps, offsets = scales.float().split(1, dim=2)
    return (levels * steps + offsets).flatten(1)[:, :inputs].to(scales.dtype)


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = F.pad(weight, (0, -weight.shape[1] % BLOCK)).float().unflatten(1, (-1, GROUP))
    offsets, high = groups.aminmax(dim=2, keepdim=True)
    steps, mean = (high - offsets) / 15, groups.mean(dim=2, keepdim=True)

    def nearest() -> Tensor:
        return ((groups - offsets) / steps.clamp(min=1e-30)).round_().clamp_(0, 15)

    for _ in range(_REFITS):  # Least squares for the levels just chosen, as in k-means.
        levels = nearest()
        spread, middle = torch.var_mean(levels, dim=2, keepdim=True, correction=0)
        steps = ((levels - middle) * groups).mean(dim=2, keepdim=True) / spread.clamp(min=1e-6)
        offsets = mean - steps * middle
    scales = torch.cat([steps, offsets], dim=2).to(weight.dtype)
    steps, offsets = scales.float().split(1, dim=2)
    shifts = 4 * torch.arange(PLANES, dtype=torch.int32, device=weight.device)[:, None]
    planes = nearest().int().unflatten(1, (-1, PLANES)) << shifts
    return planes.sum(dim=2).to(torch.int16).flatten(1), scales
