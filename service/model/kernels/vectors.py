"""The vector code that numba cannot derive from loops, built as LLVM IR for this CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
_WIDE = "+avx512vnni" in _FEATURES
AVX2 = "+avx2" in _FEATURES
VNNI = _WIDE or "+avxvnni" in _FEATURES
LANES, VECTORS = (16, 4) if _WIDE else (8, 2)

PANEL = LANES * VECTORS
"""Outputs that one tile computes; its sums must fit the vector registers."""
TILE_ROWS = 4

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
FAST = ("reassoc", "contract")


def splat(b: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    vector = b.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return b.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)(None))


def load(b: ir.IRBuilder, base: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(b.gep(base, [index]), kind.as_pointer()), align=1)


def call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def store(b: ir.IRBuilder, value: ir.Value, base: ir.Value, index: ir.Value) -> None:
    b.store(value, b.bitcast(b.gep(base, [index]), value.type.as_pointer()), align=1)


def prefetch(b: ir.IRBuilder, address: ir.Value, size: int) -> None:
    """Of `size` bytes."""
    start = b.bitcast(address, I8.as_pointer())
    for line in range(0, size, 64):
        call(
            b, "llvm.prefetch.p0", ir.VoidType(), b.gep(start, [I64(line)]), I32(0), I32(3), I32(1)
        )


def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(b, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, z)


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _c, b, _s, args: b.bitcast(args[0], F32)


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    """The maximum of two floats, in a form that lets loops vectorise. With NaN it may be either."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        result = call(b, "llvm.maxnum.f32", F32, *args)
        result.fastmath.update(("nnan", "nsz"))
        return result

    return types.float32(types.float32, types.float32), emit


@intrinsic
def larger_magnitude(_: Any, bits: Any, value: Any) -> Any:
    """The bits of max(|value|, the float with these `bits`). NaN wins, and loops vectorise."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        magnitude = b.and_(b.bitcast(args[1], I32), I32(0x7FFFFFFF))
        return call(b, "llvm.smax.i32", I32, args[0], magnitude)

    return types.int32(types.int32, types.float32), emit


def arrays_of(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> list[Any]:
    pairs = zip(signature.args, args, strict=True)
    return [context.make_array(t)(context, b, a) for t, a in pairs if isinstance(t, types.Array)]
