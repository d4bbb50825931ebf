"""Guesses and steps that run ahead change how fast tokens come, and never which."""

import pytest

from service.engine.drafts import Drafter
from service.engine.graphs import Graphs
from service.engine.jobs import Generation
from service.options import EngineOptions
from tests.parts import assert_same_answer, generate_together, request, runner_of
from tests.test_engine import MIXED


def test_guesses_follow_the_latest_match_and_grow_while_they_come_true():
    drafter = Drafter([*range(100, 140), 0xD800, 1, 2])
    lengths = []
    for token in range(105, 112):
        drafter.push(token)
        lengths.append(len(drafter.guess(10)))
    assert lengths == [0, 0, 3, 7, 10, 10, 10]
    assert drafter.guess(3) == [112, 113, 114]
    drafter.push(7)
    assert drafter.guess(10) == []


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1, "seed": 3, "top_p": 0.9}, {"stop": "e"}]
)
def test_checking_guesses_changes_no_token(options, graphs, start, monkeypatch):
    requests = [
        request(max_new_tokens=40, **options),
        request("b", "", max_new_tokens=23, **options),
    ]
    expected = generate_together(start(EngineOptions(speculate=False)), requests)
    truth = {
        one.content: [t.id for t in done.tokens]
        for one, done in zip(requests, expected, strict=True)
    }

    def guess(job, limit):
        """Right but for every fifth token."""
        tokens = [t + (at % 5 == 4) for at, t in enumerate(truth[job.request.content])]
        return [token % 500 for token in tokens[len(job.generated) :][:limit]]

    monkeypatch.setattr(Generation, "guess", guess)
    engine, steps = start(), []
    runner, run = runner_of(engine), runner_of(engine).run
    runner.graphs = Graphs(lambda step: step) if graphs else None
    monkeypatch.setattr(runner, "run", lambda step: steps.append(step) or run(step))
    for done, plain in zip(generate_together(engine, requests), expected, strict=True):
        assert_same_answer(done, plain)
        assert done.text == plain.text
    assert len(steps) <= len(expected[0].tokens) // 3 + len(expected[1].tokens) // 5 + 2
    assert engine.loop.load.kv_pages_used == 0


def test_steps_that_run_ahead_are_used_and_change_no_token(start, monkeypatch):
    engine, launches, steps = start(EngineOptions(kv_tokens=512)), [], []
    runner = runner_of(engine)
    runner.graphs, launch, run = Graphs(lambda step: step), runner._launch, runner.run
    monkeypatch.setattr(runner, "_launch", lambda *a: launches.append(len(a) > 1) or launch(*a))
    monkeypatch.setattr(runner, "run", lambda step: steps.append(step) or run(step))
    for done, plain in zip(*(generate_together(e, MIXED) for e in (engine, start())), strict=True):
        assert_same_answer(done, plain)
    assert launches.count(False) < len(steps) - 10
