"""The map g: a linear, invertible change of coordinates that leaves a model's function alone."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from alignment.architecture import Architecture, Axis, Role
from alignment.errors import AlignmentError
from alignment.output import staged
from alignment.report import FitReport
from alignment.tensors import Array, Reader, Rows

FORMAT_VERSION = 1
_ARRAYS = ("residual", "mlp", "signs", "heads")


@dataclass(frozen=True, eq=False)
class Map:
    """Carries the source checkpoint's coordinates into the reference's.

    Each permutation lists, for every position in the reference, the source position that goes
    there. A rotation R takes a residual vector x to x @ R.
    """

    architecture: Architecture
    residual: Array
    """A permutation [width], or a rotation [width, width]."""
    mlp: Array
    """[layers, mlp_width]"""
    signs: Array
    """[layers, mlp_width], at the reference's positions."""
    heads: Array
    """[layers, heads]: query heads. A group moves whole, and its KV head with it."""
    report: FitReport | None = None
    """How the map was fitted, and between which checkpoints."""

    @classmethod
    def identity(cls, shape: Architecture) -> "Map":
        mlp, heads = (
            np.tile(np.arange(n), (shape.layers, 1)) for n in (shape.mlp_width, shape.heads)
        )
        return cls(shape, np.arange(shape.width), mlp, np.ones(mlp.shape, np.int8), heads)

    @property
    def rotates(self) -> bool:
        return self.residual.ndim == 2

    @property
    def is_identity(self) -> bool:
        other = Map.identity(self.architecture)
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in _ARRAYS)

    def inverse(self) -> "Map":
        mlp = self.mlp.argsort(axis=1)
        return replace(
            self,
            residual=self.residual.T.copy() if self.rotates else self.residual.argsort(),
            mlp=mlp,
            signs=np.take_along_axis(self.signs, mlp, axis=1),
            heads=self.heads.argsort(axis=1),
            report=self.report and self.report.swapped(),
        )

    def apply(self, read: Reader, matmul: Callable[[Array, Array], Array] = np.matmul) -> Reader:
        """g of a model or of a difference of models. A rotation needs `folded` weights."""

        def mapped(name: str, rows: Rows) -> Array:
            role = self._roles[name]
            first, *rest = role.axes
            turned = self.rotates and not role.is_gain
            if turned and first == "residual":
                x = matmul(
                    self.residual.T if rows is None else self.residual.T[rows], read(name, None)
                )
            else:
                order, signs = self._action(first, role)
                x = read(name, rows if order is None else order if rows is None else order[rows])
                if signs is not None:
                    x *= (signs if rows is None else signs[rows]).reshape(-1, *[1] * len(rest))
            if not rest:
                return x
            if turned and rest[0] == "residual":
                return matmul(x, self.residual)
            order, signs = self._action(rest[0], role)
            x = x if order is None else x.take(order, axis=1, mode="wrap")
            return x if signs is None else np.multiply(x, signs, out=x)

        return mapped

    def folded(self, read: Reader) -> Reader:
        """The same model with its norm gains moved into the next layers, if g is a rotation.

        Folding is not linear: fold two models, and only then take their difference.
        """

        def fold(name: str, rows: Rows) -> Array:
            role, x = self._roles[name], read(name, rows)
            if role.is_gain:
                return np.ones_like(x)
            return np.multiply(x, read(role.norm, None), out=x) if role.norm else x

        return fold if self.rotates else read

    def unfolded(self, read: Reader, like: Reader) -> Reader:
        """The inverse of `folded`: the same model with the norm gains of `like`."""

        def gain(name: str) -> Array:
            values = like(name, None)
            return np.where(np.abs(values) < 1e-4, np.float32(1), values)

        def unfold(name: str, rows: Rows) -> Array:
            role = self._roles[name]
            if role.is_gain:
                return gain(name) if rows is None else gain(name)[rows]
            return read(name, rows) / gain(role.norm) if role.norm else read(name, rows)

        return unfold if self.rotates else read

    def save(self, path: str | Path) -> None:
        with staged(Path(path)) as temporary:
            temporary.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        types = (np.float32 if self.rotates else np.int32, np.int32, np.int8, np.int32)
        arrays = {
            n: np.ascontiguousarray(getattr(self, n), t)
            for n, t in zip(_ARRAYS, types, strict=True)
        }
        header = {
            "format_version": FORMAT_VERSION,
            "architecture": asdict(self.architecture),
            "report": self.report and asdict(self.report),
        }
        return safetensors.numpy.save(arrays, {"sidegate_map": json.dumps(header)})

    @classmethod
    def load(cls, path: str | Path) -> "Map":
        try:
            with safe_open(path, "numpy") as file:
                header = json.loads(file.metadata()["sidegate_map"])
                if (version := header["format_version"]) != FORMAT_VERSION:
                    raise ValueError(f"its format version is {version}, not {FORMAT_VERSION}")
                residual, mlp, signs, heads = map(file.get_tensor, _ARRAYS)
            shape = header["architecture"] | {"biases": tuple(header["architecture"]["biases"])}
            report = header["report"] and FitReport.from_json(header["report"])
            loaded = cls(Architecture(**shape), residual, mlp, signs, heads, report)
            loaded._check()
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise AlignmentError(f"Cannot read the map {path}: {error}") from error
        return loaded

    def _check(self) -> None:
        shape, plain = self.architecture, Map.identity(self.architecture)
        if self.rotates:
            basis = np.allclose(self.residual @ self.residual.T, np.eye(shape.width), atol=1e-3)
        else:
            basis = np.array_equal(np.sort(self.residual), plain.residual)
        groups = self.heads.reshape(shape.layers, shape.kv_heads, -1) // (
            shape.heads // shape.kv_heads
        )
        if not (
            basis
            and np.array_equal(np.sort(self.mlp), plain.mlp)
            and np.array_equal(np.abs(self.signs), plain.signs)
            and np.array_equal(np.sort(self.heads), plain.heads)
            and (groups == groups[:, :, :1]).all()
        ):
            raise ValueError("it is damaged: its factors are not permutations or a rotation")

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return self.architecture.roles()

    def _action(self, axis: Axis, role: Role) -> tuple[Array | None, Array | None]:
        """An axis's permutation and signs; None for each that changes nothing."""
        order, signs, layer, shape = None, None, role.layer, self.architecture
        if axis == "residual" and not self.rotates:
            order = self.residual
        elif axis in ("gate", "up"):
            order = self.mlp[layer]
            if axis == "up" and (self.signs[layer] < 0).any():
                signs = self.signs[layer].astype(np.float32)
        elif axis in ("query", "kv"):
            size = shape.heads // shape.kv_heads if axis == "kv" else 1
            heads = self.heads[layer][::size] // size
            order = (heads[:, None] * shape.head_dim + np.arange(shape.head_dim)).ravel()
        return (None if order is None or (np.diff(order) == 1).all() else order), signs
