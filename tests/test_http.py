"""A real server process, on a model that is wired to write known bytes."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import httpx
import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from benchmarks.random_models import make_tokenizer, save_random_gate
from service.bench.process import running_server
from service.client import Client
from service.errors import SidegateError, Unavailable
from tests.parts import events, load_pair, save, sidegate, tiny_model, wait_until

# Given a script's first byte as raw text, the model writes the rest, a byte a token, and then EOS.
SCRIPTS = ["1🙂日".encode(), b"2abcdef", b"3g\xffh", b"4\n \tk", b"5m!", "6\u2028".encode()]
POISON = "!"  # Its embedding overflows in the first layer, and the logits become NaN.
ENDLESS = {"content": "1", "template": False, "ignore_eos": True, "max_new_tokens": 30_000}


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, folders):
    root, tokenizer = tmp_path_factory.mktemp("scripted"), make_tokenizer(500)
    token = {b: tokenizer.convert_tokens_to_ids(char) for b, char in bytes_to_unicode().items()}
    model = tiny_model(max_position_embeddings=32768)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    embedding = model.model.embed_tokens.weight
    for script in SCRIPTS:
        for current, following in pairwise([*(token[byte] for byte in script), 2]):
            model.lm_head.weight[following] += 3 * embedding[current]
    embedding[:, 0], embedding[token[ord(POISON)], 0] = 0, 100
    model.model.layers[0].input_layernorm.weight[0] = 1e38
    content = save(model, root / "content")
    save_random_gate(load_pair(content, folders / "context"), "deep", root / "steer")
    names = {"content-model": content, "context-model": folders / "context", "gate": root / "steer"}
    return [f"--{name}={value}" for name, value in names.items()]


@pytest.fixture(scope="module")
def url(arguments):
    with running_server(*arguments, "--max-running=4", "--max-waiting=2") as (url, _):
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client
        wait_until(lambda: client.get("/info").json()["load"]["kv_pages_used"] == 0)


def both_ways(http, content, **options):
    """The streamed texts and the result, which must be the same without streaming."""
    body = {"content": content, "template": False, "temperature": 0} | options
    *tokens, (last, done) = events(http.post("/generate", json=body))
    assert ({name for name, _ in tokens}, last) == ({"token"}, "done")
    texts = [token["text"] for _, token in tokens]
    assert ("".join(texts), len(texts)) == (done["text"], done["usage"]["generated_tokens"])
    plain = http.post("/generate", json=body | {"stream": False}).json()
    assert (plain["text"], plain["finish_reason"]) == (done["text"], done["finish_reason"])
    return texts, done


def test_characters_split_over_tokens_arrive_whole(http):
    texts, done = both_ways(http, "1")
    assert texts == ["", "", "", "🙂", "", "", "日", ""]
    assert done["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("content", "options", "text", "reason"),
    [
        ("1", {"max_new_tokens": 6}, "🙂", "length"),
        ("1🙂", {}, "日", "stop"),  # The prompt's last token is part of a character.
        ("4", {}, "\n \tk", "stop"),
        ("3", {}, "g\ufffdh", "stop"),
        ("2", {"stop": "cde"}, "ab", "stop"),
        ("2", {"stop": ["efX"]}, "abcdef", "stop"),
        ("2", {"stop": ["cde"], "max_new_tokens": 4}, "abcd", "length"),
        ("2", {"temperature": 0.0001}, "abcdef", "stop"),
        ("2f", {}, "", "stop"),  # The very first token ends the answer.
    ],
)
def test_streamed_and_plain_text_are_right(http, content, options, text, reason):
    _, done = both_ways(http, content, **options)
    assert (done["text"], done["finish_reason"]) == (text, reason)


def test_nan_logits_fail_only_their_own_request(http):
    with http.stream("POST", "/generate", json=ENDLESS | {"temperature": 0}) as bystander:
        lines = bystander.iter_lines()
        stream = events(
            http.post("/generate", json={"content": "5", "template": False, "top_k": 1})
        )
        assert [name for name, _ in stream] == ["token", "token", "error"]
        assert stream[-1][1]["error"]["code"] == "non_finite_logits"
        for extra in ({"top_p": 0.5}, {"context": "Use JSON."}):
            plain = http.post(
                "/generate", json={"content": POISON, "template": False, "stream": False} | extra
            )
            assert (plain.status_code, plain.json()["error"]["code"]) == (500, "non_finite_logits")
        assert http.post("/ablate", json={"content": f"a{POISON}b"}).status_code == 500
        assert http.get("/info").json()["load"]["running"] >= 1
        assert next(lines) == "event: token"
    assert both_ways(http, "2")[1]["text"] == "abcdef"


def test_logprobs_come_from_before_the_filter_and_gates_are_recorded(http):
    options = {"context": "Use JSON.", "max_new_tokens": 4, "logprobs": True, "record_gates": True}
    _, done = both_ways(http, "zq", **options, top_k=1, temperature=2)
    assert done["tokens"] == both_ways(http, "zq", **options)[1]["tokens"]
    assert all(-20 < token["logprob"] <= 0 < token["gate"] < 1 for token in done["tokens"])
    assert min(token["logprob"] for token in done["tokens"]) < -0.01
    assert done["checkpoints"]["gate"] == "steer"


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_slot(http, stream):
    body = json.dumps(ENDLESS | {"stream": stream, "temperature": 0})
    head = "POST /generate HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: http.get("/info").json()["load"]["running"] == 1)
    both_ways(http, "2")  # A few steps, of the thousands that the abandoned request asked for.
    assert http.get("/info").json()["load"]["running"] == 0


def test_a_burst_beyond_the_queue_gets_429(http):
    with ExitStack() as stack:
        body = ENDLESS | {"temperature": 0}
        burst = [stack.enter_context(http.stream("POST", "/generate", json=body)) for _ in range(8)]
        assert [response.status_code for response in burst] == [200] * 6 + [429] * 2
        assert burst[-1].headers["retry-after"] == "1"
        assert json.loads(burst[-1].read())["error"]["code"] == "overloaded"


BAD = {
    "no content": ("/generate", "{}", 422, "content: Field required"),
    "wrong type": ("/generate", '{"content": 5}', 422, "content: Input should be a valid string"),
    "quoted number": ("/generate", '{"content": "a", "top_k": "5"}', 422, "top_k"),
    "unknown field": ("/generate", '{"content": "a", "max_tokens": 5}', 422, "max_tokens"),
    "surrogate": ("/generate", r'{"content": "\ud800"}', 422, "surrogate"),
    "surrogate stop": ("/generate", r'{"content": "a", "stop": ["\ud800"]}', 422, "stop"),
    "surrogate key": ("/generate", r'{"content": "a", "\ud800": 1}', 422, "unicode"),
    "NaN": ("/generate", '{"content": "a", "temperature": NaN}', 422, "temperature"),
    "overflow": ("/generate", '{"content": "a", "top_p": 1e999}', 422, "top_p"),
    "huge seed": ("/generate", f'{{"content": "a", "seed": {2**64}}}', 422, "seed"),
    "empty stop": ("/generate", '{"content": "a", "stop": ""}', 422, "stop"),
    "not JSON": ("/generate", '{"content": ', 422, "not valid JSON"),
    "not UTF-8": ("/generate", b'{"content": "\xff"}', 400, "utf-8"),
    "not an object": ("/ablate", "[]", 422, "body"),
    "unknown gate": ("/generate", '{"content": "a", "gate": "x"}', 404, "steer"),
    "empty raw text": ("/generate", '{"content": "", "template": false}', 400, "empty"),
    "long content": ("/generate", json.dumps({"content": "q" * 40_000}), 400, "32768"),
    "huge content": ("/generate", json.dumps({"content": "q" * 8_000_000}), 400, "32768"),
    "long answer": (
        "/generate",
        '{"content": "a", "max_new_tokens": 40000}',
        400,
        "max_new_tokens",
    ),
    "long context": ("/generate", json.dumps({"content": "a", "context": "q" * 300}), 400, "256"),
    "huge body": ("/generate", json.dumps({"content": "q" * 9_000_000}), 413, "bytes"),
    "long target": ("/ablate", json.dumps({"content": "a", "target": "q" * 40_000}), 400, "32768"),
    "bad item": ("/ablate", '{"items": [{"content": "a b"}, {"content": "a"}]}', 400, "items.1"),
    "item type": ("/ablate", '{"items": [{"content": 1}]}', 422, "items.0.content"),
    "items and more": ("/ablate", '{"items": [{"content": "a b"}], "context": ""}', 422, "context"),
    "no items": ("/ablate", '{"items": []}', 422, "items"),
    "no route": ("/nothing", "{}", 404, "Not Found"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_an_error_that_names_the_cause(http, case):
    path, body, status, cause = BAD[case]
    response = http.post(path, content=body, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert set(response.json()["error"]) == {"code", "message"}
    assert cause in response.json()["error"]["message"]
    assert len(response.text) < 500


def test_a_body_that_is_not_declared_as_json_or_has_no_length_is_handled(http):
    response = http.post("/generate", data={"content": "a"})
    assert "Content-Type: application/json" in response.json()["error"]["message"]
    assert http.post("/generate", content=iter([b" " * 2**20] * 9)).status_code == 413


def test_ablation_items_equal_single_requests(http):
    items = [{"context": c, "content": "a b", "target": "cd"} for c in ("Use JSON.", "Be brief.")]
    batch = http.post("/ablate", json={"items": items}).json()["items"]
    for result, item in zip(batch, items, strict=True):
        alone = http.post("/ablate", json=item).json()
        assert result["loss_with_context"] == pytest.approx(alone["loss_with_context"], abs=0.05)
    assert batch[0]["loss_with_context"] != batch[1]["loss_with_context"]


def test_the_documented_examples_work(http):
    assert http.get("/docs").status_code == http.get("/ready").status_code == 200
    paths = http.get("/openapi.json").json()["paths"]
    for path in ("/generate", "/ablate"):
        examples = paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"]
        assert {http.post(path, json=e["value"]).status_code for e in examples.values()} == {200}


def test_the_client_and_the_commands(url):
    with Client(url, api_key="ignored") as client:
        assert client.generate("2", template=False, temperature=0).text == "abcdef"
        assert list(client.stream("6", template=False, temperature=0))[-1].text == "\u2028"
        with pytest.raises(SidegateError, match="not finite"):
            list(client.stream(POISON, template=False))
    done = sidegate("generate", "-", "--no-template", "--temperature=0", "--url", url, input="2")
    assert (done.returncode, done.stdout) == (0, "abcdef\n")
    done = sidegate("ablate", "--context=Use JSON.", "a", "--target=b", "--json", "--url", url)
    assert [token["text"] for token in json.loads(done.stdout)["tokens"]] == ["b", ""]
    done = sidegate("generate", "a", "--gate=x", "--url", url)
    assert done.returncode == 1
    assert done.stderr == "sidegate: There is no gate named 'x'; the active one is steer.\n"


def test_a_key_guards_the_work_and_sigterm_lets_streams_finish(arguments):
    with running_server(*arguments, "--api-key=s3cret") as (url, process):
        assert httpx.get(f"{url}/health").status_code == 200
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "s3cret"}):
            response = httpx.post(f"{url}/generate", json={"content": "a"}, headers=headers)
            assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthorized")
        with Client(url, "s3cret") as client, ThreadPoolExecutor() as pool:
            options = ENDLESS | {"max_new_tokens": 1500, "temperature": 0}
            answer = pool.submit(client.generate, **options)
            wait_until(lambda: client.info().load.running == 1)
            process.terminate()
            assert answer.result().usage.generated_tokens == 1500
            process.wait(30)
            with pytest.raises(Unavailable, match="sidegate serve"):
                client.info()
