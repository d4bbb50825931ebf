"""Writes models with random weights, for the tests and for machines that reach no model hub.

    python -m benchmarks.random_models DIR

writes the `code` preset's shapes (20 GB) and a random gate, and prints the command that times them.
"""

import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from service.model.gate import Gate
from service.model.pair import ModelPair
from service.options import Design, ModelOptions
from service.store.gates import save_gate
from service.store.manifest import Fit, Manifest

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer(size: int) -> Any:
    """A byte-level chat tokenizer of `size` tokens, learnt from the recipe's word lists."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    recipe = files("service.training.recipe")
    texts = [(recipe / name).read_text() for name in ("phrasings.toml", "words.toml")]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([f"\u241f{index}" for index in range(tokenizer.get_vocab_size(), size)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def tiny_model(kind: str = "llama", seed: int = 0, **overrides: Any) -> Any:
    settings: dict[str, Any] = {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | overrides))
    for name, parameter in model.named_parameters():  # Zero biases or unit gains hide faults.
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    return model.eval().requires_grad_(False)


def save(model: Any, folder: Path, tokenizer: Any = None) -> str:
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer(500)).save_pretrained(folder)
    return str(folder)


def save_random_gate(pair: ModelPair, design: Design, folder: Path, seed: int = 0) -> None:
    torch.manual_seed(seed)
    gate = Gate(pair.gate_config(design))
    gate.open()
    for parameter in gate.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=min(0.1, 4 / parameter.shape[-1]))
    manifest = Manifest(
        gate=gate.config, fit=Fit.of(pair), max_context_tokens=256, modes=("chat", "raw")
    )
    save_gate(folder, gate.state_dict(), manifest)


def _llama(width: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: Any) -> Any:
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 16384,
    }
    return LlamaConfig(**sizes, **more)


SHAPES = {
    "content": _llama(4096, 11008, 32, 32, 32, vocab_size=32256),
    "context": _llama(3072, 8192, 28, 24, 8, vocab_size=128256, tie_word_embeddings=True),
}


def main(root: Path) -> None:
    for name, config in SHAPES.items():
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(root / name)
        make_tokenizer(config.vocab_size).save_pretrained(root / name)
        del model
    content, context, gate = (str(root / name) for name in (*SHAPES, "gate"))
    save_random_gate(ModelPair.load(ModelOptions(content, context)), "deep", Path(gate))
    print(f"sidegate bench --preset code --content-model {content}", end=" ")
    print(f"--context-model {context} --gate {gate}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
