"""A tiny instruct model that has really learnt to chat."""

import json
import re

import pytest
import torch

from alignment.errors import AlignmentError
from alignment.map import Map
from alignment.merging import merge
from alignment.verification import verify, verify_folder
from benchmarks.forks import scramble, with_noise
from benchmarks.random_models import make_tokenizer
from tests.alignment.parts import Family, edit_weights
from tests.parts import sidegate

MESSAGES = [
    {"role": "user", "content": "Give the job."},
    {"role": "assistant", "content": "A baker."},
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("verify") / "<b>"
    family = Family(root, max_position_embeddings=128)
    ids = torch.tensor([make_tokenizer(500).apply_chat_template(MESSAGES)["input_ids"]])
    optimizer = torch.optim.Adam(family.instruct.requires_grad_().parameters(), 2e-3)
    for _ in range(15):
        family.instruct(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    family.fork, _ = scramble(with_noise(family.base, 0.05), rotate=True)
    folders = family.write()
    (root / "chat.jsonl").write_text(json.dumps({"messages": MESSAGES}) + "\r\n\r\n", "utf-8-sig")
    merge(*folders, root / "merged")
    return root, folders


def test_the_command_compares_the_merges_and_writes_one_page(inputs, tmp_path):
    root, _ = inputs
    options = [
        "--chat",
        root / "chat.jsonl",
        "--scales=0.5",
        "--report",
        tmp_path / "r.html",
        "--json",
    ]
    done = sidegate("verify", root / "merged", *options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    loss = {(row["model"], row["scale"]): row["chat_loss"] for row in result["rows"]}
    assert loss["aligned", 1] < loss["aligned", 0.5] < loss["fork", 0]
    assert loss["aligned", 1] + 2 < loss["unaligned", 1]
    assert loss["written", 1] == pytest.approx(loss["aligned", 1], abs=1e-3)
    assert (result["best_scale"], result["failures"]) == (1, [])
    page = (tmp_path / "r.html").read_text()
    assert "<svg" in page
    assert "&lt;b&gt;" in page
    assert not re.search(r"<b>|<script|src=|href=\"[^#]", page)


def test_a_wrong_map_fails(inputs, monkeypatch):
    root, folders = inputs
    monkeypatch.setattr(Map, "folded", lambda _, read: read)  # The gains are left unfolded.
    result = verify(*folders, g=root / "merged" / "g.map", scales=[1], chat=root / "chat.jsonl")
    assert "changes the base's logits" in result.failures[0]


def test_a_merge_that_does_not_help_or_was_altered_fails(inputs, tmp_path):
    root, folders = inputs
    merge(*folders, tmp_path / "backwards", scale=-1)
    options = {"scales": [1], "chat": root / "chat.jsonl"}
    assert (
        "no lower than the fork's" in verify_folder(tmp_path / "backwards", **options).failures[0]
    )
    merge(*folders, tmp_path / "altered")
    edit_weights(tmp_path / "altered", lambda weights: weights["lm_head.weight"].mul_(0.5))
    assert "do not score like" in verify_folder(tmp_path / "altered", **options).failures[-1]


def test_bad_input_is_named(inputs, tmp_path):
    (tmp_path / "chat.jsonl").write_text("\n" + json.dumps({"messages": MESSAGES[:1]}))
    with pytest.raises(AlignmentError, match="line 2"):
        verify(*inputs[1], chat=tmp_path / "chat.jsonl")
    with pytest.raises(AlignmentError, match="not the output of a merge"):
        verify_folder(tmp_path)
