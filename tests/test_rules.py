"""Biases, penalties and schemas, against plain references."""

import json
from collections import Counter

import jsonschema
import pytest
import torch
import transformers

from benchmarks.random_models import tiny_model
from service.engine.graphs import Graphs
from service.engine.sampler import Sampling, choose
from service.errors import InvalidInput
from service.options import EngineOptions
from tests.parts import assert_same_answer, generate, generate_together, request, runner_of

RULES = {
    "presence_penalty": 0.7,
    "frequency_penalty": 0.4,
    "repetition_penalty": 1.3,
    "logit_bias": {"40": 4.0, "41": -100.0},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "tag": {"enum": ["<|im_end|>", "für 日"]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "sizes": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["tag", "code", "sizes"],
    "additionalProperties": False,
}


def test_greedy_tokens_follow_the_penalties_and_logprobs_come_from_before_them(engine, models):
    done = generate(engine, "a b a", "", template=False, max_new_tokens=40, top_logprobs=3, **RULES)
    oracle, prompt, answer = tiny_model(), models.content.tokenizer.encode("a b a"), []
    for token in done.tokens:
        ids = torch.tensor([prompt + answer])
        raw = oracle(ids).logits[:, -1, :500]
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(ids, raw.clone())[0]
        for seen, count in Counter(answer).items():
            scores[seen] -= 0.7 + 0.4 * count
        scores[40:42] += torch.tensor([4, -100])
        assert token.id == scores.argmax()
        assert token.logprob == pytest.approx(raw[0].log_softmax(0)[token.id].item(), abs=1e-4)
        values, best = raw[0].log_softmax(0).topk(3)
        assert [one.id for one in token.top_logprobs] == best.tolist()
        assert [one.logprob for one in token.top_logprobs] == pytest.approx(
            values.tolist(), abs=1e-4
        )
        answer.append(token.id)
    assert 40 in answer


def test_min_p_keeps_the_tokens_that_transformers_keeps():
    logits = torch.tensor([[0.0, -0.5, -1.0, -1.5, -2.0, -6.0]])
    sampling = Sampling(request(temperature=2, min_p=0.5, seed=1), 6)
    drawn = choose(logits.expand(300, -1), [(sampling, position) for position in range(300)])
    kept = transformers.MinPLogitsWarper(0.5)(None, logits / 2)[0].isfinite()
    assert set(drawn[:, 0].tolist()) == set(kept.nonzero()[:, 0].tolist()) == {0, 1, 2}


def test_rules_hold_through_batches_preemption_guesses_and_steps_that_run_ahead(start):
    requests = [
        request("a b " * 9, max_new_tokens=90, **RULES),
        request(max_new_tokens=90, logit_bias={"40": 100.0}),
        request(max_new_tokens=90, json_schema=SCHEMA, ignore_eos=False, temperature=1, seed=2),
    ]
    plain, busy = start(EngineOptions(speculate=False)), start(EngineOptions(kv_tokens=256))
    runner_of(busy).graphs = Graphs(lambda step: step)
    for done, one in zip(generate_together(busy, requests), requests, strict=True):
        assert_same_answer(done, plain.generate(one).result())
    assert busy.loop.preemptions > 0


def test_even_a_random_model_conforms_to_a_schema(engine):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 0, "ignore_eos": False}
    done = generate(engine, json_schema=SCHEMA, n=12, max_new_tokens=None, **options)
    values = [json.loads(choice.text) for choice in done.choices]
    for value in values:
        jsonschema.validate(value, SCHEMA)
    assert {value["tag"] for value in values} == {"<|im_end|>", "für 日"}
    assert {choice.finish_reason for choice in done.choices} == {"stop"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "nsatisfiable"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "noun"}, "noun"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_work(engine, schema, cause):
    with pytest.raises(InvalidInput, match=cause):
        engine.generate(request(json_schema=schema, ignore_eos=False))


@pytest.mark.parametrize(("kv_tokens", "most"), [(160, 160 - 32), (4096, 512)])
def test_without_a_limit_an_answer_fills_the_window_or_the_cache(start, kv_tokens, most):
    done = generate(start(EngineOptions(kv_tokens=kv_tokens)), "a", "Go.", max_new_tokens=None)
    assert most - 16 <= done.usage.content_tokens + done.usage.generated_tokens <= most
