"""Loads the content model: a transformers checkpoint, rearranged as a `Decoder`."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from service.errors import InvalidInput
from service.model import llama, pretrained
from service.model.calibration import SAMPLE
from service.model.decoder import Decoder
from service.model.placement import Placement
from service.model.prompts import Prompts
from service.model.spelling import Speller
from service.model.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class ContentModel:
    name: str
    placement: Placement
    decoder: Decoder
    tokenizer: Tokenizer
    prompts: Prompts
    speller: Speller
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
    if cause := llama.obstacle(config):
        raise InvalidInput(f"{name} cannot be the content model: {cause}.")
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
    model = pretrained.load_weights(AutoModelForCausalLM, location, **llama.LOADING)
    for tensor, values in model.named_parameters():
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise InvalidInput(f"{tensor} in {name} holds NaN or infinite values.")
    head, sample = model.lm_head.weight[: tokenizer.size], tokenizer.encode(SAMPLE, framed=True)
    decoder = llama.rearrange(model.model, head, placement, sample)
    stops = (model.generation_config.eos_token_id, config.eos_token_id)
    prompts = Prompts(source, tokenizer, decoder.window, stops)
    return ContentModel(name, placement, decoder, tokenizer, prompts, Speller(tokenizer))
