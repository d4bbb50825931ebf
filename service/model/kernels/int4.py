"""4-bit weights: each group of 64 inputs has its own step and offset."""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP, PLANES = 64, 4
BLOCK = GROUP * PLANES
"""Inputs whose codes share 64 half-words: each of the four groups has one nibble of them."""
_REFITS = 2
_REACHES = 1.0, 0.9, 0.8
"""Shares of a group's range to start from. The least error decides among them."""
_CHUNK = 1 << 24


def quantize(weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [outputs, inputs / 4] in int16, and each group's step and offset [outputs, groups, 2].

    `importance` weighs each input's squared error. Inputs are padded to whole blocks. The steps
    and offsets have the weight's own type.
    """
    shares = F.normalize(_grouped(importance[None]), p=1, dim=2)
    chunks = weight.split(max(_CHUNK // weight.shape[1], 1))
    parts = [_quantize(_grouped(rows), shares, weight.dtype) for rows in chunks]
    return torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])


def dequantize(codes: Tensor, scales: Tensor, inputs: int) -> Tensor:
    shifts = 4 * torch.arange(PLANES, device=codes.device)[:, None]
    levels = (codes.unflatten(1, (-1, 1, GROUP)) >> shifts & 15).flatten(1, 2)
    steps, offsets = scales.float().split(1, dim=2)
    return (levels * steps + offsets).flatten(1)[:, :inputs].to(scales.dtype)


def _grouped(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % BLOCK)).float().unflatten(1, (-1, GROUP))


def _nearest(groups: Tensor, scales: Tensor) -> Tensor:
    steps, offsets = scales.float().split(1, dim=2)
    return (groups - offsets).div_(steps.clamp(min=1e-30)).round_().clamp_(0, 15)


def _fit(groups: Tensor, shares: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Steps and offsets, and the error that they leave less the group's own variance."""
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = torch.cat([(high - low) * reach / 15, torch.lerp(high, low, (1 + reach) / 2)], dim=2)
    weighted = groups * shares
    mean = weighted.sum(dim=2, keepdim=True)
    for _ in range(_REFITS):  # Least squares for the levels just chosen, as in k-means.
        levels = _nearest(groups, scales)
        middle = torch.linalg.vecdot(levels, shares)[..., None]
        joint = torch.linalg.vecdot(levels.sub_(middle), weighted)[..., None]
        steps = joint / torch.linalg.vecdot(levels.square_(), shares)[..., None].clamp(min=1e-6)
        scales = torch.cat([steps, mean - steps * middle], dim=2)
    return scales, -steps * joint


def _quantize(groups: Tensor, shares: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    fits = [_fit(groups, shares, reach) for reach in _REACHES]
    each, errors = map(torch.stack, zip(*fits, strict=True))
    scales = each.take_along_dim(errors.argmin(dim=0, keepdim=True), dim=0)[0].to(dtype)
    shifts = 4 * torch.arange(PLANES, dtype=torch.int32, device=groups.device)[:, None]
    planes = _nearest(groups, scales).int().unflatten(1, (-1, PLANES)) << shifts
    return planes.sum(dim=2).to(torch.int16).flatten(1), scales
