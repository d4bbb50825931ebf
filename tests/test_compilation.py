"""The Triton kernels compile for real GPUs, in the types that the interpreter cannot run."""

import os
import subprocess
import sys

import pytest

KINDS = (
    dict.fromkeys(["rope", "partial", "logits"], "*fp32")
    | dict.fromkeys(["places", "tables", "tiles"], "*i64")
    | dict.fromkeys(
        ["head_stride", "table_stride", "opened_rows", "openness_stride", "rows"], "i32"
    )
    | {"codes": "*i16", "words": "*i32", "counter": "*i32", "orders": "*fp64"}
    | {"eps": "fp32", "scale": "fp32"}
)
SIZES = {"HEADS": 32, "KV_HEADS": 8, "DIM": 128, "WIDTH": 128, "PAGE": 16, "HEIGHT": 16, "SPAN": 64}
SIZES |= {
    "OUTPUTS": 4096,
    "INPUTS": 4096,
    "BLOCKS": 16,
    "THREADS": 128,
    "SWIGLU": True,
    "SIZE": 32022,
}


def compile_all(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from service.model.kernels import int4_cuda, paged_cuda, pick_cuda

    kernels = [paged_cuda._store, paged_cuda._attend, pick_cuda._pick, int4_cuda._one_row]
    for kernel in [*kernels, int4_cuda._rows, int4_cuda._prepare, int4_cuda._expand]:
        sizes = SIZES | {"OVERLAP": capability >= 90, "EACH": 8 if kernel in kernels else 64}
        constants = {name: sizes[name] for name in kernel.arg_names if name in sizes}
        signature = {
            n: "constexpr" if n in sizes else KINDS.get(n, "*bf16") for n in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
        assert code["cubin"]
        if (
            kernel is int4_cuda._one_row
        ):  # Its codes are subnormal floats, which must not be flushed.
            assert "fma.rn.f32" in code["ptx"]
            assert "fma.rn.ftz" not in code["ptx"]
            assert "mul.ftz" not in code["ptx"]


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, tmp_path):
    pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    code = f"from tests.test_compilation import compile_all; compile_all({capability})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
