import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from alignment.errors import AlignmentError
from alignment.fitting import fit
from alignment.merging import merge
from alignment.tensors import decode, encode
from benchmarks.forks import scramble
from benchmarks.random_models import CHAT_TEMPLATE, make_tokenizer, tiny_model
from tests.alignment.parts import (
    FAMILIES,
    Family,
    assert_same_logits,
    edit_json,
    edit_weights,
    load,
    plain_tokenizer,
)
from tests.parts import sidegate

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def family(tmp_path):
    return Family(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_merged(folder, expected, rows=500):
    """Rows past the tokenizer are the fork's, so they are left out."""
    actual = load(folder).state_dict()
    for name, tensor in expected.items():
        torch.testing.assert_close(actual[name][:rows], tensor[:rows], atol=1e-6, rtol=0, msg=name)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_scrambled_fork_merges_like_the_plain_one_in_either_frame(name, tmp_path):
    family = Family(tmp_path, name, vocab_size=500)
    expected = family.expected(0.7)
    family.fork, _ = scramble(family.fork)
    inputs = family.write()
    merge(*inputs, tmp_path / "a", scale=0.7, frame="base")
    assert_merged(tmp_path / "a", expected)
    manifest = merge(*inputs, tmp_path / "b", scale=0.7)
    assert_same_logits(load(tmp_path / "a"), load(tmp_path / "b"))
    assert manifest.verdict == "permuted"
    assert "--frame base" in manifest.notes[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_rotated_base_plus_the_chat_vector_is_the_instruct_model(name, tmp_path):
    family = Family(tmp_path, name, vocab_size=500)
    family.fork, _ = scramble(family.base, rotate=True)
    inputs = family.write()
    for frame in ("fork", "base"):
        merge(*inputs, tmp_path / f"in-{frame}", frame=frame)
        assert_same_logits(load(tmp_path / f"in-{frame}"), family.instruct)
    restored = load(tmp_path / "in-base").state_dict()
    for key, gain in family.base.state_dict().items():
        if key.endswith(("layernorm.weight", "model.norm.weight")):
            assert torch.equal(restored[key], gain)
    torch.testing.assert_close(
        restored[EMBEDDING], family.instruct.state_dict()[EMBEDDING], atol=1e-4, rtol=0
    )


def test_the_command_writes_a_model_that_chats_and_a_manifest(family, out):
    family.instruct.generation_config.eos_token_id = [2, 7]
    base, instruct, fork = family.write()
    assert "chat_template" not in (family.root / "instruct" / "tokenizer_config.json").read_text()
    done = sidegate(
        "merge", "--base", base, "--instruct", instruct, "--fork", fork, "--out", out, "--json"
    )
    manifest = json.loads(done.stdout)
    assert manifest == json.loads((out / "sidegate.json").read_text())
    assert (manifest["fork"]["name"], manifest["scale"], manifest["verdict"]) == (
        fork,
        1,
        "same frame",
    )
    assert len({manifest[role]["digest"] for role in ("base", "instruct", "fork")}) == 3
    assert_merged(out, family.expected())
    tokenizer, model = AutoTokenizer.from_pretrained(out), load(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (CHAT_TEMPLATE, "<|im_end|>")
    assert model.generation_config.eos_token_id == [2, 7]
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_template_in_the_tokenizer_config_is_carried_over(family, out):
    inputs = family.write()
    (family.root / "instruct" / "chat_template.jinja").unlink()
    edit_json(family.root / "instruct" / "tokenizer_config.json", chat_template="x" + CHAT_TEMPLATE)
    edit_json(family.root / "fork" / "tokenizer_config.json", chat_template="stale")
    merge(*inputs, out)
    assert AutoTokenizer.from_pretrained(out).chat_template == "x" + CHAT_TEMPLATE


def test_rows_are_matched_by_token_and_the_forks_own_are_left_alone(family, out):
    expected, order = family.expected()[EMBEDDING], torch.randperm(500)
    spec = json.loads(plain_tokenizer().backend_tokenizer.to_str())
    position = order.argsort().tolist()
    spec["model"]["vocab"] = {text: position[i] for text, i in spec["model"]["vocab"].items()}
    spec["added_tokens"] = [token | {"id": position[token["id"]]} for token in spec["added_tokens"]]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)))
    tokenizer.add_tokens(["kinase"])
    family.fork.resize_token_embeddings(520, mean_resizing=False)
    weights = family.fork.model.embed_tokens.weight.data
    weights[:500] = weights[order]

    manifest = merge(*family.write(fork=tokenizer), out)
    model = load(out)
    torch.testing.assert_close(
        model.state_dict()[EMBEDDING], torch.cat([expected[order], weights[500:]])
    )
    assert model.generation_config.eos_token_id == position[2]
    assert "needs a new gate" in manifest.notes[0]


@pytest.mark.parametrize("rows", [500, 512], ids=["grown", "padded"])
def test_chat_tokens_that_the_fork_lacks_are_added(rows, tmp_path, out):
    family, tokenizer, own = (
        Family(tmp_path, vocab_size=rows),
        make_tokenizer(500),
        plain_tokenizer(),
    )
    tokenizer.add_special_tokens({"eos_token": "<|EOT|>"})
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<|im_end|>", "<|EOT|>")
    family.instruct.resize_token_embeddings(max(rows, 501), mean_resizing=False)
    family.instruct.config.eos_token_id = family.instruct.generation_config.eos_token_id = 500
    own.add_tokens(["kinase"])  # The fork has given the instruct model's id to another token.
    family.fork.resize_token_embeddings(max(rows, 501), mean_resizing=False)

    merge(*family.write(instruct=tokenizer, fork=own), out, scale=0.5)
    model, merged = load(out), AutoTokenizer.from_pretrained(out)
    assert merged.encode("kinase<|EOT|>") == [500, 501]
    assert model.generation_config.eos_token_id == merged.eos_token_id == 501
    weights = model.state_dict()[EMBEDDING]
    assert len(weights) == max(rows, 502)
    assert torch.equal(weights[500], family.fork.state_dict()[EMBEDDING][500])
    assert torch.equal(weights[501], family.instruct.state_dict()[EMBEDDING][500])


def test_an_untrained_end_of_turn_row_is_the_instruct_models(family, out):
    family.base.lm_head.weight[2] = 0
    family.fork.lm_head.weight[2] = -family.instruct.lm_head.weight[2]  # It learnt never to stop.
    merge(*family.write(), out, scale=0.5)
    assert torch.equal(load(out).lm_head.weight[2], family.instruct.lm_head.weight[2])


@pytest.mark.parametrize("untied", ["base", "instruct", "fork"])
def test_one_untied_input_unties_the_output(untied, family, out):
    model = getattr(family, untied)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 1.1, False)
    merge(*family.write(), out)
    assert_merged(out, family.expected())


def test_mixed_half_precisions_are_rounded_once_and_the_loss_is_reported(family, tmp_path):
    family.base.half()
    family.instruct.bfloat16()
    family.fork.bfloat16()
    inputs = family.write()
    manifest = merge(*inputs, tmp_path / "a", scale=0.05)
    assert_merged(tmp_path / "a", {name: x.bfloat16() for name, x in family.expected(0.05).items()})
    assert 0.2 < manifest.rounding_error < 1
    assert "--dtype float32" in manifest.notes[-1]
    assert merge(*inputs, tmp_path / "b", scale=0.05, dtype="float32").rounding_error == 0
    assert_merged(tmp_path / "b", family.expected(0.05))


@given(st.lists(st.floats(-(2.0**120), 2.0**120, width=32), min_size=1))
def test_bfloat16_rounds_as_torch_does(values):
    expected = torch.tensor(values).bfloat16().float().numpy()
    np.testing.assert_array_equal(decode(encode(np.float32(values), "BF16")), expected)


def test_sharded_inputs_in_either_format_and_a_sharded_output(family, out, monkeypatch):
    inputs, fork, instruct = family.write(), family.root / "fork", family.root / "instruct"
    weights = load_file(fork / "model.safetensors") | {"model.rotary_emb.inv_freq": torch.ones(8)}
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({n: t.clone() for n, t in weights.items() if shards[n] == shard}, fork / shard)
    (fork / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    for folder in (fork, instruct):
        (folder / "model.safetensors").unlink()
    family.instruct.save_pretrained(instruct, max_shard_size="200KB")
    monkeypatch.setattr("alignment.output.SHARD_BYTES", 200_000)
    merge(*inputs, out)
    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert_merged(out, family.expected())

    torch.save({"weight": tiny_model()}, fork / "pytorch_model-0.bin")
    with pytest.raises(AlignmentError, match="more than plain tensors"):
        merge(*inputs, family.root / "never")
    (missing := sorted(instruct.glob("model-*"))[1]).unlink()
    with pytest.raises(AlignmentError, match=f"lacks the shard {missing.name}"):
        merge(*inputs, family.root / "never")


def test_the_forks_rope_is_kept_wherever_it_is_written(family, out):
    inputs = family.write()
    edit_json(family.root / "fork" / "config.json", rope_parameters=None, rope_theta=5e5)
    assert "rope_theta of 500000; the instruct model's is 10000" in merge(*inputs, out).notes[0]
    assert load(out).config.rope_parameters["rope_theta"] == 5e5


def test_a_map_is_bound_to_its_checkpoints(family, tmp_path):
    expected = family.expected()
    family.fork, _ = scramble(family.fork)
    base, instruct, fork = family.write()
    fit(base, fork).save(tmp_path / "backwards.map")
    merge(base, instruct, fork, tmp_path / "a", g=tmp_path / "backwards.map", frame="base")
    assert_merged(tmp_path / "a", expected)
    edit_weights(tmp_path / "fork", lambda weights: weights[EMBEDDING][9].add_(1))
    with pytest.raises(AlignmentError, match="other weights"):
        merge(base, instruct, fork, tmp_path / "b", g=tmp_path / "backwards.map")


def poison_the_last_tensor(family):
    family.instruct.model.norm.weight[0] = torch.inf


def scramble_the_instruct_model(family):
    family.instruct, _ = scramble(family.instruct)


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (poison_the_last_tensor, {}, "model.norm.weight in .*instruct holds NaN or infinite"),
        (scramble_the_instruct_model, {}, "instruct is unrelated to .*base, or is in other"),
        (lambda family: None, {"scale": 1e9, "dtype": "float16"}, "overflows float16"),
        (lambda family: None, {"scale": float("nan")}, "finite"),
    ],
)
def test_a_refused_merge_leaves_nothing(prepare, options, message, family, out):
    prepare(family)
    with pytest.raises(AlignmentError, match=message):
        merge(*family.write(), out, **options)
    assert sorted(path.name for path in family.root.iterdir()) == ["base", "fork", "instruct"]


def test_an_input_is_never_overwritten(family):
    inputs = family.write()
    with pytest.raises(AlignmentError, match="already exists"):
        merge(*inputs, inputs[2])


INTERRUPTED = """
import os, resource, signal, sys
from alignment import merging
how, *paths = sys.argv[1:]
if how == "killed":
    merging.write_json = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
assert "torch" not in sys.modules
merging.merge(*paths)
"""


@pytest.mark.parametrize(("how", "code"), [("killed", -9), ("out of disk", 1)])
def test_an_interrupted_merge_leaves_no_output_and_can_be_repeated(how, code, family, out):
    inputs = family.write()
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, how, *inputs, out], capture_output=True
    )
    assert (done.returncode, out.exists()) == (code, False)
    assert how == "killed" or b"Cannot write" in done.stderr
    merge(*inputs, out)
    assert sorted(path.name for path in family.root.iterdir()) == [
        "base",
        "fork",
        "instruct",
        "out",
    ]
