"""`sidegate eval`, on tiny models."""

import json

import pytest

from service.evaluation import display
from service.evaluation.report import Report
from service.training.control import beats_decoy, with_decoys
from service.training.examples import Example
from tests.parts import ROWS, ablate, load_pair, sidegate

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def evaluated(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    rows = [
        {"context": context, "content": content, "target": target, "family": target}
        for context, content, target in ROWS[::2]
    ]
    rows.append({"context": "Say red.", "content": MARKUP, "family": MARKUP})
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = sidegate(
        "eval", folder / "data.jsonl", "--gate", trained, "--json", "--html", folder / "r.html"
    )
    assert done.returncode == 0, done.stderr
    return Report.model_validate_json(done.stdout), (folder / "r.html").read_text()


def test_each_family_is_measured_under_the_four_conditions(evaluated, start, folders, trained):
    report = evaluated[0]
    assert list(report.families) == ["red", "green", "blue", MARKUP]
    red = report.families["red"].conditions
    assert [one.exact_match for one in red.values()] == [1, 0, 0, 0]
    assert red["gate"].loss < 0.5 < red["decoy"].loss
    assert report.families[MARKUP].conditions["in_prompt"].exact_match == 1  # It wrote the target.
    assert set(report.injected) == {"usual places", "new places"}
    assert set(report.harm) == {"chat", "prose"}

    engine = start(pair=load_pair(folders / "content", folders / "context", "auto"))
    results = [
        ablate(engine, content, context, target=target, context_mode="prompt")
        for context, content, target in ROWS[:8:2]
    ]
    assert red["in_prompt"].loss == pytest.approx(
        sum(r.loss_with_context for r in results) / 4, abs=0.05
    )
    assert red["no_context"].loss == pytest.approx(
        sum(r.loss_without_context for r in results) / 4, abs=0.05
    )


def test_the_table_and_the_page_show_the_figures_and_keep_text_as_text(evaluated):
    report, page = evaluated
    row = next(line for line in display.table(report).splitlines() if line.startswith("red "))
    assert row.split()[:4] == [
        "red",
        "4",
        "100.0%",
        f"{report.families['red'].conditions['gate'].loss:.2f}",
    ]
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "item 0" in page


def test_a_gate_that_does_not_beat_its_decoy_exits_non_zero(trained, tmp_path):
    (tmp_path / "data.csv").write_text("context;content;target\nSay red.;a;blue\nSay blue.;b;red\n")
    done = sidegate("eval", tmp_path / "data.csv", "--gate", trained)
    assert done.returncode == 1
    assert "in prompt" in done.stdout
    assert "no better than its decoy" in done.stderr


def test_rows_that_the_gate_cannot_serve_are_named_first(trained, tmp_path):
    (tmp_path / "data.csv").write_text("context,content,target,template\na,b,c,true\na,b,c,false\n")
    done = sidegate("eval", tmp_path / "data.csv", "--gate", trained)
    assert (done.returncode, done.stdout) == (1, "")
    assert "line 3: The gate gate was trained for chat mode" in done.stderr


def test_a_decoy_is_another_context_that_is_not_known_to_agree():
    rows = [Example("A", "x", "1"), Example("B", "x", "1"), Example("C", "x", "2")]
    assert [decoy.context for decoy in with_decoys(rows[:2], rows)] == ["C", "C"]
    assert with_decoys(rows[:1], rows[:1])[0].context not in "ABC"


def test_a_lead_within_the_noise_does_not_beat_the_decoy():
    assert beats_decoy([1.0] * 10, [1.5, 1.2] * 5)
    assert not beats_decoy([1.0] * 10, [2.2, 0.0] * 5)
    assert not beats_decoy([5.0] * 10, [5.05] * 10)
