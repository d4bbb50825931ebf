"""Rearranges a transformers model of the Llama family as a `Decoder`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from service.model.calibration import input_levels
from service.model.decoder import Decoder, Layer
from service.model.kernels.layers_cpu import Stack
from service.model.placement import Placement
from service.model.projection import FORMATS, Int4Projection, Int8Projection, Norm, Projection

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
LOADING = {"dtype": "auto", "attn_implementation": "eager"}
"""Left to itself, a config may name an attention kernel to download and run."""
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


def obstacle(config: Any) -> str | None:
    """Why a `Decoder` cannot run this model, if it cannot."""
    rope = getattr(config, "rope_parameters", None) or {}
    for what, value, supported in (
        ("architecture", config.model_type, ARCHITECTURES),
        ("activation", getattr(config, "hidden_act", None), ("silu",)),
        ("RoPE type", rope.get("rope_type"), _ROPE_TYPES),
    ):
        if value not in supported:
            return f"its {what} is {value!r}, and Sidegate supports {', '.join(supported)}"
    if getattr(config, "quantization_config", None):
        return "it is already quantised; give the unquantised checkpoint"
    return None


def rearrange(body: Any, head: Tensor, placement: Placement, sample: Sequence[int]) -> Decoder:
    """`body` is transformers' model without its head, whose weight may have no rows. `sample` is
    the tokens of `calibration.SAMPLE`."""
    config, layer_format = body.config, FORMATS[placement.quantization]
    levels = input_levels(body, sample, placement) if layer_format is Int4Projection else {}

    def norm(module: Any) -> Norm:
        return Norm(placement.put(module.weight), config.rms_norm_eps)

    def merge(*linears: Any, norm: Norm | None = None, swiglu: bool = False) -> Projection:
        weight = placement.put(torch.cat([linear.weight for linear in linears]))
        biases = [linear.bias for linear in linears if linear.bias is not None]
        bias = placement.put(torch.cat(biases)) if biases else None
        if levels:
            return Int4Projection(weight, bias, norm, swiglu, levels[linears[0]])
        return layer_format(weight, bias, norm, swiglu)

    def layer(source: Any) -> Layer:
        attn, mlp = source.self_attn, source.mlp
        return Layer(
            qkv=merge(attn.q_proj, attn.k_proj, attn.v_proj, norm=norm(source.input_layernorm)),
            out=merge(attn.o_proj),
            gate_up=merge(mlp.gate_proj, mlp.up_proj, norm=norm(source.post_attention_layernorm)),
            down=merge(mlp.down_proj, swiglu=True),
            qk_norm=(norm(attn.q_norm), norm(attn.k_norm)) if hasattr(attn, "q_norm") else None,
        )

    # Within its sliding window a model attends to everything, so serving stops there.
    limits = (config.max_position_embeddings, getattr(config, "sliding_window", None))
    positions = torch.arange(min(filter(None, limits)), dtype=torch.float32)
    angles = torch.outer(positions, body.rotary_emb.inv_freq.float())
    rope = torch.stack([angles.cos(), angles.sin()], dim=1) * body.rotary_emb.attention_scaling

    head_format = (
        layer_format if placement.quantization in ("int5", "int8") and len(head) else Projection
    )
    layers = tuple(map(layer, body.layers))
    return Decoder(
        embedding=body.embed_tokens.weight.detach().to(placement.device, copy=True),
        layers=layers,
        norm=norm(body.norm),
        head=head_format(placement.put(head)),
        rope=rope.to(placement.device),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=body.layers[0].self_attn.head_dim,
        stacks=_stacks(layers),
    )


def _stacks(layers: Sequence[Layer]) -> tuple[Stack, ...]:
    kinds = list(zip(*((x.qkv, x.out, x.gate_up, x.down) for x in layers), strict=True))
    plain = all(isinstance(own[0], Int8Projection) and own[0].bias is None for own in kinds)
    return tuple(map(Int8Projection.stack, kinds)) if plain and not layers[0].qk_norm else ()
