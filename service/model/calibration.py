"""How large each linear layer's inputs are on a sample text, which 4-bit rounding needs."""

import copy
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor, nn

from service.model.placement import Placement

SAMPLE = (files("service.model") / "calibration.txt").read_text(encoding="utf-8")


@torch.no_grad()
def input_levels(body: Any, tokens: Sequence[int], placement: Placement) -> dict[nn.Module, Tensor]:
    """By layer of transformers' `body`, each input's root mean square over the median one's.

    Only one decoder layer at a time is on the device.
    """
    levels: dict[nn.Module, Tensor] = {}

    def record(linear: nn.Module, _: nn.Module, inputs: tuple[Tensor]) -> None:
        level = inputs[0][0].float().square().mean(dim=0).sqrt()
        levels[linear] = (level / level.median()).nan_to_num(1).clamp(0.05, 1e3)

    x = body.embed_tokens(torch.tensor([tokens]))
    rope = tuple(map(placement.put, body.rotary_emb(x, torch.arange(len(tokens))[None])))
    x, mask = placement.put(x), torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
    for source in body.layers:
        layer = copy.deepcopy(source).to(placement.device, placement.dtype)
        for original, placed in zip(source.modules(), layer.modules(), strict=True):
            if isinstance(placed, nn.Linear):
                placed.register_forward_pre_hook(partial(record, original))
        x = layer(x, attention_mask=placement.put(mask), position_embeddings=rope)
    return levels
