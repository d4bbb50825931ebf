import json

import pytest

from service.errors import InvalidInput
from service.training.data import read_examples

ROWS = [("Give the job.", "name: Zoë,\njob: vet", "vet"), ("Shout.", 'say "hi"; go', "HI")]
CSV = (
    'context,content,target\nGive the job.,"name: Zoë,\njob: vet",vet\nShout.,"say ""hi""; go",HI\n'
)


def objects(*names):
    return [dict(zip(names, row, strict=True)) for row in ROWS]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines(objects("context", "content", "target"))),
        (
            "a.jsonl",
            "\ufeff\n" + lines(objects("Context", "content", "target")).replace("\n", "\r\n\r\n"),
        ),
        ("a.json", lines(objects("instruction", "input", "output"))),
        ("a.json", json.dumps(objects("instruction", "input", "output"), indent=1)),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",,\r\n\r\n"),
        ("a.csv", "My examples\n\n" + CSV.replace("context,content", " Context , CONTENT")),
        ("a.csv", CSV.replace(",", ";").replace("ë;", "ë,")),
        ("a.tsv", CSV.replace(",", "\t").replace("ë\t", "ë,")),
    ],
)
def test_files_as_people_save_them_read_the_same(tmp_path, name, text):
    assert [(e.context, e.content, e.target) for e in read(tmp_path, name, text)] == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"context": "a", "content": "b", "id": 1, "family": "f"}'),
        ("a.jsonl", '{"context": "a", "content": "b", "target": null, "task": "f"}'),
        (
            "a.jsonl",
            '{"messages": [{"role": "system", "content": "a"}, '
            '{"role": "user", "content": "b"}], "family": "f"}',
        ),
        ("a.csv", "Context,Content,Category\na,b,f"),
        ("a.csv", "context,content,target,family\na,b, ,f"),
    ],
)
def test_a_row_may_leave_its_target_to_the_teacher(tmp_path, name, text):
    [example] = read(tmp_path, name, text)
    assert (example.context, example.content, example.target, example.family) == ("a", "b", "", "f")


def test_a_conversation_gives_one_example_per_assistant_turn(tmp_path):
    turns = [("user", "a"), ("assistant", "A"), ("user", "b\u2028"), ("assistant", "B")]
    messages = [{"role": role, "content": text} for role, text in [("system", "Shout."), *turns]]
    first, second = read(tmp_path, "a.jsonl", lines([{"messages": messages}]))
    assert (first.context, first.history, first.content, first.target) == ("Shout.", (), "a", "A")
    assert (second.history, second.content, second.target) == (tuple(turns[:2]), "b\u2028", "B")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.jsonl",
            '{"context": "a", "target": "b"}\n\n{oops',
            "(?s)line 1: the content is missing.*line 3: not JSON",
        ),
        ("a.jsonl", '{"context": " ", "content": "b", "target": "c"}', "context is empty"),
        ("a.jsonl", '{"context": "a", "content": 1, "target": "c"}', "content must be text"),
        ("a.jsonl", r'{"context": "a", "content": "\ud800", "target": "c"}', "surrogate"),
        ("a.jsonl", '{"context": "a", "instruction": "b", "target": "c"}', "two fields"),
        ("a.jsonl", '{"context": "a", "content": "b", "traget": "c"}', "if 'traget' holds it"),
        ("a.csv", "context,content,Expected answer\na,b,c", "line 2: there is no target"),
        ("a.jsonl", "1\n" * 15, "5 more"),
        ("a.jsonl", "\n", "no examples"),
        ("a.csv", "a,b,c\n1,2,3\n", "no header"),
        ("a.csv", CSV + "a,b, with a comma,c\n", "line 5: 4 cells under 3"),
        ("a.csv", CSV + 'a,"b,c\n', "line 5: broken quoting"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
    ],
)
def test_malformed_rows_are_named(tmp_path, name, text, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, name, text)
