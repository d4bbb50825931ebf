"""OpenAI's request bodies, and what they mean here. A field that is not honoured is refused."""

import json
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from service.errors import InvalidInput
from service.model.prompts import Turn
from service.schemas import (
    MAX_ITEMS,
    MAX_TOP_LOGPROBS,
    Context,
    JsonSchema,
    SamplingOptions,
    Strict,
    Text,
    listed,
)

MAX_MESSAGES = 4096


class _Part(Strict):
    idle: ClassVar[dict[str, list[object]]] = {}
    """Fields of the protocol that Sidegate lacks, and the values at which they ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in given.keys() & cls.idle.keys():
            if given.pop(name) not in cls.idle[name]:
                raise ValueError(f"Sidegate does not support `{name}`")
        return given


class TextPart(_Part):
    type: Literal["text"]
    text: Text


class Function(_Part):
    name: Text
    arguments: Text


class ToolCall(_Part):
    id: Text
    type: Literal["function"]
    function: Function


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Part):
    idle: ClassVar[dict[str, list[object]]] = {"annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[TextPart],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart]),
    ] = Field(default=[])
    name: Text | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: Text | None = None

    @property
    def text(self) -> str:
        calls = [
            json.dumps(one.function.model_dump(), ensure_ascii=False) for one in self.tool_calls
        ]
        said = "\n".join([*(part.text for part in self.content if part.text), *calls])
        return f"{self.name}: {said}" if self.name else said


class StreamOptions(_Part):
    idle: ClassVar[dict[str, list[object]]] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = Field(
        default=False, description="Count the completion's tokens in every chunk."
    )


class NamedSchema(_Part):
    name: Text = ""
    description: Text = Field(default="", description="Added to the context.")
    definition: JsonSchema = Field(default={}, alias="schema")
    strict: bool = Field(default=True, description="The schema is enforced either way.")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _matches_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class Body(SamplingOptions, _Part):
    idle: ClassVar[dict[str, list[object]]] = {
        "audio": [],
        "best_of": [1],
        "echo": [False],
        "function_call": ["none"],
        "functions": [[]],
        "metadata": [{}],
        "modalities": [["text"]],
        "parallel_tool_calls": [False, True],
        "prediction": [],
        "reasoning_effort": ["none"],
        "service_tier": ["auto", "default"],
        "store": [False],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }

    model: Text = Field(
        description="A gate, or the content model to put the context in its prompt."
    )
    temperature: float = Field(default=1, ge=0, le=100)
    max_tokens: int | None = Field(default=None, ge=1)
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Text = Field(default="", description="A label, which is not kept.")

    def options(self, *instructions: str) -> dict[str, Any]:
        """The fields of /generate that all of this body's requests share."""
        named = self.response_format.json_schema
        plain = {"type": "object"} if self.response_format.type == "json_object" else None
        texts = [*instructions, named.description if named else ""]
        return {name: getattr(self, name) for name in SamplingOptions.model_fields} | {
            "context": "\n\n".join(filter(None, texts)),
            "json_schema": named.definition if named else plain,
        }


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def translate(self) -> tuple[list[dict[str, Any]], list[Turn]]:
        """The fields of each request, and the turns before its content."""
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InvalidInput("max_tokens and max_completion_tokens differ; send only one.")
        rules = [m.text for m in self.messages if m.role in ("system", "developer")]
        spoken = [m for m in self.messages if m.role not in ("system", "developer")]
        # Many templates know no tool role, and some insist that the other two alternate.
        by_side = groupby(spoken, lambda m: "assistant" if m.role == "assistant" else "user")
        turns = [(role, "\n\n".join(message.text for message in run)) for role, run in by_side]
        if not turns or turns[-1][0] != "user":
            raise InvalidInput("The conversation must end with a user or a tool message.")
        fields = self.options(*rules) | {
            "content": turns[-1][1],
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }
        return [fields], turns[:-1]


class CompletionBody(Body):
    prompt: Annotated[
        list[Text],
        Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True),
        BeforeValidator(listed, json_schema_input_type=str | list[str]),
    ]
    context: Context = Field(default="", description="The instruction; an extension.")
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)

    def translate(self) -> tuple[list[dict[str, Any]], list[Turn]]:
        if len(self.prompt) * self.n > MAX_ITEMS:
            raise InvalidInput(f"The prompts times n come to more than {MAX_ITEMS} answers.")
        fields = self.options(self.context) | {
            "template": False,
            "max_new_tokens": self.max_tokens or 16,
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs or 0,
        }
        return [fields | {"content": prompt} for prompt in self.prompt], []
