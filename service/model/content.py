"""Loads the content model: a transformers checkpoint, rearranged as a `Decoder`."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from service.errors import InvalidInput
from service.model import pretrained
from service.model.decoder import Decoder, Layer
from service.model.placement import Placement
from service.model.projection import FORMATS, Norm, Projection
from service.model.prompts import Prompts
from service.model.tokenizer import Tokenizer

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


@dataclass(frozen=True, eq=False)
class ContentModel:
    name: str
    placement: Placement
    decoder: Decoder
    tokenizer: Tokenizer
    prompts: Prompts
    key: bytes = field(default_factory=secrets.token_bytes)
    """Unique to this load. Every cache key includes it, so no entry crosses to other weights."""

    def has_shape_of(self, config: Any) -> bool:
        """Whether a model with this config has the same width and the same KV cache."""
        d, heads = self.decoder, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        theirs = config.hidden_size, config.num_hidden_layers, config.num_key_value_heads, head_dim
        return theirs == (d.width, len(d.layers), d.kv_heads, d.head_dim)


def read_config(location: str, name: str) -> Any:
    """The model's config, if Sidegate can serve it."""
    config = pretrained.load(AutoConfig, location)
    _check_supported(name, config)
    return config


def load_content_model(location: str, placement: Placement, name: str = "") -> ContentModel:
    """`location` is a hub id or a folder, and the model's name unless another is given."""
    name = name or location
    config = read_config(location, name)
    source = pretrained.load(AutoTokenizer, location)
    tokenizer = Tokenizer(name, source)
    tokenizer.check_round_trip()
    if tokenizer.size > config.vocab_size:
        raise InvalidInput(
            f"{name} has {tokenizer.size} tokens but only {config.vocab_size} embedding rows."
        )
    # Left to itself, a config may name an attention kernel to download and run.
    options = {"dtype": "auto", "attn_implementation": "eager"}
    model = pretrained.load_weights(AutoModelForCausalLM, location, **options)
    for tensor, values in model.named_parameters():
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise InvalidInput(f"{tensor} in {name} holds NaN or infinite values.")
    decoder = _rearrange(model, tokenizer.size, placement)
    stops = (model.generation_config.eos_token_id, config.eos_token_id)
    prompts = Prompts(source, tokenizer, decoder.window, stops)
    return ContentModel(name, placement, decoder, tokenizer, prompts)


def _check_supported(name: str, config: Any) -> None:
    def require(what: str, value: str, supported: tuple[str, ...]) -> None:
        if value not in supported:
            raise InvalidInput(
                f"{name} cannot be the content model: its {what} is {value!r}, "
                f"and Sidegate supports {', '.join(supported)}."
            )

    require("architecture", config.model_type, ARCHITECTURES)
    require("activation", config.hidden_act, ("silu",))
    require("RoPE type", config.rope_parameters["rope_type"], _ROPE_TYPES)
    if getattr(config, "quantization_config", None):
        raise InvalidInput(f"{name} is already quantised; give the unquantised checkpoint.")


def _rearrange(model: Any, vocabulary: int, placement: Placement) -> Decoder:
    config, body = model.config, model.model
    layer_format = FORMATS[placement.quantization]

    def norm(module: Any) -> Norm:
        return Norm(placement.put(module.weight), config.rms_norm_eps)

    def merge(*linears: Any, norm: Norm | None = None, swiglu: bool = False) -> Projection:
        weight = placement.put(torch.cat([linear.weight for linear in linears]))
        biases = [linear.bias for linear in linears if linear.bias is not None]
        bias = placement.put(torch.cat(biases)) if biases else None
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

    head_format = Projection if placement.quantization == "nf4" else layer_format
    return Decoder(
        embedding=body.embed_tokens.weight.detach().to(placement.device, copy=True),
        layers=tuple(map(layer, body.layers)),
        norm=norm(body.norm),
        head=head_format(placement.put(model.lm_head.weight[:vocabulary])),
        rope=rope.to(placement.device),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=body.layers[0].self_attn.head_dim,
    )
