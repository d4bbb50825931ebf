"""The presets and the options that choose and place the models. Imports nothing heavy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

PresetName = Literal["small", "code"]
Quantization = Literal["auto", "int4", "int5", "int8", "nf4", "none"]
Design = Literal["deep", "single"]

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_STORE = Path("~/.local/share/sidegate")
DRAIN_SECONDS = 300
ROUTING_HEADER = "X-Session-Id"
"""Ray Serve shows this header to its router. Clients put a digest of the context in it."""
READY = "Ready at"
"""`sidegate serve` prints this and its URL once it takes requests."""


@dataclass(frozen=True)
class Preset:
    content_model: str
    context_model: str
    gate: Path | None
    """The gate that ships in the package. Without one, the first start trains it."""


PRESETS: dict[PresetName, Preset] = {
    "small": Preset(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        Path(__file__).parent / "gates" / "small",
    ),
    "code": Preset(
        "deepseek-ai/deepseek-coder-6.7b-instruct", "meta-llama/Llama-3.2-3B-Instruct", None
    ),
}


def preset_gate(name: PresetName, store: Path) -> Path:
    """The folder of the preset's gate, which a first start may have yet to train."""
    return PRESETS[name].gate or store / "gates" / name


@dataclass(frozen=True)
class ModelOptions:
    """Which models to load, and how. Each model is a hub id or a folder."""

    content_model: str
    context_model: str
    quantization: Quantization = "auto"
    device: str | None = None
    """The first GPU if there is one, otherwise the CPU."""
    context_device: str | None = None
    """The same as `device` unless given."""

    @property
    def key(self) -> str:
        """What the store keeps this pair's active checkpoints under."""
        models = self.resolved()
        return f"{models.content_model} + {models.context_model}"

    def resolved(self) -> Self:
        """With folders that name the same place from any working directory."""
        content, context = (
            str(Path(name).resolve()) if Path(name).is_dir() else name
            for name in (self.content_model, self.context_model)
        )
        return replace(self, content_model=content, context_model=context)


@dataclass(frozen=True)
class EngineOptions:
    """The engine's bounds. What is None is chosen for the device."""

    max_running: int = 64
    max_waiting: int = 256
    chunk_tokens: int | None = None
    """Prompt tokens read in one step, which bounds the gap between other streams' tokens."""
    kv_tokens: int | None = None
    speculate: bool = True
    """Check guesses that are copied from the prompt, several to a step."""
    context_cache_bytes: int = 256 << 20
    max_memory: int | None = None
    """Bytes that the weights and caches may take on the content model's device."""

    @property
    def capacity(self) -> int:
        return self.max_running + self.max_waiting
