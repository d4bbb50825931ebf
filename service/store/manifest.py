"""The manifest that is saved beside a gate's weights."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from service.errors import GateMismatch
from service.model.gate import GateConfig
from service.model.pair import ModelPair
from service.model.prompts import SYSTEM, Mode

FORMAT_VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelRecord(_Record):
    name: str
    width: int
    layers: int
    vocabulary_sha256: str


class PromptFormat(_Record):
    system: str
    template_sha256: str


class Probe(_Record):
    """An example with the losses that it had when the gate was saved."""

    context: str
    decoy_context: str
    content: str
    target: str
    mode: Mode
    loss_with_context: float
    loss_with_decoy_context: float


class Validation(_Record):
    """How the saved weights did on the examples that were held out of training."""

    examples: int
    best_step: int
    loss: float
    loss_with_decoy_context: float
    beats_decoy: bool
    exact_match: dict[str, float]
    """By task family."""


class TrainingRecord(_Record):
    data: Literal["recipe", "file"]
    examples: int
    steps: int
    seed: int
    quantization: str
    started_from: str | None = None
    """The `weights_sha256` of the gate that this run trained further."""
    seconds: float
    validation: Validation


class Fit(_Record):
    """What a gate depends on."""

    content_model: ModelRecord
    context_model: ModelRecord
    prompt_format: PromptFormat

    @classmethod
    def of(cls, models: ModelPair) -> "Fit":
        content, context = models.content, models.context
        return cls(
            content_model=ModelRecord(
                name=content.name,
                width=content.decoder.width,
                layers=len(content.decoder.layers),
                vocabulary_sha256=content.tokenizer.digest,
            ),
            context_model=ModelRecord(
                name=context.name,
                width=context.width,
                layers=context.layers,
                vocabulary_sha256=context.tokenizer.digest,
            ),
            prompt_format=PromptFormat(system=SYSTEM, template_sha256=content.prompts.digest),
        )

    def require(self, loaded: "Fit") -> None:
        """Raise unless the `loaded` models could be the ones described here. Names may differ."""
        for role, wanted, found in (
            ("content", self.content_model, loaded.content_model),
            ("context", self.context_model, loaded.context_model),
        ):
            if (wanted.width, wanted.layers) != (found.width, found.layers):
                cause = (
                    f"has width {found.width} and {found.layers} layers, "
                    f"not {wanted.width} and {wanted.layers}"
                )
            elif wanted.vocabulary_sha256 != found.vocabulary_sha256:
                cause = "has another vocabulary"
            elif role == "content" and self.prompt_format != loaded.prompt_format:
                cause = "has another chat template"
            else:
                continue
            raise GateMismatch(f"its {role} model is {wanted.name}, and {found.name} {cause}")


class Manifest(_Record):
    format_version: int = FORMAT_VERSION
    gate: GateConfig
    fit: Fit
    max_context_tokens: PositiveInt
    modes: tuple[Mode, ...]
    probes: tuple[Probe, ...] = ()
    training: TrainingRecord | None = None
    """Absent from imported gates."""
    weights_sha256: str = ""
    """Filled in when the gate is saved."""
