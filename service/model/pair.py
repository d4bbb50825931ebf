"""The two frozen models, loaded once."""

from dataclasses import dataclass

from service.model.content import ContentModel, load_content_model
from service.model.context import ContextModel
from service.model.gate import GateConfig
from service.model.placement import Placement
from service.options import Design, ModelOptions


@dataclass(frozen=True)
class ModelPair:
    content: ContentModel
    context: ContextModel

    @classmethod
    def load(cls, options: ModelOptions, content: ContentModel | None = None) -> "ModelPair":
        """`content` takes the place of the options' content model."""
        placement = Placement.choose(options.context_device or options.device, options.quantization)
        own = Placement.choose(options.device, options.quantization)
        content = content or load_content_model(options.content_model, own)
        return cls(content, ContextModel(options.context_model, placement))

    def gate_config(self, design: Design) -> GateConfig:
        """The shape of a new gate for these models."""
        d = self.content.decoder
        shape = d.width, len(d.layers), d.heads, d.kv_heads
        return GateConfig.of(design, *shape, self.context.width)
