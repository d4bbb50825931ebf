"""Checks a gate against the loaded models before it may serve."""

from statistics import fmean

from service.engine.engine import Engine
from service.errors import GateMismatch
from service.schemas import AblateRequest
from service.store.gates import Checkpoint
from service.store.manifest import Fit

_KEPT_SHARE, _SLACK = 0.5, 0.05


def install(engine: Engine, checkpoint: Checkpoint) -> None:
    """Activate the gate, or raise GateMismatch with the cause."""
    if checkpoint.gate.is_identity:
        raise GateMismatch(f"The gate {checkpoint.name} is untrained; run `sidegate train`.")
    try:
        checkpoint.manifest.fit.require(Fit.of(engine.models))
        decoder = engine.models.content.decoder
        checkpoint.gate.to(decoder.device, decoder.dtype)
        _run_probes(engine, checkpoint)
    except GateMismatch as error:
        raise GateMismatch(
            f"The gate {checkpoint.name} does not fit these models: {error}. Serve the models that "
            "it was trained for, or train another with `sidegate train`."
        ) from error
    engine.activate(checkpoint)


def _run_probes(engine: Engine, checkpoint: Checkpoint) -> None:
    """Shapes cannot tell a fork from an unrelated model; the lead over the decoy can."""
    probes = checkpoint.manifest.probes
    if not probes:
        return
    fields = {"context", "decoy_context", "content", "target"}
    items = [
        AblateRequest(**p.model_dump(include=fields), template=p.mode == "chat") for p in probes
    ]
    results = engine.ablate(items, checkpoint).result()
    then = fmean(p.loss_with_decoy_context - p.loss_with_context for p in probes)
    now = fmean((r.loss_with_decoy_context or 0) - r.loss_with_context for r in results)
    if now < then - _KEPT_SHARE * abs(then) - _SLACK:
        raise GateMismatch(
            f"on its probes the right context beats the decoy by {now:.2f} nats, "
            f"against {then:.2f} when it was trained"
        )
