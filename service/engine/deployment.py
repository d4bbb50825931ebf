"""What new requests are served with: the models, the default gate, and a way to other gates."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

from service import schemas
from service.engine.loop import Loop
from service.errors import InvalidInput
from service.model.pair import ModelPair
from service.store.gates import Checkpoint


@dataclass(frozen=True)
class Deployment:
    models: ModelPair
    gate: Checkpoint | None = None
    fetch: Callable[[str], Checkpoint | None] = lambda _: None
    """Loads and checks any other gate by its name; None if there is none."""

    def find_gate(self, name: str | None) -> Checkpoint | None:
        if name is None or (self.gate and name == self.gate.name):
            return self.gate
        if found := self.fetch(name):
            return found
        active = f"the active one is {self.gate.name}" if self.gate else "none is active"
        message = f"There is no gate named {name[:100]!r}; {active}."
        raise InvalidInput(message, code="unknown_gate", status=404)

    def describer(self) -> Callable[[Loop], schemas.Info]:
        """Makes /info's answer. It holds no model, so it works while one is being replaced."""
        content, context = self.models.content, self.models.context
        content_info, context_info = (
            schemas.ModelInfo(
                name=model.name,
                device=str(model.placement.device),
                quantization=model.placement.quantization,
                window=sized.window,
                weight_bytes=sized.nbytes,
            )
            for model, sized in ((content, content.decoder), (context, context))
        )
        active = schemas.Checkpoints(
            content=content.name, gate=self.gate.name if self.gate else None
        )
        gates = {
            one.name: schemas.GateInfo(
                design=one.manifest.gate.design,
                max_context_tokens=one.manifest.max_context_tokens,
                modes=list(one.manifest.modes),
            )
            for one in filter(None, [self.gate])
        }
        release = version("sidegate")
        return lambda loop: schemas.Info(
            version=release,
            content_model=content_info,
            context_model=context_info,
            checkpoints=active,
            gates=gates,
            limits={
                "max_running": loop.options.max_running,
                "max_waiting": loop.options.max_waiting,
                "kv_tokens": loop.kv_tokens,
                "context_cache_bytes": loop.options.context_cache_bytes,
                "max_body_bytes": schemas.MAX_BODY_BYTES,
                "max_items": schemas.MAX_ITEMS,
                "max_stops": schemas.MAX_STOPS,
                "max_schema_bytes": schemas.MAX_SCHEMA_BYTES,
            },
            load=loop.load,
        )
