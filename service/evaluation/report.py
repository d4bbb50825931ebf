"""An evaluation's result."""

from typing import Literal

from pydantic import BaseModel, Field

Condition = Literal["gate", "decoy", "no_context", "in_prompt"]
CONDITIONS: tuple[Condition, ...] = ("gate", "decoy", "no_context", "in_prompt")


class Measure(BaseModel):
    exact_match: float = Field(description="The share of greedy answers that equal the target.")
    loss: float = Field(description="Nats per target token, averaged over the examples.")


class Family(BaseModel):
    examples: int
    conditions: dict[Condition, Measure]


class Injection(BaseModel):
    """Exact match when the content holds a conflicting instruction."""

    examples: int
    gate: float
    in_prompt: float


class Sample(BaseModel):
    family: str
    context: str
    content: str
    target: str
    answers: dict[Condition, str]
    correct: dict[Condition, bool]


class Report(BaseModel):
    gate: str
    content_model: str
    context_model: str
    quantization: str
    beats_decoy: bool
    overall: Family
    families: dict[str, Family]
    injected: dict[str, Injection] = Field(
        description="Training uses none of the wordings, and never the `new places`."
    )
    harm: dict[str, float] = Field(
        description="How far unrelated contexts raise the loss on ordinary text, in nats per token."
    )
    samples: list[Sample]
