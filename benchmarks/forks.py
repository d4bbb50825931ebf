"""Synthetic forks with a known map. Written apart from `alignment.map`, so that it can test it."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from alignment.checkpoint import Checkpoint


def with_noise(model: Any, share: float, seed: int = 0) -> Any:
    """A copy in which each tensor has moved by `share` of its spread."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for tensor in model.parameters():
        tensor.data += torch.randn(tensor.shape, generator=generator) * tensor.data.std() * share
    return model


def scramble(model: Any, seed: int = 0, rotate: bool = False) -> tuple[Any, dict[str, Tensor]]:
    """The same function in other coordinates, and the factors of the map that leads there."""
    torch.manual_seed(seed)
    model = copy.deepcopy(model).requires_grad_(False)
    config, body = model.config, model.model
    width, groups = config.hidden_size, config.num_key_value_heads
    if rotate:
        fold_gains(model)
    residual = torch.linalg.qr(torch.randn(width, width))[0] if rotate else torch.randperm(width)

    def turn(x: Tensor) -> Tensor:
        return x @ residual if rotate else x[..., residual]

    def rows(linear: Any, order: Tensor, signs: Tensor | float = 1.0) -> None:
        linear.weight.data = (linear.weight[order].T * signs).T.contiguous()
        if linear.bias is not None:
            linear.bias.data = linear.bias[order] * signs

    for tensor in {body.embed_tokens.weight, model.lm_head.weight}:
        tensor.data = turn(tensor)
    for norm in [] if rotate else _norms(body):
        norm.weight.data = turn(norm.weight)
    factors: dict[str, list[Tensor]] = {"mlp": [], "signs": [], "heads": []}
    for layer in body.layers:
        attn, mlp = layer.self_attn, layer.mlp
        for linear in (attn.q_proj, attn.k_proj, attn.v_proj, mlp.gate_proj, mlp.up_proj):
            linear.weight.data = turn(linear.weight)
        for linear in (attn.o_proj, mlp.down_proj):
            linear.weight.data = turn(linear.weight.T).T.contiguous()
            if linear.bias is not None:
                linear.bias.data = turn(linear.bias)

        neurons = torch.randperm(config.intermediate_size)
        signs = torch.randint(2, neurons.shape) * 2.0 - 1
        rows(mlp.gate_proj, neurons)
        rows(mlp.up_proj, neurons, signs)
        mlp.down_proj.weight.data = mlp.down_proj.weight[:, neurons] * signs

        size, kv = config.num_attention_heads // groups, torch.randperm(groups)
        heads = torch.cat([group * size + torch.randperm(size) for group in kv])
        query_rows, kv_rows = (
            (order[:, None] * attn.head_dim + torch.arange(attn.head_dim)).flatten()
            for order in (heads, kv)
        )
        rows(attn.q_proj, query_rows)
        rows(attn.k_proj, kv_rows)
        rows(attn.v_proj, kv_rows)
        attn.o_proj.weight.data = attn.o_proj.weight[:, query_rows]
        for name, factor in zip(factors, (neurons, signs, heads), strict=True):
            factors[name].append(factor)
    return model, {"residual": residual} | {name: torch.stack(f) for name, f in factors.items()}


def fold_gains(model: Any) -> None:
    """Move every norm's gain into the layers that it feeds, in place. This unties the head."""
    body = model.model
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * body.norm.weight, False)
    for layer in body.layers:
        for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
            linear.weight.data *= layer.input_layernorm.weight
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
            linear.weight.data *= layer.post_attention_layernorm.weight
    for norm in _norms(body):
        norm.weight.data.fill_(1)


def _norms(body: Any) -> list[Any]:
    pairs = ((layer.input_layernorm, layer.post_attention_layernorm) for layer in body.layers)
    return [body.norm, *(norm for pair in pairs for norm in pair)]


def smollm2(size: str) -> tuple[str, str]:
    """The local folders of a SmolLM2 base model and its instruct model."""
    base, instruct = (Checkpoint(f"HuggingFaceTB/SmolLM2-{size}{end}") for end in ("", "-Instruct"))
    return str(base.folder), str(instruct.folder)


def noisy_fork(base: str, share: float) -> Any:
    return with_noise(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), share)


def save_fork(model: Any, base: str, folder: Path) -> str:
    """Save in bfloat16, with the base's tokenizer."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)
