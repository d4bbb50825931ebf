"""Checks models and a gate together before they may serve."""

from statistics import fmean

from service.engine.engine import Engine
from service.engine.requests import JobBuilder
from service.errors import GateMismatch
from service.model.pair import ModelPair
from service.schemas import AblateRequest, GenerateRequest
from service.store.gates import Checkpoint

_KEPT_SHARE, _SLACK = 0.5, 0.05
_WARM_UP = GenerateRequest(content="a b", template=False, max_new_tokens=2, ignore_eos=True)


def warm_up(engine: Engine, models: ModelPair, gate: Checkpoint | None = None) -> None:
    """Generate once, so that the first request does not wait for kernels to compile."""
    steered = {"context": "a", "template": "chat" in gate.manifest.modes} if gate else {}
    (job,) = JobBuilder(models).generations(_WARM_UP.model_copy(update=steered), gate)
    engine.loop.submit([job], always=True)
    job.future.result()


def check(engine: Engine, models: ModelPair, checkpoint: Checkpoint) -> None:
    """Move the gate to the models' device, and raise GateMismatch unless it works there."""
    if checkpoint.gate.is_untrained:
        raise GateMismatch(f"The gate {checkpoint.name} is untrained; run `sidegate train`.")
    checkpoint.require_fit(models)
    checkpoint.gate.place(models.content.placement)
    _run_probes(engine, models, checkpoint)


def _run_probes(engine: Engine, models: ModelPair, checkpoint: Checkpoint) -> None:
    """Shapes cannot tell a fork from a model in other coordinates; the lead over the decoy can."""
    probes, builder = checkpoint.manifest.probes, JobBuilder(models)
    if not probes:
        return
    fields = {"context", "decoy_context", "content", "target"}
    items = [
        AblateRequest(**p.model_dump(include=fields), template=p.mode == "chat") for p in probes
    ]
    results = engine.compare(
        [builder.comparison(i, checkpoint) for i in items], always=True
    ).result()
    then = fmean(p.loss_with_decoy_context - p.loss_with_context for p in probes)
    now = fmean((r.loss_with_decoy_context or 0) - r.loss_with_context for r in results)
    if now < then - _KEPT_SHARE * abs(then) - _SLACK:
        raise checkpoint.misfit(
            f"on its probes the right context beats the decoy by {now:.2f} nats, against "
            f"{then:.2f} when it was trained. If {models.content.name} is a merged fork in other "
            "coordinates, merge it again with `--frame base`"
        )
