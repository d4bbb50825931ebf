"""Each kernel against plain torch."""

import os
import platform
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from service.model.decoder import rotate
from service.model.kernels.int8 import unpack
from service.model.projection import Int5Projection, Int8Projection, Norm, Projection

GPU = "cuda" if torch.cuda.is_available() else "cpu"  # Else Triton's interpreter runs the kernels.


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 130])
@pytest.mark.parametrize("before", ["nothing", "norm", "swiglu"])
def test_int8_products_are_close_to_float_and_ignore_their_neighbours(rows, before):
    torch.manual_seed(rows)
    weight, bias, residual = torch.randn(100, 200), torch.randn(100), torch.randn(rows, 100)
    norm = Norm(torch.rand(200) + 0.5, 1e-5) if before == "norm" else None
    x = torch.randn(rows, 400 if before == "swiglu" else 200) * 3
    exact, rounded = (
        f(weight, bias, norm, before == "swiglu") for f in (Projection, Int8Projection)
    )
    assert relative_error(rounded(x, residual), exact(x, residual)) < 0.02
    assert torch.equal(rounded(x)[-1:], rounded(x[-1:]))


def test_int8_sums_are_exact_at_the_extremes():
    torch.manual_seed(0)
    weight, x = (torch.randint(0, 2, size) * 254.0 - 127 for size in ((70, 128), (5, 128)))
    assert torch.equal(Int8Projection(weight)(x), x @ weight.T)


def test_int5_weights_are_close_and_the_same_for_any_row_count():
    torch.manual_seed(0)
    weight = torch.randn(100, 200) * torch.rand(100, 1) * torch.linspace(0.05, 1, 200)
    layer, x = Int5Projection(weight), torch.randn(9, 200)
    rebuilt = unpack(layer.weight, 100, 200) * layer._scales[:, None]
    assert relative_error(rebuilt, weight) < 0.05
    assert relative_error(layer(x), x @ rebuilt.T) < 0.01
    for rows in (1, 2, 3, 4):
        assert torch.equal(layer(x[:rows]), layer(x)[:rows])


def test_int8_keeps_nan_in_its_own_row_and_zero_at_zero():
    x = torch.zeros(2, 64)
    x[0, 5] = torch.nan
    out = Int8Projection(torch.randn(8, 64))(x)
    assert out[0].isnan().all()
    assert not out[1].any()


def test_int8_gradients_are_close_to_float():
    torch.manual_seed(0)
    weight, x, upstream = torch.randn(100, 200), torch.randn(9, 400), torch.randn(9, 100)
    x.requires_grad_()
    exact, rounded = (
        torch.autograd.grad(f(weight, swiglu=True)(x), x, upstream)[0]
        for f in (Projection, Int8Projection)
    )
    assert relative_error(rounded, exact) < 0.02


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_int8_is_right_on_a_cpu_without_vnni(tmp_path):
    target = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": "+sse2",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    code = "from tests import test_kernels as t; t.test_int8_sums_are_exact_at_the_extremes()"
    code += "; t.test_int5_weights_are_close_and_the_same_for_any_row_count()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | target, check=True)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 64), (2, 2, 128), (4, 1, 84)])
@pytest.mark.parametrize(("backend", "device"), [("cpu", "cpu"), ("cuda", GPU)])
def test_paged_kernels_equal_torch(backend, device, heads, kv_heads, dim):
    if backend == "cuda":
        pytest.importorskip("triton")
    kernels = import_module(f"service.model.kernels.paged_{backend}")
    torch.manual_seed(0)
    with torch.device(device):
        tables, positions = torch.randperm(30).view(3, 10), torch.tensor([0, 37, 150])
        slots = (tables[:, :, None] * 16 + torch.arange(16)).flatten(1)
        cache, rope = torch.randn(2, kv_heads, 480, dim), torch.randn(160, 2, dim // 2)
        qkv, out = torch.randn(3, heads + 2 * kv_heads, dim), torch.empty(3, heads, dim)
    for row, position in enumerate(positions):
        cache[:, :, slots[row, position:]] = torch.nan  # Stale pages may hold anything.
    q, k, v = qkv.clone().split([heads, kv_heads, kv_heads], dim=1)
    q, k = rotate(q, rope[positions]), rotate(k, rope[positions])
    own = slots.gather(1, positions[:, None])[:, 0]

    kernels.store(qkv, rope, positions, own, cache)
    torch.testing.assert_close(cache[:, :, own], torch.stack([k, v]).transpose(1, 2))
    kernels.attend(qkv, positions, tables, 16, cache, out)
    for row, position in enumerate(positions):
        keys, values = cache[:, :, slots[row, : position + 1]]
        expected = F.scaled_dot_product_attention(q[row, :, None], keys, values, enable_gqa=True)
        torch.testing.assert_close(out[row], expected[:, 0], atol=1e-4, rtol=0)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from service.model.kernels import paged_cuda

kinds = dict.fromkeys(["qkv", "cache", "out"], "*bf16") | {"rope": "*fp32", "scale": "fp32"}
kinds |= dict.fromkeys(["positions", "slots", "tables"], "*i64")
kinds |= dict.fromkeys(["head_stride", "table_stride"], "i32")
sizes = dict(HEADS=32, KV_HEADS=32, HALF=64, BLOCK=64, DIM=128, BLOCK_DIM=128)
sizes |= dict(PAGE=16, BLOCK_TOKENS=64)
for kernel in (paged_cuda._store, paged_cuda._attend):
    signature = {name: kinds.get(name, "constexpr") for name in kernel.arg_names}
    constants = {name: sizes[name] for name in kernel.arg_names if name in sizes}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


def test_the_triton_kernels_compile_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=os.environ | settings, check=True)
