import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from benchmarks.random_models import make_tokenizer, save, save_random_gate
from service.engine.engine import Engine
from service.engine.requests import JobBuilder
from service.errors import GateMismatch, InvalidInput
from service.store.gates import load_gate
from service.store.imports import import_single_gate
from tests.parts import (
    RECORD,
    assert_same_answer,
    generate,
    generate_together,
    load_pair,
    logits_of,
    request,
)


def cross_gate_state(content=64, context=32, heads=4, kv_heads=2):
    torch.manual_seed(0)
    shapes = {
        "q_proj": (heads * 64, content),
        "k_proj": (kv_heads * 64, context),
        "v_proj": (kv_heads * 64, context),
        "o_proj": (content, heads * 64),
        "gate_down": (256, content),
        "gate_up": (content, 256),
    }
    state = {f"{name}.weight": torch.randn(s) * s[1] ** -0.5 for name, s in shapes.items()}
    return state | {"norm.weight": 1 + torch.randn(content) * 0.1}


@torch.no_grad()
def assert_import_equals_the_formula(models, state, folder, tolerance):
    torch.save(state, folder / "cross_gate.pt")
    import_single_gate(models, folder / "cross_gate.pt", folder / "imported")
    context, tokens = "Return the job.", models.content.prompts.prompt(RECORD)
    content_model = AutoModelForCausalLM.from_pretrained(models.content.name, dtype=torch.float32)
    context_model = AutoModel.from_pretrained(models.context.name, dtype=torch.float32)
    h = content_model.model(torch.tensor([tokens])).last_hidden_state[0]
    c = context_model(torch.tensor([models.context.tokenizer.encode(context)])).last_hidden_state[0]

    def project(x, name):
        return x @ state[f"{name}.weight"].T

    q, k, v = (
        project(x, f"{name}_proj").unflatten(1, (-1, 64)).transpose(0, 1)
        for x, name in ((h, "q"), (c, "k"), (c, "v"))
    )
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    retrieved = project(((q @ k.mT / 8).softmax(-1) @ v).transpose(0, 1).flatten(1), "o_proj")
    mixed = h + project(F.gelu(project(h, "gate_down")), "gate_up").sigmoid() * retrieved
    normed = mixed / (mixed.square().mean(-1, keepdim=True) + 1e-6).sqrt() * state["norm.weight"]
    expected = content_model.lm_head(normed)[:, : models.content.tokenizer.size]
    with Engine(models) as engine:
        actual = logits_of(engine, tokens, load_gate(folder / "imported"), context)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_an_imported_gate_equals_the_reference_formula(models, tmp_path):
    assert_import_equals_the_formula(models, cross_gate_state(), tmp_path, 1e-4)


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (cross_gate_state(context=48), GateMismatch, r"k_proj.weight .* \[128, 48\]"),
        (cross_gate_state() | {"norm.weight": None}, InvalidInput, "no tensor norm.weight"),
        (cross_gate_state() | {"extra": torch.ones(1)}, InvalidInput, "extra"),
        (cross_gate_state() | {"norm.weight": torch.ones(64) / 0}, InvalidInput, "not finite"),
        (torch.nn.Linear(1, 1), InvalidInput, "plain tensors"),
    ],
)
def test_a_wrong_state_dict_is_refused(state, error, message, models, tmp_path):
    torch.save(state, tmp_path / "state.pt")
    with pytest.raises(error, match=message):
        import_single_gate(models, tmp_path / "state.pt", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("design", ["deep", "single"])
def test_the_context_changes_the_logits_and_padding_does_not(design, engine):
    short = request(context="Use JSON.", gate=design)
    long = request(context="Return the job, and end with cheers. " * 9, gate=design)
    alone = [engine.generate(one).result() for one in (short, long)]
    assert abs(alone[0].tokens[0].logprob - alone[1].tokens[0].logprob) > 1e-2
    for together, expected in zip(generate_together(engine, [short, long]), alone, strict=True):
        assert_same_answer(together, expected)


def test_an_empty_or_blank_context_bypasses_the_gate_exactly(engine, models):
    with Engine(models) as bare:
        expected = generate(bare, "hi", "", template=False)
    for context in ("", " \n"):
        done = generate(engine, "hi", context, template=False)
        assert_same_answer(done, expected, tolerance=0)
        assert done.checkpoints.gate is None


def test_a_word_of_either_text_can_be_copied_in_any_case_with_or_without_its_space(models):
    tokenizer, words = (
        models.content.tokenizer,
        models.content.speller("Give the job.", "JOB: Pilot"),
    )
    spelt = [
        [tokenizer.decode([t for t in form[1:] if t >= 0]) for form in word]
        for word in words.spellings.tolist()
    ]
    assert [word[0] for word in spelt] == [
        "Give",
        "the",
        "job",
        ".",
        "\n",
        "JOB",
        ":",
        "Pilot",
        "\n",
    ]
    assert spelt[7] == ["Pilot", " Pilot", "PILOT", " PILOT", "pilot", " pilot", "Pilot", " Pilot"]
    assert words.links[:, 0].tolist() == [-1, -1, 5, -1, -1, 2, -1, -1, -1]
    assert words.spellings[7, 0, 0] == tokenizer.encode(":")[-1]


def test_the_two_streams_keys_and_values_are_independent_of_each_other(start):
    def cached(content, context):
        engine = start()
        (job,) = JobBuilder(engine.deployment.models).generations(
            request(content, context), engine.deployment.gate
        )
        seen = {}

        def look(_):
            for name, text, length in (
                ("prompt", job, job.boundary),
                ("context", job.instruction, len(job.instruction.tokens)),
            ):
                slots = (torch.tensor(text.pages)[:, None] * 16 + torch.arange(16)).flatten()
                seen[name] = engine.loop._cache.layers[:, :, :, slots[:length]]

        job._on_token = look
        engine.loop.submit([job])
        job.future.result()
        return seen | {"overlap": job.bound.memory.kv[:, 0], "memory": job.bound.memory.kv[:, 1:]}

    first, other_context, other_content = (
        cached(*texts)
        for texts in ((RECORD, "Use JSON."), (RECORD, "Give the job."), ("JSON", "Use JSON."))
    )
    torch.testing.assert_close(first["prompt"], other_context["prompt"])
    for part in ("context", "memory"):
        torch.testing.assert_close(first[part], other_content[part])
    assert not torch.allclose(first["overlap"], other_content["overlap"])  # The request's own row.


@torch.no_grad()
def test_a_llama_context_model_has_the_states_that_transformers_gives(models):
    sequences = [[5, 6, 7], list(range(10, 90))]
    oracle = AutoModel.from_pretrained(models.context.name)
    for tokens, states in zip(sequences, models.context.read(sequences), strict=True):
        layers = oracle(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        expected = torch.stack([layers[index][0] for index in (0, 2, -1)], dim=1)
        torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 2}),
        ("bert", {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}),
        ("t5", {"d_model": 64, "num_layers": 2, "num_heads": 2, "d_ff": 64}),
    ],
)
def test_any_text_model_can_read_the_context(kind, sizes, quantization, folders, tmp_path):
    model = AutoModel.from_config(AutoConfig.for_model(kind, vocab_size=400, **sizes))
    context = save(model, tmp_path / "model", make_tokenizer(400))
    models = load_pair(folders / "content", context, quantization)
    save_random_gate(models, "deep", tmp_path / "gate")
    with Engine(models) as engine:
        engine.activate(load_gate(tmp_path / "gate"))
        first, second = (generate(engine, context=text) for text in ("Use JSON.", "名前 🙂"))
    assert first.tokens[0].logprob != second.tokens[0].logprob
