import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from benchmarks.random_models import save, save_random_gate, tiny_model
from service.engine.engine import Engine
from service.errors import GateMismatch, InvalidInput, Overloaded, TooLong, Unavailable
from service.options import EngineOptions
from service.schemas import AblateRequest
from service.store.gates import load_gate
from service.training.cache import StateCache
from service.training.examples import Example, Group
from service.training.forward import score
from service.training.frozen import FrozenStates
from tests.parts import (
    RECORD,
    ablate,
    assert_same_answer,
    generate,
    generate_together,
    load_pair,
    request,
    runner_of,
    scoring,
    steer_of,
    wait_until,
)

MIXED = [
    request(),
    request(context="Use JSON. " * 12, max_new_tokens=40),
    request(context="", max_new_tokens=30),
    request(RECORD * 3, gate="single", max_new_tokens=25),
    request("x", template=False, temperature=1, seed=7, max_new_tokens=50),
    request(context_mode="prompt", temperature=0.8, top_k=20, top_p=0.9, seed=2**64 - 1),
]


def test_cached_equals_uncached(engine):
    first, second = generate(engine), generate(engine)
    assert_same_answer(first, second)
    assert (first.usage.cached_content_tokens, first.usage.cached_context_tokens) == (0, 0)
    assert second.usage.cached_content_tokens == (first.usage.content_tokens - 1) // 16 * 16
    assert second.usage.cached_context_tokens == first.usage.context_tokens > 0


def test_one_cached_prompt_serves_every_context_and_gate(start):
    warm = start()
    generate(warm, context="Another instruction.", gate="single")
    done = generate(warm)
    assert done.usage.cached_content_tokens > 0
    assert_same_answer(done, generate(start()))


def test_kv_from_answer_positions_is_never_a_cached_prefix(start, models):
    """One prompt ends on a page boundary, and the other continues through its steered answer."""
    warm, prompt = start(), list(range(10, 42))
    answer = list(range(100, 140))
    steer = steer_of(warm, warm.deployment.find_gate("deep"), "Use JSON.")

    scoring(warm, prompt, steer, answer)
    after, alone = (scoring(engine, prompt + answer, None, [5, 6]) for engine in (warm, start()))
    assert after.cached == 16
    assert after.future.result() == pytest.approx(alone.future.result(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        EngineOptions(),
        EngineOptions(chunk_tokens=7, max_running=3),
        EngineOptions(kv_tokens=304, chunk_tokens=20, context_cache_bytes=1),
    ],
    ids=["roomy", "chunked", "preempted"],
)
def test_batched_equals_alone(options, start, monkeypatch):
    alone, engine, preempted = start(), start(options), []
    preempt = engine.loop._scheduler._preempt
    monkeypatch.setattr(engine.loop._scheduler, "_preempt", lambda: preempted.append(preempt()))
    for done, one in zip(generate_together(engine, MIXED), MIXED, strict=True):
        assert_same_answer(done, alone.generate(one).result())
    assert bool(preempted) == bool(options.kv_tokens)
    assert engine.loop.load.kv_pages_used == 0


def three_paths(engine, design, context="Return the job.", **options):
    """An answer's log-probabilities from generation, ablation and training."""
    done = generate(engine, context=context, gate=design, **options)
    answer, prompt = (
        [t.id for t in done.tokens],
        engine.deployment.models.content.prompts.prompt(RECORD),
    )
    checkpoint = engine.deployment.find_gate(design)
    scored = scoring(engine, prompt, steer_of(engine, checkpoint, context), answer).future.result()
    example, neighbour = Example(context, RECORD, ""), Example("Say more. " * 5, RECORD, "")
    groups = [
        Group(prompt, [neighbour, example], [[7, 8, 9], answer], 9),
        Group(prompt[:9], [neighbour], [[7] * 30], 9),
    ]
    frozen = FrozenStates(engine.deployment.models, checkpoint.gate.config, StateCache())
    trained = score(frozen, checkpoint.gate, groups)[example].logprobs
    return torch.tensor([[t.logprob for t in done.tokens], scored, trained])


@pytest.mark.parametrize("design", ["deep", "single"])
@pytest.mark.parametrize(
    ("quantization", "tolerance"), [("none", 1e-4), ("nf4", 1e-3), ("int8", 0.15)]
)
def test_generation_ablation_and_training_agree(design, quantization, tolerance, start, folders):
    engine = start(pair=load_pair(folders / "content", folders / "context", quantization))
    paths = three_paths(engine, design)
    assert (paths - paths[0]).abs().max() < tolerance


def test_an_ablation_reports_the_three_losses(engine, models):
    result = ablate(engine, target="florist", decoy_context="Use JSON.")
    assert [token.id for token in result.tokens] == models.content.prompts.answer("florist")
    assert "".join(token.text for token in result.tokens) == "florist"
    assert result.loss_with_context == pytest.approx(
        fmean(t.loss_with_context for t in result.tokens)
    )
    gain = result.loss_without_context - result.loss_with_context
    assert abs(gain) > 0.01
    assert result.contribution_pct == pytest.approx(100 * gain / result.loss_without_context)
    swapped = ablate(engine, context="Use JSON.", target="florist")
    assert swapped.loss_with_context == pytest.approx(result.loss_with_decoy_context, abs=1e-4)
    empty = ablate(engine, context="", target="florist")
    assert empty.loss_with_context == pytest.approx(result.loss_without_context, abs=1e-4)
    assert empty.contribution_pct == 0


def test_an_ablation_reads_its_prompt_once(engine, monkeypatch):
    rows, run = [], runner_of(engine).run
    monkeypatch.setattr(
        runner_of(engine),
        "run",
        lambda step: rows.extend(w.stop - w.start for w in step) or run(step),
    )
    items = [AblateRequest(content=RECORD * 6, context=f"Rule {i}.", target="a") for i in range(4)]
    engine.ablate(items).result()
    prompt = len(engine.deployment.models.content.prompts.prompt(RECORD * 6))
    assert sum(rows) <= prompt + 6 * (16 + 2)  # Four contexts, one bare pass and one decoy.


def test_without_a_target_each_token_is_scored_from_those_before_it(engine, models):
    whole, start = ablate(engine, RECORD + " the job"), ablate(engine, RECORD)
    assert [t.loss_with_context for t in whole.tokens[: len(start.tokens)]] == pytest.approx(
        [t.loss_with_context for t in start.tokens], abs=1e-4
    )
    ids = torch.tensor([models.content.tokenizer.encode(RECORD)])
    expected = torch.nn.functional.cross_entropy(tiny_model()(ids).logits[0, :-1, :500], ids[0, 1:])
    assert start.loss_without_context == pytest.approx(expected.item(), abs=1e-4)
    prompted = ablate(engine, RECORD, context_mode="prompt")
    assert [t.id for t in prompted.tokens] == ids[0, 1:].tolist()
    assert prompted.loss_with_context != prompted.loss_without_context
    with pytest.raises(InvalidInput, match="two tokens"):
        ablate(engine, "a")


def test_new_weights_under_an_old_name_use_no_stale_entry(start, models, tmp_path):
    save_random_gate(models, "deep", tmp_path / "deep", seed=1)
    warm, cold = start(), start()
    old = generate(warm)
    for engine in (warm, cold):
        engine.activate(load_gate(tmp_path / "deep"))
    new = generate(warm)
    assert new.usage.cached_context_tokens == 0
    assert new.tokens[0].logprob != old.tokens[0].logprob
    assert_same_answer(new, generate(cold))


def test_rewriting_a_checkpoint_does_not_touch_a_loaded_model(start, folders, tmp_path):
    content, context = save(tiny_model(), tmp_path / "a"), tmp_path / "b"
    save(tiny_model(seed=1, hidden_size=32), context)
    engine = start(EngineOptions(context_cache_bytes=1), load_pair(content, context))
    before = generate(engine, "hi", template=False)
    for path in tmp_path.glob("*/model.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert_same_answer(generate(engine, "hi", template=False), before)


def test_the_context_cache_is_bounded(start):
    engine = start(EngineOptions(context_cache_bytes=300_000))
    contexts = [f"Return field {index}." for index in range(12)]
    for context in contexts:
        generate(engine, context=context, max_new_tokens=1)
    assert generate(engine, context=contexts[-1]).usage.cached_context_tokens > 0
    assert generate(engine, context=contexts[0]).usage.cached_context_tokens == 0


def test_a_fault_in_a_step_fails_only_its_own_request(start, monkeypatch):
    engine, alone = start(), start()
    run = runner_of(engine).run

    def faulty(step):
        if any(work.sequence.request.seed == 13 for work in step):
            raise MemoryError("no room")
        return run(step)

    monkeypatch.setattr(runner_of(engine), "run", faulty)
    # The failing request is first to claim the prompt's pages, which the others then share.
    failed, *others = generate_together(engine, [request(seed=13), *MIXED])
    assert (failed.status, failed.code) == (503, "out_of_memory")
    for done, one in zip(others, MIXED, strict=True):
        assert_same_answer(done, alone.generate(one).result())
    assert engine.loop.load.kv_pages_used == 0


def test_a_cancelled_request_is_gone_within_a_step(engine):
    submitted, tokens = threading.Event(), []

    def on_token(token):
        tokens.append(token)
        if len(tokens) == 3:
            submitted.wait()
            future.cancel()

    future = engine.generate(request(max_new_tokens=300), on_token)
    submitted.set()
    wait_until(lambda: future.cancelled() and engine.loop.load.running == 0)
    assert len(tokens) == 3
    assert engine.loop.load.kv_pages_used == 0


def test_concurrent_tokenising_gives_the_same_answers(engine):
    requests = [request(f"{RECORD} {index}", max_new_tokens=2) for index in range(48)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda one: engine.generate(one).result(), requests))
    for done, one in zip(answers, requests, strict=True):
        assert_same_answer(done, engine.generate(one).result())


def test_limits_are_refused_by_name(start, models):
    engine = start(EngineOptions(kv_tokens=160, max_running=1, max_waiting=1))
    with pytest.raises(TooLong, match="KV cache holds 160"):
        generate(engine, max_new_tokens=200)
    with pytest.raises(TooLong, match="at most 256"):
        generate(engine, context="q" * 300)
    with pytest.raises(Overloaded):
        generate_together(engine, [request()] * 3)
    deep = engine.deployment.find_gate("deep")
    engine.activate(replace(deep, manifest=deep.manifest.model_copy(update={"modes": ("chat",)})))
    with pytest.raises(GateMismatch, match="chat mode, not raw"):
        generate(engine, template=False)
    with pytest.raises(InvalidInput, match="--max-memory"):
        Engine(models, EngineOptions(max_memory=1000))


def test_without_a_gate_only_a_steering_context_is_refused(models):
    with Engine(models) as engine:
        with pytest.raises(GateMismatch, match="sidegate train"):
            generate(engine)
        assert generate(engine, context_mode="prompt").usage.generated_tokens == 12
        assert ablate(engine, context="", target="a").loss_with_decoy_context is None
    with pytest.raises(Unavailable):
        generate(engine, context="")
