"""Products of a few rows with small unquantised matrices, for the gate's kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from service.model.kernels.launch import overlapping, wait_for_inputs


def project_unit(x: Tensor, weight: Tensor) -> Tensor:
    """In float32, unit(x) @ weight.T and then each row's root mean square."""
    (rows, inputs), outputs = x.shape, len(weight)
    out = x.new_empty(rows, outputs + 1, dtype=torch.float32)
    sizes = outputs, inputs, triton.next_power_of_2(inputs)
    _project_unit[rows, outputs](x.contiguous(), weight, out, *sizes, **overlapping(x.device))
    return out


@triton.jit
def rows_of(matrix: tl.tensor, n: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + n[:, None] * WIDTH + tl.arange(0, WIDTH), (n < COUNT)[:, None], 0.0)


@triton.jit
def dot(rows: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.sum(rows * x[None, :], axis=1)


@triton.jit
def _project_unit(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, n, i = tl.program_id(0), tl.program_id(1), tl.arange(0, SPAN)
    weights = tl.load(weight + n * INPUTS + i, mask=i < INPUTS, other=0.0)
    wait_for_inputs(OVERLAP)
    values = tl.load(x + row * INPUTS + i, mask=i < INPUTS, other=0.0).to(tl.float32)
    square = tl.sum(values * values) / INPUTS
    tl.store(out + row * (OUTPUTS + 1) + n, tl.sum(values * weights) * tl.rsqrt(square + 1e-6))
    tl.store(out + row * (OUTPUTS + 1) + OUTPUTS, tl.sqrt(square), mask=n == 0)
