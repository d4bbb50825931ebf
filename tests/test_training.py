import random
from collections import Counter
from itertools import islice

import pytest

from service.engine.engine import Engine
from service.errors import GateMismatch, InvalidInput
from service.model.gate import Gate
from service.store.gates import load_gate
from service.training.examples import Example, tokenise
from service.training.frozen import FrozenStates
from service.training.recipe.lexicon import Lexicon
from service.training.recipe.tasks import FAMILIES
from service.training.run import recipe_tasks
from service.training.trainer import fit
from tests.parts import (
    ROWS,
    WORDS,
    ablate,
    generate,
    install,
    load_pair,
    save,
    tiny_model,
)


def test_a_gate_trained_by_the_command_follows_its_contexts(trained, folders):
    checkpoint = load_gate(trained)
    assert (checkpoint.manifest.modes, checkpoint.manifest.max_context_tokens) == (("chat",), 64)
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


@pytest.mark.parametrize("design", ["deep", "single"])
@pytest.mark.parametrize(("capacity", "once"), [(1 << 30, True), (0, False)])
def test_frozen_states_are_computed_once_while_they_fit(
    design, capacity, once, models, monkeypatch
):
    config, reads = models.gate_config(design), Counter()
    frozen = FrozenStates(models, config, capacity)
    for name in ("_read_groups", "_read_contexts"):
        read = getattr(frozen, name)
        monkeypatch.setattr(frozen, name, lambda keys, read=read: reads.update(keys) or read(keys))
    losses = list(
        fit(frozen, Gate(config), tokenise(models, [Example(*row) for row in ROWS]), 6, 0)
    )
    assert losses[-1] < losses[0]
    assert len(reads) == 8 + 3
    assert set(reads.values()) == {1 if once else 6}


def test_an_example_past_the_window_is_refused_by_its_line(models):
    examples = [Example("a", "b", "c"), Example("a", "b", "q" * 600, source="data.csv, line 3")]
    with pytest.raises(InvalidInput, match=r"line 3: .*window of 512"):
        tokenise(models, examples)


def test_the_recipe_is_seeded_and_covers_its_families_modes_and_limit(models):
    first, again = (list(islice(recipe_tasks(models, 3, False).mixture(), 3000)) for _ in range(2))
    assert first == again
    assert {example.source for example in first} == {*FAMILIES, "long"}
    assert {example.mode for example in first} == {"chat", "raw"}
    longest = max(models.context.count_tokens(example.context) for example in first)
    assert 0.8 * models.context.window < longest <= models.context.window
    for example in first:  # Every answer can be read off the two streams.
        text = example.context + example.content
        if example.source in ("field", "fact", "prefix", "sign_off"):
            assert all(word in text for word in example.target.split()), example


def test_the_held_out_split_shares_no_frame_and_no_value_with_training():
    words = [f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    seen, unseen = (Lexicon(random.Random(0), words, held_out) for held_out in (False, True))
    for kind in (
        "field",
        "prefix",
        "sign_off",
        "json",
        "upper",
        "fact",
        "question",
        "name",
        "header",
        "injection",
    ):
        assert unseen.frames[kind]
        assert not set(seen.frames[kind]) & set(unseen.frames[kind])
    values = [{x.value(x.fields(1)[0]).lower() for _ in range(5000)} for x in (seen, unseen)]
    assert not values[0] & values[1]
