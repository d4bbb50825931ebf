"""Fits one layer's factors, and measures what each does to the distance."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from alignment.architecture import layer_prefix
from alignment.assignment import Block, assign, similarity
from alignment.compute import Products
from alignment.heads import match_heads
from alignment.map import Map
from alignment.report import LayerReport
from alignment.tensors import Array, Reader, chunks, squared_norm

_LEAST_SIMILARITY, _LEAST_MARGIN = 0.2, 0.05


@dataclass(frozen=True)
class Comparison:
    distance: float
    cosine: float


@dataclass(frozen=True)
class Outcome:
    """Each tensor's distance before any factor, and after the residual, MLP and head factors."""

    distances: dict[str, list[float]]
    unrelated: str | None = None
    report: LayerReport | None = None
    rejected: tuple[str, ...] = ()


def compare(pairs: Iterable[tuple[Array, Array]]) -> Comparison:
    """One tensor of the reference against the source's, given in pieces."""
    ours = theirs = apart = 0.0
    for a, b in pairs:
        ours, theirs, apart = (
            ours + squared_norm(a),
            theirs + squared_norm(b),
            apart + squared_norm(a - b),
        )
    cosine = (
        (ours + theirs - apart) / (2 * (ours * theirs) ** 0.5)
        if ours * theirs
        else float(not apart)
    )
    return Comparison((apart / (ours or theirs or 1)) ** 0.5, cosine)


def dissimilar(results: dict[str, Comparison]) -> str | None:
    """Why these matrices cannot have come from one model, if they cannot."""
    for name, result in results.items():
        if result.cosine < _LEAST_SIMILARITY:
            return f"even after the fit, {name} has a cosine of only {result.cosine:.2f}"
    return None


def mlp_blocks(reference: list[Array], source: list[Array]) -> list[Block]:
    """From each model's gate, up and down weights."""
    gate, up, down = zip(reference, source, strict=True)
    return [Block(*gate), Block(*up, signed=True), Block(down[0].T, down[1].T, signed=True)]


class LayerFitter:
    """Fills in the layers of `g`, whose residual factor is already fitted."""

    def __init__(self, g: Map, reference: Reader, source: Reader, products: Products):
        self._g, self._raw, self._products = g, (reference, source), products
        self._plain, self._roles = Map.identity(g.architecture), g.architecture.roles()
        basis = replace(self._plain, residual=g.residual)
        self._same_basis = basis.is_identity
        self._sides = g.folded(reference), basis.apply(g.folded(source), products.matmul)

    def fit(self, layer: int) -> Outcome:
        g, prefix = self._g, layer_prefix(layer)
        names = [name for name, role in self._roles.items() if role.layer == layer]
        mlp_names = [name for name in names if ".mlp." in name]
        distances: dict[str, list[float]] = {}
        rejected = []

        ours, theirs = self._load(mlp_names)
        matrices = [f"{prefix}mlp.{part}_proj.weight" for part in ("gate", "up", "down")]
        blocks = mlp_blocks([ours[n] for n in matrices], [theirs[n] for n in matrices])
        found = assign(blocks, self._products)
        cosine, margin = similarity(blocks, found.order, self._products)
        g.mlp[layer], g.signs[layer] = found.order, found.signs
        kept, unrelated = self._measure(ours, theirs, layer, 2, distances)
        if not kept:
            g.mlp[layer], g.signs[layer] = self._plain.mlp[layer], 1
            rejected.append(f"layer {layer} MLP")
        if cosine < _LEAST_SIMILARITY or margin < _LEAST_MARGIN:
            unrelated = (
                f"the best-matched MLP neurons of layer {layer} have a cosine of {cosine:.2f}, "
                f"and lead their rivals by {margin:.2f}"
            )
        del blocks, ours, theirs

        ours, theirs = self._load([name for name in names if name not in mlp_names])
        q, k, v, o = (f"{prefix}self_attn.{part}_proj.weight" for part in "qkvo")
        sides = [(side[q], side[k], side[v], side[o]) for side in (ours, theirs)]
        g.heads[layer], head_solver = match_heads(g.architecture, *sides)
        kept, unrelated_heads = self._measure(ours, theirs, layer, 3, distances)
        if not kept:
            g.heads[layer] = self._plain.heads[layer]
            rejected.append(f"layer {layer} heads")

        report = LayerReport(
            mlp_identity_fraction=float((g.mlp[layer] == self._plain.mlp[layer]).mean()),
            mlp_flipped_fraction=float((g.signs[layer] < 0).mean()),
            mlp_solver=found.solver,
            head_identity_fraction=float((g.heads[layer] == self._plain.heads[layer]).mean()),
            head_solver=head_solver,
            similarity=cosine,
            margin=margin,
        )
        return Outcome(distances, unrelated or unrelated_heads, report, tuple(rejected))

    def measure_outer(self, name: str, rows: tuple[Array, Array]) -> Outcome:
        """A tensor outside the layers, on the given rows of each model."""

        def pieces(readers: tuple[Reader, Reader]) -> Iterable[tuple[Array, Array]]:
            for part in chunks((len(rows[0]), self._g.architecture.width)):
                yield readers[0](name, rows[0][part]), readers[1](name, rows[1][part])

        after = compare(pieces(self._sides))
        before = after if self._same_basis else compare(pieces(self._raw))
        matrix = len(self._roles[name].axes) == 2
        unrelated = dissimilar({name: after}) if matrix else None
        return Outcome({name: [before.distance, *[after.distance] * 3]}, unrelated)

    def _load(self, names: list[str]) -> list[dict[str, Array]]:
        return [{name: read(name, None) for name in names} for read in self._sides]

    def _measure(
        self,
        ours: dict[str, Array],
        theirs: dict[str, Array],
        layer: int,
        stage: int,
        distances: dict[str, list[float]],
    ) -> tuple[bool, str | None]:
        """Record the distances around the factor at `stage`. Returns whether the factor keeps the
        distance from rising, and why the tensors are unrelated, if they are."""
        g, plain = self._g, self._plain
        entering = {
            name: compare((x[part], theirs[name][part]) for part in chunks(x.shape))
            for name, x in ours.items()
        }
        raw = entering if self._same_basis else _compare_all(ours, *self._raw)
        factors = (
            [(g.mlp, plain.mlp), (g.signs, plain.signs)] if stage == 2 else [(g.heads, plain.heads)]
        )
        after = entering
        if not all(np.array_equal(a[layer], b[layer]) for a, b in factors):
            mapped = replace(g, residual=plain.residual).apply(_held(theirs))
            after = _compare_all(ours, _held(ours), mapped)
        kept = sum(r.distance for r in after.values()) <= sum(r.distance for r in entering.values())
        final = after if kept else entering
        for name in ours:
            middle, last = [entering[name].distance] * (stage - 1), [final[name].distance]
            distances[name] = [raw[name].distance, *middle, *last * (4 - stage)]
        return kept, dissimilar({name: final[name] for name, x in ours.items() if x.ndim == 2})


def _compare_all(
    like: dict[str, Array], reference: Reader, source: Reader
) -> dict[str, Comparison]:
    """Of the tensors that have the names and shapes of `like`."""
    return {
        name: compare(
            (reference(name, rows), source(name, rows))
            for rows in (np.arange(part.start, part.stop) for part in chunks(x.shape))
        )
        for name, x in like.items()
    }


def _held(arrays: dict[str, Array]) -> Reader:
    return lambda name, rows: arrays[name].copy() if rows is None else arrays[name][rows]
