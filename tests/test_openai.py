"""The official client, against a real server."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.scripted import POISON

ASK = [{"role": "system", "content": "Use JSON."}, {"role": "user", "content": "zq"}]


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(client, messages=ASK, **options):
    usual = {"model": "steer", "max_tokens": 6, "temperature": 0, "logprobs": True}
    return client.chat.completions.create(messages=messages, **usual | options)


def logprobs(choice):
    return [token.logprob for token in choice.logprobs.content]


def test_the_active_gate_is_listed_first_and_the_content_model_last(client, http):
    content = http.get("/info").json()["checkpoints"]["content"]
    assert [model.id for model in client.models.list()] == ["steer", content]
    assert client.models.retrieve("steer").object == "model"
    with pytest.raises(openai.NotFoundError, match="no model named"):
        chat(client, model="gpt-4")


@pytest.mark.parametrize("mode", ["gate", "prompt"])
def test_system_and_developer_messages_are_the_context(client, http, mode):
    model = client.models.list().data[mode == "prompt"].id
    parts = [{"type": "text", "text": "Be brief."}]
    answer = chat(client, [*ASK, {"role": "developer", "content": parts}], model=model)
    body = {"context": "Use JSON.\n\nBe brief.", "content": "zq", "context_mode": mode}
    options = {"max_new_tokens": 6, "temperature": 0, "logprobs": True, "stream": False}
    done = http.post("/generate", json=body | options).json()
    assert answer.choices[0].message.content == done["text"]
    expected = [token["logprob"] for token in done["tokens"] if token["bytes"]]
    assert logprobs(answer.choices[0]) == pytest.approx(expected, abs=0.02)
    usage = done["usage"]
    assert answer.usage.prompt_tokens == usage["context_tokens"] + usage["content_tokens"]


def test_earlier_turns_and_tool_results_are_content(client):
    first = chat(client)
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [
        [first.choices[0].message, {"role": "user", "content": "more"}],
        [{"role": "assistant", "content": None, "tool_calls": [call]}],
        [{"role": "tool", "content": "rain", "tool_call_id": "1"}],
    ]
    lengths = [
        chat(client, ASK + more).usage.prompt_tokens
        for more in ([], turns[0], sum(turns, []))  # noqa: RUF017
    ]
    assert lengths[0] + 8 < lengths[1] < lengths[2] - 20


def test_a_stream_adds_up_to_the_plain_answers_and_ends_with_the_usage(client):
    options = {"n": 3, "temperature": 50, "seed": 3, "top_logprobs": 2}
    plain = chat(client, **options)
    with client.chat.completions.stream(
        model="steer",
        messages=ASK,
        max_completion_tokens=6,
        logprobs=True,
        stream_options={"include_usage": True},
        **options,
    ) as stream:
        *chunks, last = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert (last.choices, last.usage.total_tokens) == ([], plain.usage.total_tokens)
    assert {chunk.usage for chunk in chunks} == {None}
    assert len({choice.message.content for choice in plain.choices}) == 3
    for ours, theirs in zip(streamed.choices, plain.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=0.02)
        assert {len(token.top_logprobs) for token in ours.logprobs.content} == {2}


def test_completions_take_several_prompts_and_stop_strings(client):
    options = {"model": "steer", "prompt": ["1", "2"], "n": 2, "temperature": 0, "stop": "de"}
    expected = ["🙂日", "🙂日", "abc", "abc"]
    answer = client.completions.create(**options, logprobs=1)
    assert [(c.index, c.text) for c in answer.choices] == list(enumerate(expected))
    scores = answer.choices[2].logprobs
    assert (scores.tokens[:3], scores.text_offset[:3]) == (list("abc"), [0, 1, 2])
    assert scores.top_logprobs[0] == {"a": scores.token_logprobs[0]}
    texts = [""] * 4
    for chunk in client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


def test_structured_output_parses(client):
    answer = client.chat.completions.parse(model="steer", messages=ASK, response_format=Verdict)
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    free = chat(client, response_format={"type": "json_object"}, max_tokens=2)
    assert free.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"store": True}, "store"),
        ({"extra_body": {"typical_p": 0.5}}, "typical_p"),
        ({"max_completion_tokens": 7}, "differ"),
        ({"messages": ASK[:1]}, "must end with"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content.0.type"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
    ],
)
def test_an_option_that_is_not_honoured_is_refused(client, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        chat(client, **options)
    assert refusal.value.type == "invalid_request_error"


def test_options_that_ask_for_nothing_are_accepted(client):
    assert chat(client, tools=[], stop=None, store=False, user="u", n=None).choices


def test_a_stream_that_fails_raises_and_has_no_end_mark(client, http):
    body = {"model": "steer", "prompt": POISON, "stream": True}
    with pytest.raises(openai.APIError, match="not finite"):
        list(client.completions.create(**body))
    (event,) = http.post("/v1/completions", json=body).text.strip().split("\n\n")
    assert json.loads(event.removeprefix("data: "))["error"]["type"] == "server_error"
    assert http.post("/v1/completions", json=body | {"prompt": "2"}).text.endswith("[DONE]\n\n")
