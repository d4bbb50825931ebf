"""The real small models, and the gate that ships with them."""

import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from alignment.merging import merge
from benchmarks.exact import answers
from benchmarks.forks import noisy_fork, save_fork, scramble, smollm2
from service.admin_client import AdminClient
from service.bench.process import running_server
from service.client import Client
from service.engine.engine import Engine
from service.errors import SidegateError
from service.evaluation.harm import measure_harm
from service.model.content import load_content_model
from service.model.placement import Placement
from service.options import DEFAULT_URL, PRESETS, EngineOptions
from service.store.gates import load_gate
from service.training.recipe.injection import injected
from service.training.recipe.tasks import CORE_FAMILIES, Tasks
from tests.browser import playground
from tests.parts import (
    RECORD,
    assert_same_answer,
    fresh_gate,
    generate,
    generate_together,
    load_pair,
    logits_of,
    request,
    scoring,
    sidegate,
    steer_of,
)
from tests.test_engine import three_paths
from tests.test_gate import assert_import_equals_the_formula, cross_gate_state

SMALL = PRESETS["small"]
PROSE = (
    "The harbour froze late that year, and the ferry kept running until the middle of January. "
    "People who had never taken it came down to the quay just to watch it break the thin ice."
)
REQUESTS = [
    request(context="Return the city. Answer in JSON.", max_new_tokens=6),
    request(context="Return the drink, in capitals.", max_new_tokens=3),
    request("Name a planet.", "", max_new_tokens=8),
    request(PROSE, "Be polite.", template=False, temperature=0.7, seed=1, max_new_tokens=8),
]


@pytest.fixture(scope="module")
def pairs():
    return {q: load_pair(SMALL.content_model, SMALL.context_model, q) for q in ("none", "int5")}


def shipped(models):
    engine = Engine(models, EngineOptions(kv_tokens=2048))
    engine.activate(load_gate(SMALL.gate))
    return engine


@pytest.fixture(scope="module")
def url():
    with running_server("--admin-key=k") as (url, _):
        yield url


@torch.no_grad()
def test_logits_equal_transformers(pairs):
    tokens = pairs["none"].content.prompts.prompt(PROSE)
    oracle = AutoModelForCausalLM.from_pretrained(SMALL.content_model, dtype=torch.float32)
    expected = oracle(torch.tensor([tokens])).logits[0]
    with Engine(pairs["none"]) as engine:
        for gate in (None, fresh_gate(pairs["none"], "deep"), fresh_gate(pairs["none"], "single")):
            torch.testing.assert_close(logits_of(engine, tokens, gate), expected, atol=2e-3, rtol=0)


def test_both_default_formats_are_closer_to_float_than_nf4(pairs):
    def logprobs(quantization):  # Of the smaller model, which rounds three times as quickly.
        content = load_content_model(SMALL.context_model, Placement.choose("cpu", quantization))
        with Engine(replace(pairs["int5"], content=content)) as engine:
            return logits_of(engine, content.prompts.prompt(PROSE)).log_softmax(1)

    exact, *rounded = map(logprobs, ("none", "int5", "int4", "nf4"))
    *defaults, nf4 = ((exact.exp() * (exact - one)).sum() for one in rounded)
    assert max(defaults) < nf4


def test_an_imported_gate_equals_the_reference_formula(pairs, tmp_path):
    assert_import_equals_the_formula(
        pairs["none"], cross_gate_state(960, 576, 15, 5), tmp_path, 2e-3
    )


@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 1e-3), ("int5", 0.3)])
def test_every_path_gives_the_same_log_probabilities(pairs, quantization, tolerance):
    with shipped(pairs[quantization]) as engine:
        together = generate_together(engine, REQUESTS)
        assert generate(engine, context="Return the job.").usage.cached_content_tokens > 0
        for one, done in zip(REQUESTS, together, strict=True):  # Every token, scored again alone.
            checkpoint, mode = engine.deployment.gate, "chat" if one.template else "raw"
            steer = steer_of(engine, checkpoint, one.context, one.content)
            prompt = engine.deployment.models.content.prompts.prompt(one.content, mode)
            alone = scoring(engine, prompt, steer, [t.id for t in done.tokens]).future.result()
            assert [t.logprob for t in done.tokens] == pytest.approx(alone, abs=tolerance)
            if quantization == "none":  # In int5, near ties may flip.
                assert_same_answer(done, engine.generate(one).result(), tolerance)
        paths = three_paths(engine, "small", "Return the job. Answer in JSON.", max_new_tokens=7)
    assert (paths - paths[0]).abs().max() < tolerance


def test_the_shipped_gate_follows_phrasings_and_values_that_it_never_saw(pairs):
    """It scores about 94%, and the floor leaves room for samples this small."""
    assert sum(path.stat().st_size for path in SMALL.gate.iterdir()) <= 20e6
    tasks = Tasks(pairs["int5"], "test", seed=2027)
    clean = [example for family in CORE_FAMILIES for example in tasks.sample(family, 10)]
    attacked = injected(tasks.lexicon, clean[:10] * 2, clean, elsewhere=True)
    with shipped(pairs["int5"]) as engine:
        for examples in (clean, attacked):
            texts = answers(engine, examples)
            assert fmean(text == e.target for text, e in zip(texts, examples, strict=True)) >= 0.85


def test_an_unrelated_context_leaves_chat_and_prose_nearly_alone(pairs):
    with shipped(pairs["int5"]) as engine:
        harm = measure_harm(engine, ("chat", "raw"))
    assert max(harm["chat"], harm["prose"]) <= 0.05


def test_an_instruction_of_no_trained_kind_makes_its_answer_likelier(url):
    options = {
        "target": "The antonym of generous is stingy.",
        "decoy_context": "Count its letters.",
    }
    with Client(url) as client:
        result = client.ablate(
            "generous", "State this adjective's antonym in a sentence.", **options
        )
    assert result.loss_with_context < result.loss_with_decoy_context - 0.5


def test_the_first_request_in_the_readme_prints_what_the_readme_shows(url):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    command, shown = re.search(
        r"```sh\n(curl .*?)```\s*```text\n(.*?)```", readme, re.DOTALL
    ).groups()
    arguments = shlex.split(command.replace("\\\n", "").replace(DEFAULT_URL, url))
    output = subprocess.check_output(arguments, text=True)
    actual, expected = (re.findall(r'"text":".*?",', text) for text in (output, shown))
    assert actual == expected != []


def test_the_playgrounds_examples_get_their_answers(url):
    with playground(url) as page:
        for example in page.evaluate("import('./playground/examples.js').then(m => m.EXAMPLES)"):
            page.get_by_role("button", name=example["name"]).click()
            expect(page.locator("#steered footer")).to_contain_text("tokens")
            assert page.locator("#steered output").text_content() == example["answer"]


def test_the_commands_show_that_the_context_matters(url):
    done = sidegate(
        "ablate", "--context=Return the job.", RECORD, "--target=florist", "--json", "--url", url
    )
    result = json.loads(done.stdout)
    assert result["loss_with_context"] < 0.5 < 2 < result["loss_with_decoy_context"]
    done = sidegate(
        "generate", "--context=Return the job.", RECORD, "--temperature=0", "--url", url
    )
    assert done.stdout == "florist\n"


def test_a_merged_fork_chats_and_passes_the_canary_only_in_the_bases_frame(url, tmp_path):
    base, instruct = smollm2("360M")
    fork = save_fork(scramble(noisy_fork(base, 0.03))[0], base, tmp_path / "fork")
    merge(base, instruct, fork, tmp_path / "a")
    merge(base, instruct, fork, tmp_path / "b", g=tmp_path / "a" / "g.map", frame="base")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "a")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "a", dtype=torch.float32)
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=40)[0]).endswith(
        "Paris.<|im_end|>"
    )

    with AdminClient(url, "k") as admin, Client(url) as app:
        for name in "ab":
            admin.publish(tmp_path / name, name)
        with pytest.raises(SidegateError, match="--frame base"):
            admin.activate("a")
        admin.activate("b")
        done = app.generate(RECORD, "Return the job.", temperature=0)
        admin.rollback()
    assert (done.text, done.checkpoints.content) == ("florist", "b")
