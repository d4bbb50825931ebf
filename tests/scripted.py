"""A model that is wired to write known bytes."""

from itertools import pairwise

from transformers.convert_slow_tokenizer import bytes_to_unicode

from benchmarks.random_models import make_tokenizer, save, save_random_gate, tiny_model
from tests.parts import load_pair

# Given a script's first byte as raw text, the model writes the rest, a byte a token, and then EOS.
SCRIPTS = ["1🙂日".encode(), b"2abcdef", b"3g\xffh", b"4\n \tk", b"5m!", "6\u2028".encode()]
POISON = "!"  # Its embedding overflows in the first layer, and the logits become NaN.
ENDLESS = {"content": "1", "template": False, "ignore_eos": True, "max_new_tokens": 30_000}


def write_models(root, folders):
    """The arguments that serve them."""
    tokenizer = make_tokenizer(500)
    token = {b: tokenizer.convert_tokens_to_ids(char) for b, char in bytes_to_unicode().items()}
    model = tiny_model(max_position_embeddings=32768)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    embedding = model.model.embed_tokens.weight
    for script in SCRIPTS:
        for current, following in pairwise([*(token[byte] for byte in script), 2]):
            model.lm_head.weight[following] += 3 * embedding[current]
    embedding[:, 0], embedding[token[ord(POISON)], 0] = 0, 100
    model.model.layers[0].input_layernorm.weight[0] = 1e38
    content = save(model, root / "content")
    save_random_gate(load_pair(content, folders / "context"), "deep", root / "steer")
    names = {"content-model": content, "context-model": folders / "context", "gate": root / "steer"}
    return [f"--{name}={value}" for name, value in names.items()]
