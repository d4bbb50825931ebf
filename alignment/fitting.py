"""Fits g: the residual basis first, then each layer's MLP and heads."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from alignment.architecture import EMBEDDING, FINAL_NORM, HEAD
from alignment.checkpoint import Checkpoint, Model
from alignment.compute import Products, Progress, choose_products, in_parallel, is_large, silent
from alignment.errors import AlignmentError
from alignment.layers import LayerFitter, Outcome
from alignment.map import Map
from alignment.report import Factor, FitReport, Verdict
from alignment.residual import fit_residual
from alignment.tensors import Array
from alignment.vocabulary import Vocabulary

_FACTORS = ("residual", "mlp", "heads")


class Unrelated(AlignmentError):
    """No change of coordinates makes the two models alike. `report` has the evidence."""

    def __init__(self, report: FitReport):
        names = f"{report.reference.name} and {report.source.name}"
        super().__init__(f"{names} are unrelated: {report.reason}.")
        self.report = report


def fit(
    reference: Model,
    source: Model,
    *,
    text: str | Path | None = None,
    device: str | None = None,
    progress: Progress = silent,
) -> Map:
    """The map that carries `source`'s coordinates into `reference`'s.

    The residual basis comes from the embeddings of shared tokens or, given a `text` file, from
    activations on it. Raises `Unrelated` if the models share no ancestor.
    """
    ours, theirs = Checkpoint(reference), Checkpoint(source)
    ours.require_same_architecture(theirs)
    rows = Vocabulary(theirs, ours).rows_for(Vocabulary(ours, theirs).ids, ours.rows)
    products = choose_products(device, ours.architecture)
    return fit_checkpoints(ours, theirs, rows, text, products, progress)


def fit_checkpoints(
    reference: Checkpoint,
    source: Checkpoint,
    source_rows: Array,
    text: str | Path | None,
    products: Products,
    progress: Progress,
) -> Map:
    """`source_rows` holds the source's row for each of the reference's tokens, or -1."""
    shared = np.flatnonzero(source_rows >= 0), source_rows[source_rows >= 0]
    if not len(shared[0]):
        raise AlignmentError(f"{reference.name} and {source.name} share no token.")
    plain = Map.identity(reference.architecture)
    fitted = _fit_basis(reference, source, shared, text, products)
    basis = _as_rotation_if_folded(reference, source, fitted)

    rejected: tuple[str, ...] = ()
    g, outcomes = _fit_layers(reference, source, shared, basis, products, progress)
    distances = _mean_distances(outcomes)
    if distances[1] > distances[0] and not any(outcome.unrelated for outcome in outcomes):
        rejected = ("residual",)
        g, outcomes = _fit_layers(reference, source, shared, plain.residual, products, progress)
        distances = _mean_distances(outcomes)

    reason = next((outcome.unrelated for outcome in outcomes if outcome.unrelated), None)
    verdict: Verdict = "same frame" if g.is_identity else "rotated" if g.rotates else "permuted"
    with in_parallel(Checkpoint.identify, (reference, source)) as inputs:
        ours, theirs = inputs
    report = FitReport(
        verdict="unrelated" if reason else verdict,
        reference=ours,
        source=theirs,
        is_identity=g.is_identity and not reason,
        residual_from="activations" if text else "weights",
        factors=tuple(map(Factor, _FACTORS, distances, distances[1:])),
        explained_share=1 - distances[3] / distances[0] if distances[0] else 0.0,
        layers=tuple(outcome.report for outcome in outcomes if outcome.report),
        rejected=rejected + tuple(name for outcome in outcomes for name in outcome.rejected),
        reason=reason,
    )
    if reason:
        raise Unrelated(report)
    return replace(g, report=report)


def _fit_basis(
    reference: Checkpoint,
    source: Checkpoint,
    shared: tuple[Array, Array],
    text: str | Path | None,
    products: Products,
) -> Array:
    width = reference.architecture.width
    if text:
        from alignment.activations import paired_activations  # Imports torch.

        ours, theirs = paired_activations(reference, source, Path(text))
        return fit_residual(lambda index: (ours[index], theirs[index]), len(ours), width, products)

    def embeddings(index: Array) -> tuple[Array, Array]:
        return reference.read(EMBEDDING, shared[0][index]), source.read(EMBEDDING, shared[1][index])

    return fit_residual(embeddings, len(shared[0]), width, products)


def _as_rotation_if_folded(reference: Checkpoint, source: Checkpoint, basis: Array) -> Array:
    """If only one model has had its norm gains folded away, both must be, as for a rotation."""
    if basis.ndim == 2:
        return basis
    gains = [name for name, role in reference.roles.items() if role.is_gain]
    ours, theirs = (np.stack([model.read(name) for name in gains]) for model in (reference, source))
    apart = np.linalg.norm(ours - theirs[:, basis])
    from_one = min(float(np.linalg.norm(values - 1)) for values in (ours, theirs))
    if from_one < 0.25 * apart:
        return np.eye(len(basis), dtype=np.float32)[:, basis]
    return basis


def _fit_layers(
    reference: Checkpoint,
    source: Checkpoint,
    shared: tuple[Array, Array],
    basis: Array,
    products: Products,
    progress: Progress,
) -> tuple[Map, list[Outcome]]:
    """Stops at the first tensor that shows the models to be unrelated."""
    shape = reference.architecture
    g = replace(Map.identity(shape), residual=basis)
    fitter = LayerFitter(g, reference.read, source.read, products)
    tied = reference.tied and source.tied and not g.rotates
    tasks = [partial(fitter.measure_outer, name, shared) for name in (EMBEDDING, HEAD)[: 2 - tied]]
    tasks.append(partial(fitter.measure_outer, FINAL_NORM, (np.arange(shape.width),) * 2))
    tasks += [partial(fitter.fit, layer) for layer in range(shape.layers)]
    outcomes = []
    with in_parallel(lambda task: task(), tasks, 1 if is_large(shape) else 2) as results:
        for outcome in progress(results, "Fitting", len(tasks)):
            outcomes.append(outcome)
            if outcome.unrelated:
                break
    return g, outcomes


def _mean_distances(outcomes: list[Outcome]) -> list[float]:
    return np.mean([row for outcome in outcomes for row in outcome.distances.values()], 0).tolist()
