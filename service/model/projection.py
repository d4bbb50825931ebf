"""Frozen linear layers in each weight format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from service.model.kernels import int8
from service.model.kernels.jit import threads

_NO_GAIN, _NO_RESIDUAL = np.empty(0, np.float32), np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Norm:
    """An RMS norm with frozen gains."""

    gain: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain.to(x.dtype), self.eps)


class Projection:
    """residual + f(x) @ weight.T + bias, where f is `norm`, SwiGLU or nothing.

    A layer owns the steps beside its product so that a format can fuse them. Gradients flow to
    the input only. This class keeps the weights unquantised.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        swiglu: bool = False,
    ):
        self.outputs, self.inputs = weight.shape
        self.bias, self.norm, self.swiglu = bias, norm, swiglu
        self._keep(weight)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self._project(x, residual)  # x: [tokens, inputs], or twice as wide for SwiGLU
        return y if self.bias is None else y + self.bias

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def _keep(self, weight: Tensor) -> None:
        self.weight = weight

    def _project(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.norm:
            x = self.norm(x)
        if self.swiglu:
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        y = self._multiply(x)
        return y if residual is None else residual + y

    def _multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class NF4Projection(Projection):
    """bitsandbytes' NF4, with its block scales quantised too."""

    def _keep(self, weight: Tensor) -> None:
        import bitsandbytes  # Slow to import, and no other format needs it.

        self._matmul = bitsandbytes.matmul_4bit
        self.weight, self._state = bitsandbytes.functional.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=True
        )

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + int(self._state.absmax.nbytes)

    def _multiply(self, x: Tensor) -> Tensor:
        return self._matmul(x.to(self._state.dtype), self.weight, self._state)


class Int8Projection(Projection):
    """int8 weights and activations on the CPU; see `kernels.int8`."""

    _peak = 127

    def _pack(self, values: Tensor) -> Tensor:
        return int8.pack(values.round_().to(torch.int8))

    def _keep(self, weight: Tensor) -> None:
        self._scales = weight.abs().amax(dim=1).clamp(min=1e-30) / self._peak
        self.weight = self._pack(weight / self._scales[:, None])
        self._matrix = self.weight.numpy(), self._scales.numpy()
        gain, eps = (self.norm.gain.numpy(), self.norm.eps) if self.norm else (_NO_GAIN, 0.0)
        self._before = gain, eps, self.swiglu

    def _project(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if x.requires_grad or (residual is not None and residual.requires_grad):
            return super()._project(x, residual)
        return _int8_product(x, self._matrix, self._before, residual)

    def _multiply(self, x: Tensor) -> Tensor:
        y: Tensor = _Int8Product.apply(x, self)
        return y

    @cached_property
    def _transposed(self) -> tuple[Any, Any]:
        """The same codes laid out for the backward pass; only training builds them."""
        codes = int8.unpack(self.weight, self.outputs, self.inputs)
        return int8.pack(codes.T).numpy(), np.ones(self.inputs, np.float32)


class Int5Projection(Int8Projection):
    """The same products from 5.25 bits a weight. Decoding is bound by the bytes that it reads."""

    _peak = 124

    def _pack(self, values: Tensor) -> Tensor:
        return int8.pack5(values)


class _Int8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Int8Projection) -> Tensor:
        ctx.layer = layer
        return _int8_product(x.detach(), layer._matrix)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _int8_product(grads[0] * ctx.layer._scales, ctx.layer._transposed), None


def _int8_product(
    x: Tensor,
    matrix: tuple[Any, Any],
    before: tuple[Any, float, bool] = (_NO_GAIN, 0.0, False),
    residual: Tensor | None = None,
) -> Tensor:
    weights, scales = matrix
    rows = np.ascontiguousarray(x.float().numpy())
    out = np.empty((len(rows), len(scales)), np.float32)
    added = _NO_RESIDUAL if residual is None else residual.numpy()
    int8.project(rows, *before, weights, scales, added, out, threads())
    return torch.from_numpy(out)


FORMATS: dict[str, type[Projection]] = {
    "none": Projection,
    "nf4": NF4Projection,
    "int8": Int8Projection,
    "int5": Int5Projection,
}
