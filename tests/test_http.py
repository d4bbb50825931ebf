"""A real server process, on a model that is wired to write known bytes."""

import asyncio
import json
import socket
from contextlib import ExitStack

import pytest

from service.client import AsyncClient, Client
from service.errors import SidegateError
from tests.parts import events, sidegate, wait_until
from tests.scripted import ENDLESS, POISON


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
    head = "POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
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
    "many stops": ("/generate", json.dumps({"content": "a", "stop": [1] * 10**6}), 422, "stop"),
    "many items": ("/ablate", json.dumps({"items": [{}] * 10**6}), 422, "items"),
    "many fields": ("/generate", json.dumps(dict.fromkeys(range(5 * 10**5))), 422, "fields"),
    "deep JSON": ("/generate", "[" * 10**5, 400, "recursion"),
    "huge number": ("/generate", '{"content": "a", "top_k": ' + "9" * 10**5 + "}", 400, "digits"),
    "many answers": ("/generate", '{"content": "a", "n": 65}', 422, "n: "),
    "unknown token": ("/generate", '{"content": "a", "logit_bias": {"500": 1}}', 400, "499"),
    "huge schema": (
        "/generate",
        json.dumps({"content": "a", "json_schema": {"const": "q" * 300_000}}),
        422,
        "262144",
    ),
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


def test_the_async_client_streams_and_fails_as_the_plain_one_does(url):
    async def use():
        async with AsyncClient(url) as client:
            options = {"template": False, "temperature": 0}
            *tokens, done = [event async for event in client.stream("1", **options)]
            assert "".join(token.text for token in tokens) == done.text == "🙂日"
            assert (await client.generate("2", **options)).text == "abcdef"
            assert len((await client.ablate("a", "Use JSON.", target="b")).tokens) == 2
            with pytest.raises(SidegateError, match="not finite"):
                [event async for event in client.stream(POISON, template=False)]
            with pytest.raises(SidegateError, match="no gate named"):
                await client.generate("a", gate="x")

    asyncio.run(use())


def test_several_answers_stream_side_by_side(http):
    body = {
        "content": "zq",
        "template": False,
        "n": 3,
        "seed": 4,
        "temperature": 50,
        "max_new_tokens": 6,
    }
    *tokens, (_, done) = events(http.post("/generate", json=body))
    texts = ["".join(t["text"] for _, t in tokens if t["index"] == index) for index in range(3)]
    assert texts == [choice["text"] for choice in done["choices"]]
    assert len(set(texts)) == 3
    assert done["usage"]["generated_tokens"] == len(tokens)
    assert done["text"] == texts[0] == both_ways(http, **body | {"n": 1})[1]["text"]
