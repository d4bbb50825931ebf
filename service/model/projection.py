"""Frozen linear layers in each weight format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from service.model.kernels import for_device, int4, int5, int8
from service.model.kernels.jit import Array, threads
from service.model.kernels.layers_cpu import Stack
from service.model.kernels.tiles import NARROW

_Product = Callable[[Tensor], Tensor]
_NO_NORM = -1.0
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


class Int4Projection(Projection):
    """4.5 bits a weight, with Triton kernels; see `kernels.int4`. A CPU expands them for each
    product, which shows their quality and is far too slow to serve."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        swiglu: bool = False,
        levels: Tensor | float = 1,
    ):
        """Inputs with high `levels` have their weights rounded more finely, as in AWQ."""
        self._sizes = (input_sizes(weight) / levels).sqrt().to(weight.dtype)
        self._importance = (self._sizes.float() * levels).square()
        super().__init__(weight, bias, norm, swiglu)

    def _keep(self, weight: Tensor) -> None:
        self._gain = self._sizes * self.norm.gain if self.norm else self._sizes
        self.weight, self._scales = int4.quantize(weight / self._sizes, self._importance)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self._scales.nbytes

    def _project(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if x.is_cpu or _needs_gradient(x, residual):
            return super()._project(x, residual)
        before = self._gain, self.norm.eps if self.norm else None, self.swiglu
        matrix = self.weight, self._scales
        return for_device("int4", x.device).project(
            x.to(self._gain.dtype), *before, *matrix, residual
        )

    def _multiply(self, x: Tensor) -> Tensor:
        return _FrozenProduct.apply(x * self._sizes, self._forward, self._backward)

    def _forward(self, x: Tensor) -> Tensor:
        return x.to(self._scales.dtype) @ self._expand().T

    def _backward(self, grad: Tensor) -> Tensor:
        return grad.to(self._scales.dtype) @ self._expand()

    def _expand(self) -> Tensor:
        device = self.weight.device
        expand = int4.dequantize if device.type == "cpu" else for_device("int4", device).expand
        return expand(self.weight, self._scales, self.inputs)


class Int8Projection(Projection):
    """int8 weights and activations on the CPU; see `kernels.int8`."""

    @staticmethod
    def stack(alike: Sequence["Int8Projection"]) -> Stack:
        """Move the layers' weights into one array, which numpy puts on huge pages."""
        weights, scales = map(np.stack, zip(*(one.matrix for one in alike), strict=True))
        for one, own in zip(alike, weights, strict=True):
            one.matrix = own, one.matrix[1]
        gains = np.stack([one._before[0] for one in alike])
        return gains, *alike[0]._before[1:], weights, scales

    @property
    def nbytes(self) -> int:
        return self.matrix[0].nbytes

    def _keep(self, weight: Tensor) -> None:
        scales = weight.abs().amax(dim=1).clamp(min=1e-30) / 127
        codes = (weight / scales[:, None]).round_().to(torch.int8)
        self.matrix = int8.pack(codes).numpy(), scales.numpy()
        self._scale_inputs(self.norm.gain.numpy() if self.norm else _NO_GAIN)

    def _scale_inputs(self, gain: Array) -> None:
        self._before = gain, self.norm.eps if self.norm else _NO_NORM, self.swiglu

    def _project(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if _needs_gradient(x, residual):
            return super()._project(x, residual)
        return _int8_product(x, self.matrix, self._before, residual)

    def _multiply(self, x: Tensor) -> Tensor:
        return _FrozenProduct.apply(x, partial(_int8_product, matrix=self.matrix), self._backward)

    def _backward(self, grad: Tensor) -> Tensor:
        return _int8_product(grad * torch.from_numpy(self.matrix[1]), self._transposed)

    @cached_property
    def _transposed(self) -> tuple[Any, Any]:
        """The same codes laid out for the backward pass; only training builds them."""
        return self._pack_codes(self._codes().T)

    def _codes(self) -> Tensor:
        return int8.unpack(torch.from_numpy(self.matrix[0]), self.outputs, self.inputs)

    def _pack_codes(self, codes: Tensor) -> tuple[Array, Array]:
        return int8.pack(codes).numpy(), np.ones(len(codes), np.float32)


class Int5Projection(Int8Projection):
    """The same products from 5.25 bits a weight. Decoding is bound by the bytes that it reads."""

    def _keep(self, weight: Tensor) -> None:
        self._sizes = input_sizes(weight)
        self.matrix = int5.pack(weight, self._sizes)
        self._scale_inputs((self._sizes * self.norm.gain if self.norm else self._sizes).numpy())

    def _pack_codes(self, codes: Tensor) -> tuple[Array, Array]:
        """Rounding again moves a gradient by a few percent, and halves its cost where it can."""
        if not NARROW:
            return super()._pack_codes(codes)
        return int5.pack(codes.float(), torch.ones(codes.shape[1]))

    def _multiply(self, x: Tensor) -> Tensor:
        return super()._multiply(x * self._sizes)


class _FrozenProduct(torch.autograd.Function):
    """Keeps no tensor for the backward pass: the layer has the weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, multiply: _Product, transposed: _Product) -> Tensor:
        ctx.transposed = transposed
        return multiply(x.detach())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(grads[0]), None, None


def input_sizes(weight: Tensor) -> Tensor:
    """The size of each input's weights, with every output counting alike.

    Moving it from the weights to the inputs evens out each group that shares a step. Inputs with
    small weights tend to be large, so they gain the most precision.
    """
    squares = weight.float().square()
    sizes = (squares.mean(dim=1).clamp(min=1e-30).reciprocal() @ squares / len(weight)).sqrt()
    return sizes.clamp(min=1 / 64).to(weight.dtype)


def _needs_gradient(x: Tensor, residual: Tensor | None) -> bool:
    return x.requires_grad or (residual is not None and residual.requires_grad)


def _int8_product(
    x: Tensor,
    matrix: tuple[Any, Any],
    before: tuple[Any, float, bool] = (_NO_GAIN, _NO_NORM, False),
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
    "int4": Int4Projection,
    "int8": Int8Projection,
    "int5": Int5Projection,
}
