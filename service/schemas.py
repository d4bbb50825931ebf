"""Requests and results, shared by the engine, the HTTP API and the client."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_BODY_BYTES = 8 << 20
MAX_STOPS, MAX_STOP_LENGTH, MAX_ITEMS = 16, 256, 64
MAX_BIASES, MAX_TOP_LOGPROBS, MAX_SCHEMA_BYTES = 4096, 20, 256 << 10

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    if match := _SURROGATE.search(text):
        raise ValueError(f"the text has a lone surrogate at character {match.start()}")
    return text


def listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _bounded_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        size = len(json.dumps(schema, ensure_ascii=False, allow_nan=False).encode())
    except RecursionError as error:
        raise ValueError("the schema is nested too deeply") from error
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return schema


Text = Annotated[str, AfterValidator(well_formed)]
Context = Annotated[Text, AfterValidator(str.strip)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), AfterValidator(well_formed)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_bounded_schema)]
TokenId = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")]
FinishReason = Literal["stop", "length"]


def describe_invalid(problems: Sequence[Any]) -> str:
    """pydantic's errors as one line that names each field, and never quotes the input."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))[:100]}: {problem['msg']}" for problem in problems[:5]
    )


class Strict(BaseModel):
    """A request's body, or a part of one."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, fields: Any) -> Any:
        """pydantic would describe every unknown one, which takes seconds for a million."""
        if isinstance(fields, dict) and len(fields) > MAX_ITEMS:
            raise ValueError(f"an object has {len(fields)} fields")
        return fields


class SteeredRequest(Strict):
    """What generation and ablation share."""

    content: Text = Field(description="The data or question.")
    context: Context = Field(
        default="", description="The instruction. An empty one bypasses the gate."
    )
    context_mode: Literal["gate", "prompt"] = Field(
        default="gate",
        description="`prompt` makes the context the content model's system prompt instead.",
    )
    gate: Text | None = Field(default=None, description="A gate's name; the active one by default.")
    template: bool = Field(
        default=True, description="`false` treats the content as raw text, not chat."
    )


class SamplingOptions(Strict):
    """What /generate and OpenAI's protocol share."""

    temperature: float = Field(default=0.7, ge=0, le=100, description="Below 0.001 is greedy.")
    top_k: int | None = Field(
        default=None, ge=0, description="Keep the k likeliest tokens; 0 keeps all."
    )
    top_p: float | None = Field(default=None, ge=0, le=1, description="Keep this much probability.")
    min_p: float = Field(
        default=0, ge=0, le=1, description="Keep tokens this likely beside the best one."
    )
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_BIASES, fail_fast=True, description="By token id."
    )
    n: int = Field(default=1, ge=1, le=MAX_ITEMS, description="How many answers to write.")
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Stop],
        Field(max_length=MAX_STOPS, fail_fast=True),
        BeforeValidator(listed, json_schema_input_type=Stop | list[Stop] | None),
    ] = Field(default=[], description="Strings that end the answer and are not sent.")
    ignore_eos: bool = False


class GenerateRequest(SamplingOptions, SteeredRequest):
    max_new_tokens: int | None = Field(default=256, ge=1, description="null is as many as fit.")
    json_schema: JsonSchema | None = Field(
        default=None, description="The answer is JSON that conforms to this schema."
    )
    stream: bool = Field(
        default=True, description="`false` returns the `done` object as plain JSON."
    )
    logprobs: bool = Field(default=False, description="Add each token's log-probability.")
    top_logprobs: int = Field(
        default=0, ge=0, le=MAX_TOP_LOGPROBS, description="Add the likeliest tokens too."
    )
    record_gates: bool = Field(default=False, description="Add each token's mean gate value.")


class AblateRequest(SteeredRequest):
    target: Text | None = Field(
        default=None,
        description="The answer to score. Without it, the content is scored as raw text.",
    )
    decoy_context: Context | None = Field(
        default=None, description="An unrelated instruction, as the control; built in by default."
    )


class AblateBatch(Strict):
    items: list[AblateRequest] = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)


def _absent(value: Any) -> bool:
    return value is None


class Candidate(BaseModel):
    """A token that could have come. Its bytes may be part of a character."""

    text: str
    id: int
    bytes: list[int]
    logprob: float


class Token(BaseModel):
    """One generated token. `text` is empty while a character or a stop string is undecided."""

    text: str
    id: int
    index: int | None = Field(default=None, exclude_if=_absent, description="Of its answer.")
    logprob: float | None = Field(default=None, exclude_if=_absent)
    bytes: list[int] | None = Field(default=None, exclude_if=_absent)
    top_logprobs: list[Candidate] | None = Field(default=None, exclude_if=_absent)
    gate: float | None = Field(default=None, exclude_if=_absent)


class Checkpoints(BaseModel):
    content: str
    gate: str | None


class Usage(BaseModel):
    context_tokens: int
    content_tokens: int
    generated_tokens: int
    cached_context_tokens: int
    cached_content_tokens: int


class Answer(BaseModel):
    text: str
    finish_reason: FinishReason
    tokens: list[Token] | None = Field(
        default=None, exclude_if=_absent, description="Present with `logprobs` or `record_gates`."
    )


class Done(Answer):
    """The first answer, and what the whole request used."""

    checkpoints: Checkpoints
    usage: Usage
    choices: list[Answer] | None = Field(
        default=None, exclude_if=_absent, description="Every answer, if `n` is above 1."
    )

    @property
    def answers(self) -> list[Answer]:
        return self.choices or [self]


class AblatedToken(BaseModel):
    text: str
    id: int
    loss_with_context: float
    loss_without_context: float
    loss_with_decoy_context: float | None


class Ablation(BaseModel):
    """Losses are in nats per token."""

    loss_with_context: float
    loss_without_context: float
    loss_with_decoy_context: float | None
    contribution_pct: float
    tokens: list[AblatedToken]
    checkpoints: Checkpoints


class Ablations(BaseModel):
    items: list[Ablation]


class ErrorDetail(BaseModel):
    code: str
    message: str
    type: str | None = Field(default=None, exclude_if=_absent, description="Under /v1 only.")


class ErrorBody(BaseModel):
    error: ErrorDetail


class ModelInfo(BaseModel):
    name: str
    device: str
    quantization: str
    window: int
    weight_bytes: int


class GateInfo(BaseModel):
    design: str
    max_context_tokens: int
    modes: list[str]


class Load(BaseModel):
    running: int
    waiting: int
    kv_pages_used: int
    kv_pages: int


class Info(BaseModel):
    version: str
    content_model: ModelInfo
    context_model: ModelInfo
    checkpoints: Checkpoints
    gates: dict[str, GateInfo]
    limits: dict[str, int]
    load: Load
