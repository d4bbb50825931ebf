import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.forks import with_noise
from benchmarks.random_models import make_tokenizer, save, tiny_model

TOKENS = torch.arange(3, 43)[None]
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases, MHA": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ),
    "mistral, MQA": ("mistral", {"num_key_value_heads": 1}),
    "qwen2": ("qwen2", {"num_attention_heads": 8}),
    "qwen3": ("qwen3", {"head_dim": 24}),
}


def plain_tokenizer():
    tokenizer = make_tokenizer(500)
    tokenizer.chat_template, tokenizer.eos_token = None, "<|endoftext|>"
    return tokenizer


class Family:
    """A base, its instruct model and a fork, in memory and on disk."""

    def __init__(self, root, name="llama", **overrides):
        kind, settings = FAMILIES[name]
        self.root = root
        self.base = tiny_model(kind, **settings | {"eos_token_id": 0} | overrides)
        self.instruct, self.fork = with_noise(self.base, 0.1, 1), with_noise(self.base, 0.1, 2)
        self.instruct.config.eos_token_id = self.instruct.generation_config.eos_token_id = 2

    def write(self, **tokenizers):
        """The three folders, in the order that `merge` takes them."""
        usual = {
            "base": plain_tokenizer(),
            "instruct": make_tokenizer(500),
            "fork": plain_tokenizer(),
        }
        return [save(getattr(self, n), self.root / n, t) for n, t in (usual | tokenizers).items()]

    def expected(self, scale=1.0):
        base, instruct, fork = (m.state_dict() for m in (self.base, self.instruct, self.fork))
        return {n: fork[n].float() + scale * (instruct[n].float() - base[n].float()) for n in fork}


def load(folder, dtype="auto"):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model.requires_grad_(False)


def assert_same_logits(a, b, tolerance=1e-3):
    torch.testing.assert_close(a(TOKENS).logits, b(TOKENS).logits, atol=tolerance, rtol=0)


def edit_weights(folder, change):
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
