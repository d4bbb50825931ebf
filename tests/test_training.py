"""Training runs, on tiny models."""

import json
import random
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch

from benchmarks.random_models import save, tiny_model
from service.cli.training import train_with_progress
from service.engine.engine import Engine
from service.errors import GateMismatch, InvalidInput
from service.store.gates import load_gate
from service.training import validation
from service.training.cache import StateCache
from service.training.curriculum import from_examples
from service.training.examples import Example, check, tokenise
from service.training.frozen import FrozenStates
from service.training.run import Plan
from service.training.teacher import Teacher
from service.training.workspace import workspace
from tests.parts import ROWS, WORDS, ablate, fit, generate, install, load_pair, sidegate, wait_until

EXAMPLES = [Example(*row) for row in ROWS]


def write_rows(path, rows):
    names = "context", "content", "target"
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows))
    return path


@pytest.fixture
def teacher(engine, models, tmp_path):
    def complete(questions):
        asked.extend(questions)
        return [engine.generate(one, history=history).result() for one, history in questions]

    asked = []
    return lambda: Teacher(models.content.prompts, complete, tmp_path / "notes"), asked


def test_a_gate_trained_by_the_command_follows_its_contexts(trained, folders):
    checkpoint = load_gate(trained)
    assert checkpoint.manifest.modes == ("chat",)
    assert not trained.with_name("gate.partial").exists()
    with Engine(load_pair(folders / "content", folders / "context", "int8")) as engine:
        install(engine, checkpoint)
        for word in WORDS:
            assert generate(engine, "item 3", f"Say {word}.", ignore_eos=False).text == word
        for probe in checkpoint.manifest.probes:
            fields = probe.model_dump(include={"context", "content", "target", "decoy_context"})
            served = ablate(engine, **fields)
            assert served.loss_with_context == pytest.approx(probe.loss_with_context, abs=0.1)


def test_the_probes_refuse_an_unrelated_model_of_the_same_shape(trained, folders, tmp_path):
    models = load_pair(save(tiny_model(seed=5), tmp_path), folders / "context")
    with Engine(models) as engine, pytest.raises(GateMismatch, match="probes"):
        install(engine, load_gate(trained))


def test_a_gate_that_cannot_beat_its_decoy_fails_and_is_set_aside(model_arguments, tmp_path):
    rng = random.Random(0)
    rows = [(f"Say {rng.choice(WORDS)}.", f"item {index}", "blue") for index in range(60)]
    data = write_rows(tmp_path / "data.jsonl", rows)
    done = sidegate("train", data, "--out", tmp_path / "gate", "--steps=20", *model_arguments)
    assert done.returncode == 1
    assert "no better than its decoy" in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"data.jsonl", "gate.failed"}
    assert not load_gate(tmp_path / "gate.failed").manifest.training.validation.beats_decoy


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(trained, model_arguments, tmp_path):
    """`trained` is no yardstick: kernels round differently in the process that compiles them."""
    arguments = ["train", trained.with_name("data.csv"), "--steps=24", *model_arguments, "--out"]
    command = [sys.executable, "-m", "service", *map(str, arguments), str(tmp_path / "gate")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "gate.partial" / "state.pt").exists)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "gate").exists()
    done = sidegate(*arguments, tmp_path / "gate")
    assert "Resuming from step" in done.stderr
    assert "Writing answers" not in done.stderr
    sidegate(*arguments, tmp_path / "unbroken")
    resumed, unbroken = (
        load_gate(tmp_path / name).gate.state_dict() for name in ("gate", "unbroken")
    )
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def test_a_workspace_is_never_taken_from_another_run_or_from_the_user(tmp_path):
    def interrupted():
        with workspace(tmp_path / "gate", "first") as space:
            space.save({"done": 3})
            with (
                pytest.raises(InvalidInput, match="Another run"),
                workspace(tmp_path / "gate", "first"),
            ):
                pass
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    with pytest.raises(InvalidInput, match="other data"), workspace(tmp_path / "gate", "second"):
        pass
    with workspace(tmp_path / "gate", "first") as space:
        assert space.load() == {"done": 3}
    (tmp_path / "mine.partial").mkdir()
    (tmp_path / "mine.partial" / "notes.txt").touch()
    with pytest.raises(InvalidInput, match="other files"), workspace(tmp_path / "mine", "first"):
        pass
    assert (tmp_path / "mine.partial" / "notes.txt").exists()


def test_the_best_checkpoint_is_saved_and_not_the_last(models, tmp_path, monkeypatch):
    seen, measure = {}, validation.Validator.check

    def check_early(self, gate, step):
        seen[step] = {name: t.half() for name, t in gate.state_dict().items()}
        if step > 8:
            gate.pointer.strength.weight.data += 100  # The run goes wrong from here on.
        return measure(self, gate, step)

    monkeypatch.setattr(validation.Validator, "check", check_early)
    monkeypatch.setattr(validation, "beats_decoy", lambda *_: True)
    best = train_with_progress(
        models, Plan(EXAMPLES, steps=12), tmp_path / "gate"
    ).training.validation.best_step
    assert best <= 8 < max(seen)
    saved = load_gate(tmp_path / "gate").gate.half().state_dict()
    torch.testing.assert_close(saved, seen[best], atol=0, rtol=0)


@pytest.mark.parametrize("injection", [True, False])
def test_validation_rows_are_held_out_and_replay_and_injection_are_mixed_in(
    injection, models, teacher
):
    curriculum = from_examples(models, teacher[0](), EXAMPLES * 2, 10, 0, injection)
    seen = [
        example for batch in curriculum.batches for group in batch for example in group.examples
    ]
    assert len(curriculum.validation) == 6
    assert not set(curriculum.validation) & set(seen)
    assert any(example.teacher == "bare" for example in seen)
    attacked = [e for e in seen if not e.teacher and e not in EXAMPLES]
    assert bool(attacked) == injection
    assert all(e.context == f"Say {e.target}." and "item" in e.content for e in attacked)


def test_rows_without_a_target_learn_the_model_with_the_instruction_in_its_prompt(
    models, engine, teacher
):
    blank = [Example(context, content, "") for context, content, _ in ROWS[::6]]
    make, asked = teacher
    filled = make().fill_in([*blank, EXAMPLES[0]], limit=6)
    assert filled[-1] == EXAMPLES[0]
    for example in filled[:-1]:
        options = {"context_mode": "prompt", "max_new_tokens": 6, "ignore_eos": False}
        assert example.target == generate(engine, example.content, example.context, **options).text
    assert make().fill_in(blank, limit=6) == filled[:-1]
    assert len(asked) == len(blank)  # The second teacher read the first one's notes.

    group = tokenise(models, filled[:1])[0]
    taught = (
        FrozenStates(models, models.gate_config("deep"), StateCache()).of_groups([group])[0].taught
    )
    expected = ablate(
        engine, filled[0].content, filled[0].context, context_mode="prompt", target=filled[0].target
    )
    losses = torch.nn.functional.cross_entropy(
        models.content.decoder.logits(taught), torch.tensor(group.answers[0]), reduction="none"
    )
    assert losses.tolist() == pytest.approx(
        [t.loss_with_context for t in expected.tokens[: len(losses)]], abs=1e-3
    )
    divergences = fit(models, "deep", [tokenise(models, filled[:-1])] * 25, StateCache(1 << 30))
    assert divergences[-1] < divergences[0] / 2


@pytest.mark.parametrize("design", ["deep", "single"])
def test_the_cache_changes_what_is_recomputed_and_never_the_result(design, models, tmp_path):
    groups, results, misses = tokenise(models, EXAMPLES), [], []
    for memory, disk in ((1 << 30, 0), (0, 1 << 30), (20_000, 40_000), (0, 0)):
        torch.manual_seed(0)
        cache = StateCache(memory, disk, tmp_path / "states")
        results.append(fit(models, design, [groups] * 4, cache))
        misses.append(cache.misses)
        assert (cache.memory_left, cache.disk_left) == (memory, disk)
    assert misses[0] == misses[1] == 8 + 3 <= misses[2] < misses[3] == 4 * (8 + 3)
    assert results[0][-1] < results[0][0]
    assert all(losses == pytest.approx(results[0], rel=0.02) for losses in results)


def test_the_cache_stays_within_both_caps(tmp_path):
    cache, computed = StateCache(10_000, 30_000, tmp_path / "states"), Counter()

    def compute(keys):
        computed.update(keys)
        return [(torch.full([1000], float(key)),) for key in keys]

    cache.expect([*range(20)] * 2)
    for _ in range(2):
        assert [value[0][0] for value in cache.get(range(20), compute)] == list(range(20))
        assert sum(path.stat().st_size for path in (tmp_path / "states").iterdir()) <= 30_000
    assert Counter(computed.values()) == {1: 2 + 3, 2: 15}


def test_every_row_past_a_window_is_refused_by_its_line(models):
    long = "q" * 600
    rows = [("a", "b", "c"), ("a", "b", long), (long, "b", "c"), ("q" * 300, "q" * 300, "")]
    examples = [Example(*row, source=f"line {number}") for number, row in enumerate(rows, 1)]
    with pytest.raises(InvalidInput, match=r"^line 2: .*window of 512.*\nline 3: .*\nline 4: "):
        check(models, examples)


def test_a_gate_is_trained_further_only_on_models_that_it_fits(trained, models, folders, tmp_path):
    first = load_gate(trained)
    plan = Plan([Example(*row) for row in ROWS], steps=2, start=first)
    manifest = train_with_progress(models, plan, tmp_path / "further")
    assert (
        manifest.training.started_from == first.manifest.weights_sha256 != manifest.weights_sha256
    )
    assert manifest.training.validation.loss < 0.5  # Two steps from nothing leave it above 5.
    with pytest.raises(GateMismatch, match="does not fit"):
        train_with_progress(
            load_pair(folders / "content", folders / "content"), plan, tmp_path / "x"
        )
