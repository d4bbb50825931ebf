"""transformers' own model is the oracle."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_models import save, tiny_model
from service.engine.engine import Engine
from service.errors import InvalidInput, TooLong
from service.model.content import load_content_model
from service.model.placement import Placement
from service.options import EngineOptions
from tests.parts import fresh_gate, generate, load_pair, logits_of

LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 16}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e5, **settings}}


ARCHITECTURES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "llama3 rope": ("llama", rope("llama3", **LLAMA3, **SHORT)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "yarn rope": ("qwen2", rope("yarn", factor=32.0, **SHORT)),
    "mistral": ("mistral", {"sliding_window": 80}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 88}),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_equal_transformers_with_no_context_or_a_fresh_gate(name, folders, tmp_path):
    kind, overrides = ARCHITECTURES[name]
    oracle = tiny_model(kind, **overrides)
    models = load_pair(save(oracle, tmp_path), folders / "context")
    tokens = torch.randint(3, 500, (70,)).tolist()
    expected = oracle(torch.tensor([tokens])).logits[0, :, : models.content.tokenizer.size]
    for chunk in (1, 23, 256):  # Decoding, chunks on a cached past, and one pass.
        with Engine(models, EngineOptions(chunk_tokens=chunk)) as engine:
            for gate in (None, fresh_gate(models, "deep"), fresh_gate(models, "single")):
                actual = logits_of(engine, tokens, gate)
                torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_rows_past_the_tokenizer_are_never_sampled(folders, tmp_path):
    model = tiny_model()
    model.lm_head.weight[500:] *= 100
    with Engine(load_pair(save(model, tmp_path), folders / "context")) as engine:
        done = generate(engine, context="", max_new_tokens=50, temperature=1, seed=0)
    assert max(token.id for token in done.tokens) < 500


def test_a_sliding_window_is_the_served_window(folders, tmp_path):
    models = load_pair(
        save(tiny_model("mistral", sliding_window=64), tmp_path), folders / "context"
    )
    with Engine(models) as engine, pytest.raises(TooLong, match="window of 64"):
        generate(engine, context="", max_new_tokens=64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "architecture is 'gemma'"),
        ({"hidden_act": "gelu"}, "activation is 'gelu'"),
        ({"vocab_size": 300}, "500 tokens but only 300"),
        ({"intermediate_size": 50}, "Cannot load"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
    ],
)
def test_unsupported_content_models_are_refused_by_name(change, message, tmp_path):
    save(tiny_model(), tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InvalidInput, match=message):
        load_content_model(str(tmp_path), Placement.choose("cpu"))


def test_a_missing_weight_is_not_filled_at_random(tmp_path):
    save(tiny_model(), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.2.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InvalidInput, match=r"layers\.2\.mlp\.up_proj"):
        load_content_model(str(tmp_path), Placement.choose("cpu"))


def test_code_in_a_checkpoint_is_not_run(folders, tmp_path):
    save(tiny_model(), tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidInput, match="custom code"):
        load_pair(folders / "content", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_unknown_device_is_refused():
    with pytest.raises(InvalidInput, match="no device 'cuda:99'"):
        Placement.choose("cuda:99")
