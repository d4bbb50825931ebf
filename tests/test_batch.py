"""Files of requests, through the commands and a real server whose queue is short."""

import csv
import json
import signal
import subprocess
import sys

import pytest

from service.batch.results import Results
from service.batch.tasks import read_tasks
from service.errors import InvalidInput
from tests.parts import sidegate, wait_until
from tests.scripted import POISON

GREEDY = ["--no-template", "--temperature=0"]


def write_lines(path, rows):
    path.write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_rows_keep_their_order_and_their_errors_through_a_full_queue(url, http, tmp_path):
    slow = {"content": "2", "ignore_eos": True, "max_new_tokens": 150}
    rows = [slow | {"id": n} if n % 2 else {"content": "1", "id": n} for n in range(24)]
    rows += ["{broken", {"content": POISON}, {"content": "2", "temprature": 1}, {"content": "2"}]
    files = "--input", write_lines(tmp_path / "in.jsonl", rows), "--output", tmp_path / "out.jsonl"
    done = sidegate("generate", *files, *GREEDY, "--url", url)
    assert done.returncode == 1
    assert "3 of 28 rows failed" in done.stderr
    assert "line 25: not JSON" in done.stderr
    assert 'status="429"' in http.get("/metrics").text
    results = read_lines(files[3])
    assert [result["input"]["id"] for result in results[:24]] == list(range(24))
    assert [result["text"][:2] for result in results[:24]] == ["🙂日", "ab"] * 12
    assert results[25]["error"]["code"] == "non_finite_logits"
    assert "to temperature" in results[26]["error"]["message"]

    write_lines(files[1], [*rows[:24], *[{"content": "4"}] * 3, rows[-1]])
    done = sidegate("generate", *files, *GREEDY, "--url", url, "--json")
    assert json.loads(done.stdout) == {"rows": 28, "resumed": 25, "failed": 0, "first_error": None}
    assert read_lines(files[3])[:24] == results[:24]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_killed_job_resumes_without_repeating_its_rows(url, tmp_path):
    rows = [{"content": "2", "ignore_eos": True, "max_new_tokens": 60 + n} for n in range(12)]
    files = "--input", write_lines(tmp_path / "in.jsonl", rows), "--output", tmp_path / "out.csv"
    command = ["generate", *map(str, files), *GREEDY, "--url", url, "--concurrency=1", "--json"]
    journal = tmp_path / "out.csv.partial"
    with subprocess.Popen([sys.executable, "-m", "service", *command]) as process:
        wait_until(lambda: journal.exists() and journal.read_text().count("]\n") >= 2)
        process.send_signal(signal.SIGKILL)
    with journal.open("a") as file:
        file.write('["cut sh')
    assert not files[3].exists()
    assert 2 <= json.loads(sidegate(*command).stdout)["resumed"] < 12
    table = read_table(files[3])
    assert [row["max_new_tokens"] for row in table] == [str(60 + n) for n in range(12)]
    assert all(row["text"].startswith("abcdef") for row in table)
    assert json.loads(sidegate(*command).stdout)["resumed"] == 12
    assert read_table(files[3]) == table


def test_ablations_go_to_a_table_in_which_no_text_is_a_formula(url, http, tmp_path):
    (source := tmp_path / "in.csv").write_text('content,target,=note\n=1+1,b,"\t@x"\n-2,+c,\n')
    files = "--input", source, "--output", tmp_path / "out.csv"
    assert sidegate("ablate", *files, "--context=Use JSON.", "--url", url).returncode == 0
    first, second = read_table(files[3])
    assert (first["content"], first["'=note"], second["target"]) == ("'=1+1", "'\t@x", "'+c")
    alone = http.post("/ablate", json={"content": "-2", "target": "+c", "context": "Use JSON."})
    for name in ("loss_with_context", "contribution_pct"):
        assert float(second[name]) == pytest.approx(alone.json()[name], abs=0.5)


CLEAN = [{"content": "a, b", "context": "Go.", "top_k": 3, "template": False}, {"content": "007"}]


@pytest.mark.parametrize(
    "text",
    [
        'context,content,top_k,template\nGo.,"a, b",3,false\n,007,,\n',
        "\ufeffContext;CONTENT ;Top_K;Template\r\nGo.;a, b;3;FALSE\r\n;;;\r\n\r\n;007;;\r\n",
        "Content\n\ncontext\tcontent\ttop_k\ttemplate\t\nGo.\ta, b\t3\tfalse\t\n\t007\t\t\t\n",
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, CLEAN)),
    ],
)
def test_files_as_people_save_them_give_the_same_requests(text, tmp_path):
    (path := tmp_path / "in").write_bytes(text.encode())
    assert [task.request for task in read_tasks("generate", path, {})] == CLEAN


def test_an_ambiguous_cell_is_named(tmp_path):
    (path := tmp_path / "in.csv").write_text("content;temperature\na;0,7\n")
    assert "temperature is '0,7'" in str(read_tasks("generate", path, {})[0].request)


@pytest.mark.parametrize("name", ["in.jsonl", "notes.csv", "other.jsonl"])
def test_a_file_that_is_not_this_jobs_output_is_never_overwritten(name, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"content": "a"}])
    (tmp_path / "notes.csv").write_text("my only line\n")
    write_lines(tmp_path / "other.jsonl", [{"row": 1, "text": "x", "fingerprint": "r0"}])
    before = (tmp_path / name).read_bytes()
    results = Results("generate", tmp_path / name, read_tasks("generate", source, {}))
    with pytest.raises(InvalidInput, match="choose another"), results.opened():
        pass
    assert (tmp_path / name).read_bytes() == before
