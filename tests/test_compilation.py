"""The Triton kernels compile for real GPUs, in the types that the interpreter cannot run."""

import os
import subprocess
import sys
from importlib import import_module

import pytest

TYPES = {
    "*fp32": "rope partial logits inward read hidden mixed features best scores",
    "*i64": "places tables tiles owners tokens",
    "*i32": "words counter spellings",
    "*i16": "codes",
    "*fp64": "orders",
    "fp32": "eps scale",
    "i32": "opened_rows rows length word_count",
}
KINDS = {name: kind for kind, names in TYPES.items() for name in names.split()}
SIZES = {"HEADS": 32, "KV_HEADS": 8, "DIM": 128, "WIDTH": 128, "PAGE": 16, "HEIGHT": 16, "SPAN": 64}
SIZES |= {"OUTPUTS": 4096, "INPUTS": 4096, "BLOCKS": 16, "THREADS": 128, "SIZE": 32022}
SIZES |= {"SWIGLU": True, "NECK": 64, "CONTENT": 4096, "OPENS": 192}
KERNELS = {
    "paged": "_store _attend",
    "pick": "_pick",
    "int4": "_one_row _rows _prepare _expand",
    "dense": "_project_unit",
    "block": "_read _widen _narrow _update",
    "pointer": "_score _boost",
}


def compile_all(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    for module, name in ((m, name) for m, names in KERNELS.items() for name in names.split()):
        kernel = getattr(import_module(f"service.model.kernels.{module}_cuda"), name)
        sizes = SIZES | {"OVERLAP": capability >= 90, "EACH": 64 if name == "_rows" else 4}
        constants = {n: sizes[n] for n in kernel.arg_names if n in sizes}
        kinds = {n: "i32" if "stride" in n else KINDS.get(n, "*bf16") for n in kernel.arg_names}
        signature = kinds | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
        assert code["cubin"]
        if name == "_one_row":  # Its codes are subnormal floats, which must not be flushed.
            assert "fma.rn.f32" in code["ptx"]
            assert "fma.rn.ftz" not in code["ptx"]
            assert "mul.ftz" not in code["ptx"]


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, tmp_path):
    pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    code = f"from tests.test_compilation import compile_all; compile_all({capability})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
