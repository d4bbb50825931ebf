"""Each kernel against plain torch."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from service.model.attention import Instruction, Layout, attend_densely, rotate
from service.model.kernels import int4, int8, paged_cpu
from service.model.projection import (
    Int4Projection,
    Int5Projection,
    Int8Projection,
    NF4Projection,
    Norm,
    Projection,
)
from service.training.branches import Branch, Branches
from tests.parts import GPU, assert_same_answer, generate_together, load_pair, triton_kernels
from tests.test_engine import MIXED

HALF = torch.float16 if GPU == "cpu" else torch.bfloat16  # The interpreter has no bfloat16.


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


@pytest.mark.parametrize("rows", [2, 9])
def test_int5_sums_are_exact_at_the_extremes(rows):
    """Sixteen products of -16 and -127 are as much as 16 bits can hold."""
    weight, x = torch.full((70, 128), -124.0), torch.full((rows, 128), 127.0)
    weight[::2], x[::2] = 124, -127
    layer = Int5Projection(weight)
    assert {*layer._codes().unique().tolist()} == {-128, 120}
    torch.testing.assert_close(layer(x), x @ layer._codes().float().T)


def test_int5_weights_are_close_and_the_same_for_any_row_count():
    torch.manual_seed(0)
    weight = torch.randn(100, 200) * torch.rand(100, 1) * torch.linspace(0.05, 1, 200)
    layer, x = Int5Projection(weight), torch.randn(9, 200)
    rebuilt = layer._codes() * torch.from_numpy(layer.matrix[1])[:, None] * layer._sizes
    assert relative_error(rebuilt, weight) < 0.05
    assert relative_error(layer(x), x @ rebuilt.T) < 0.01
    for rows in (1, 2, 3, 4):
        assert torch.equal(layer(x[:rows]), layer(x)[:rows])


def test_whole_layers_on_two_threads_equal_one_layer_at_a_time_on_one(start, folders):
    pair = load_pair(folders / "content", folders / "context", "int5")
    assert pair.content.decoder.stacks
    plain = replace(pair.content, decoder=replace(pair.content.decoder, stacks=()))
    usual, results = torch.get_num_threads(), []
    for threads, models in ((2, pair), (1, replace(pair, content=plain))):
        torch.set_num_threads(threads)  # A new engine's thread takes this up.
        results.append(generate_together(start(pair=models), MIXED))
    torch.set_num_threads(usual)
    for done, expected in zip(*results, strict=True):
        assert_same_answer(done, expected, tolerance=1e-4)


def test_int8_keeps_nan_in_its_own_row_and_zero_at_zero():
    x = torch.zeros(2, 64)
    x[0, 5] = torch.nan
    out = Int8Projection(torch.randn(8, 64))(x)
    assert out[0].isnan().all()
    assert not out[1].any()


@pytest.mark.parametrize(("kind", "error"), [(Int8Projection, 0.02), (Int5Projection, 0.08)])
def test_gradients_are_close_to_float(kind, error):
    torch.manual_seed(0)
    weight, x, upstream = torch.randn(100, 200), torch.randn(9, 400), torch.randn(9, 100)
    x.requires_grad_()
    exact, rounded = (
        torch.autograd.grad(f(weight, swiglu=True)(x), x, upstream)[0] for f in (Projection, kind)
    )
    assert relative_error(rounded, exact) < error


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_products_are_right_on_a_cpu_without_avx(tmp_path):
    target = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": "+sse2",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    code = "from tests import test_kernels as t; t.test_int8_sums_are_exact_at_the_extremes()"
    code += "; t.test_int5_weights_are_close_and_the_same_for_any_row_count()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | target, check=True)


def int4_case(rows, before, dtype, outputs=200, inputs=600):
    torch.manual_seed(rows)
    with torch.device(GPU):
        weight, residual = (
            torch.randn(outputs, inputs).to(dtype),
            torch.randn(rows, outputs).to(dtype),
        )
        gain = (torch.rand(inputs) + 0.5).to(dtype)
        x = (torch.randn(rows, inputs * (1 + (before == "swiglu"))) * 3 + 1).to(dtype)
    codes, scales = int4.quantize(weight, gain)
    rounded, eps = (
        int4.dequantize(codes, scales, inputs).float() * gain,
        1e-5 if before == "norm" else None,
    )
    norm = Norm(torch.ones_like(gain), eps) if eps else None
    expected = Projection(rounded, None, norm, before == "swiglu")(x.float(), residual)
    return (x, gain, eps, before == "swiglu", codes, scales, residual), expected


@pytest.mark.parametrize("rows", [1, 3, 20, 70, 200, 300])
@pytest.mark.parametrize("before", ["nothing", "norm", "swiglu"])
def test_int4_kernels_equal_torch_on_the_same_weights(rows, before):
    kernels = triton_kernels("int4")
    outputs = 200 if rows > 1 else 131 if before == "norm" else 9  # One row is slow here.
    arguments, expected = int4_case(rows, before, HALF, outputs, 1100 if rows == 3 else 600)
    for _ in range(2):  # Split work must leave its counters ready for the next launch.
        assert relative_error(kernels.project(*arguments).float(), expected) < 0.006


def test_int4_rounds_more_finely_than_nf4():
    torch.manual_seed(0)
    weight = torch.randn(64, 1024) * torch.randn(1024).mul(0.5).exp()
    weight[0] = 0
    errors = [
        relative_error(f(weight)(torch.eye(1024)), weight.T)
        for f in (Int4Projection, NF4Projection)
    ]
    assert errors[0] < errors[1]


def attention_case(device, heads, kv_heads, dim, page=16):
    """Decoding, guesses and a chunk, with and without an instruction, on scattered pages."""
    torch.manual_seed(0)
    runs = [
        (0, 1, 0),
        (150, 1, 70),
        (37, 5, 32),
        (20, 70, 9),
        (3, 30, 0),
    ]  # Start, rows, instruction.
    layout, pages = Layout(page, 256), torch.randperm(5 * 256 // page).view(5, -1)
    slots = (pages[:, :, None] * page + torch.arange(page)).flatten(1)
    cache = torch.full((2, kv_heads, slots.numel(), dim), torch.nan)  # Stale pages hold anything.
    for table, own, (start, count, end) in zip(pages.tolist(), slots, runs, strict=True):
        leading = -(-end // page)
        known = torch.cat([own[:end], own[leading * page :][:start]])
        cache[:, :, known] = torch.randn(2, kv_heads, len(known), dim)
        instruction = Instruction(table[:leading], min(4, end), end, end - start)
        layout.add(table[leading:], range(start, start + count), instruction)
    qkv, rope = torch.randn(107, heads + 2 * kv_heads, dim), torch.randn(256, 2, dim // 2)
    places = layout.upload([], torch.device(device))[2]
    return (
        qkv.to(device),
        rope.to(device),
        places,
        cache.to(device),
        torch.randn(77, heads).to(device),
    )


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 64), (1, 1, 128), (4, 1, 84)])
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_paged_kernels_equal_torch(backend, heads, kv_heads, dim):
    kernels, device = (paged_cpu, "cpu") if backend == "cpu" else (triton_kernels("paged"), GPU)
    qkv, rope, places, cache, openness = attention_case(device, heads, kv_heads, dim)
    for opened in (openness, None):
        expected, stored = attend_densely(qkv, rope, places, cache.nan_to_num(), opened)
        torch.testing.assert_close(
            kernels.attend(qkv, rope, places, cache, opened), expected, atol=2e-4, rtol=0
        )
        torch.testing.assert_close(cache.nan_to_num(), stored)


def test_dense_attention_is_one_softmax_over_the_instruction_and_the_sequence():
    qkv, rope, places, cache, openness = attention_case("cpu", 1, 1, 8, page=1)
    out, (keys, values) = attend_densely(qkv, rope, places, cache.nan_to_num(), openness)
    row = 4
    _, position, table, first, end, after = places.rows[row].tolist()
    instruction, own = (
        places.tables[table, first:end],
        places.tables[table, end : end + position + 1],
    )
    near, far = (
        rotate(qkv[row, None, :1], rope[None, at])[0, 0] / 8**0.5 for at in (after, position)
    )
    scores = torch.cat([keys[0, instruction] @ near + openness[row], keys[0, own] @ far])
    torch.testing.assert_close(
        out[row, 0], scores.softmax(0) @ values[0, torch.cat([instruction, own])]
    )


def test_the_attention_kernels_gradients_equal_torchs(models):
    decoder, gradients = models.content.decoder, []
    torch.manual_seed(0)
    past, instruction = (torch.randn(1, 2, decoder.kv_heads, n, decoder.head_dim) for n in (9, 6))
    branches = [
        Branch(4, [past], instruction, 3),
        Branch(7, [past], instruction, 3),
        Branch(2, [], past + 1),
    ]
    qkv, openness = torch.randn(13, 8, 16).requires_grad_(), torch.randn(13, 4).requires_grad_()
    upstream, steering = torch.randn(13, 64), SimpleNamespace(openness={0: openness})
    for dtype in (torch.float32, torch.float64):  # The kernel, and then plain torch.
        typed = replace(decoder, norm=Norm(decoder.norm.gain.to(dtype), 0))
        out = Branches(typed, branches, range(1), steering)(0, qkv.to(dtype))
        gradients.append(torch.autograd.grad(out, (qkv, openness), upstream.to(dtype)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_an_edit_to_one_kernel_file_retires_the_cached_code_of_its_callers(tmp_path):
    shutil.copytree(
        Path(int8.__file__).parents[2],
        tmp_path / "service",
        ignore=lambda *_: ["gates", "__pycache__"],
    )
    with (tmp_path / "service/model/kernels/tiles.py").open("a") as file:
        file.write("# Edited.\n")
    script = "from service.model.kernels import int8; print(int8.project.stats.cache_path)"
    edited = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert Path(edited).parent.name != Path(int8.project.stats.cache_path).parent.name


def test_processes_that_start_together_finish_a_cache_that_was_left_half_full(tmp_path):
    """As a first start that was interrupted leaves it. Only one of them compiles what it lacks."""
    Int5Projection(torch.ones(8, 64))(torch.ones(1, 64))
    folder = Path(int8.project.stats.cache_path)
    without_caller = shutil.ignore_patterns("int8.project-*")
    shutil.copytree(folder, tmp_path.joinpath(*folder.parts[-2:]), ignore=without_caller)
    script = (
        "import torch; from service.model.projection import Int5Projection, int8;"
        "x = torch.ones(1, 64); print(round(Int5Projection(x)(x).item() / 64, 1),"
        "len(int8.project.stats.cache_misses))"
    )
    command, env = [sys.executable, "-c", script], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    with ThreadPoolExecutor() as pool:
        said = pool.map(partial(subprocess.check_output, env=env, text=True), [command] * 2)
    assert sorted(said) == ["1.0 0\n", "1.0 1\n"]
