"""The vector code that numba cannot derive from loops, built as LLVM IR for this CPU."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
_WIDE = "+avx512vnni" in _FEATURES
_VNNI = _WIDE or "+avxvnni" in _FEATURES
_LANES, _VECTORS = (16, 4) if _WIDE else (8, 2)

GROUP = 64
"""Inputs that share one activation scale."""
PANEL = _LANES * _VECTORS
"""Outputs that one tile computes; its sums must fit the vector registers."""
TILE_ROWS = 4
BLOCK = 32
"""Inputs of one output that share a multiplier in 5-bit weights."""
BLOCK_BYTES = 21 * PANEL

_I8, _I16, _I32, _I64, _F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
_INTS, _FLOATS = ir.VectorType(_I32, _LANES), ir.VectorType(_F32, _LANES)
_PREFETCH_BYTES = 4096
_FAST = ("reassoc", "contract")


def _splat(b: ir.IRBuilder, value: ir.Value, lanes: int = _LANES) -> ir.Value:
    vector = b.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return b.shuffle_vector(vector, vector, ir.VectorType(_I32, lanes)(None))


def _load(b: ir.IRBuilder, base: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(b.gep(base, [index]), kind.as_pointer()), align=1)


def _call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def _store(b: ir.IRBuilder, value: ir.Value, base: ir.Value, index: ir.Value) -> None:
    b.store(value, b.bitcast(b.gep(base, [index]), value.type.as_pointer()), align=1)


def _multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return _call(b, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, z)


def _dot4(b: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Add to each 32-bit lane the dot product of its four unsigned and four signed bytes."""
    if _VNNI:
        return _call(b, f"llvm.x86.avx512.vpdpbusd.{_LANES * 32}", _INTS, sums, unsigned, signed)
    shorts, wide = ir.VectorType(_I16, 2 * _LANES), ir.VectorType(_I32, 2 * _LANES)
    eight = shorts([8] * 2 * _LANES)
    left, right = b.bitcast(unsigned, shorts), b.bitcast(signed, shorts)
    for u, s in ((b.shl(left, eight), b.shl(right, eight)), (left, right)):
        products = b.mul(b.sext(b.lshr(u, eight), wide), b.sext(b.ashr(s, eight), wide))
        even, odd = (
            b.shuffle_vector(products, products, _INTS(list(range(start, 2 * _LANES, 2))))
            for start in (0, 1)
        )
        sums = b.add(sums, b.add(even, odd))
    return sums


def _prefetch(b: ir.IRBuilder, start: ir.Value, size: int) -> None:
    for line in range(0, size, 64):
        ahead = b.gep(start, [_I64(_PREFETCH_BYTES + line)])
        _call(b, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(3), _I32(1))


_Quads = Iterator[tuple[ir.Value, list[ir.Value]]]
"""Emits a loop over one group. It yields the first of each four inputs, and their weights."""


def _int8_quads(b: ir.IRBuilder, weights: ir.Value, group: ir.Value) -> _Quads:
    with cgutils.for_range(b, _I64(GROUP // 4)) as quad:
        column = b.mul(quad.index, _I64(4))
        start = b.gep(weights, [b.mul(b.add(b.mul(group, _I64(GROUP)), column), _I64(PANEL))])
        _prefetch(b, start, 4 * PANEL)
        yield column, [_load(b, start, _I64(4 * _LANES * v), _INTS) for v in range(_VECTORS)]


def _int5_quads(b: ir.IRBuilder, weights: ir.Value, group: ir.Value) -> _Quads:
    """The same bytes as `_int8_quads` gives, rebuilt in registers; `int8.pack5` has the layout."""
    shorts = ir.VectorType(_I16, 2 * _LANES)

    def every(value: int) -> ir.Value:
        return _INTS([value] * _LANES)

    with cgutils.for_range(b, _I64(GROUP // BLOCK)) as block:
        index = b.add(b.mul(group, _I64(GROUP // BLOCK)), block.index)
        start = b.gep(weights, [b.mul(index, _I64(BLOCK_BYTES))])
        _prefetch(b, start, BLOCK_BYTES)
        steps = []
        for v in range(_VECTORS):
            step = _load(b, start, _I64(20 * PANEL + _LANES * v), ir.VectorType(_I8, _LANES))
            step = b.mul(b.zext(step, _INTS), every(0x00010001))
            sixteen = b.shl(b.or_(step, b.shl(step, every(8))), every(4))
            steps.append((b.bitcast(step, shorts), b.sub(every(-0x7F7F7F80), sixteen)))
        for quad in range(BLOCK // 4):
            vectors = []
            for v, (step, shift) in enumerate(steps):
                low, high = (
                    _load(b, start, _I64(4 * (PANEL * plane + _LANES * v)), _INTS)
                    for plane in (quad // 2, 4)
                )
                low = b.and_(b.lshr(low, every(quad % 2 * 4)), every(0x0F0F0F0F))
                high = (b.shl if quad < 4 else b.lshr)(high, every(abs(quad - 4)))
                codes = b.bitcast(b.or_(low, b.and_(high, every(0x10101010))), shorts)
                vectors.append(
                    b.add(b.bitcast(b.mul(codes, step), _INTS), shift)
                )  # No byte carries.
            yield b.add(b.mul(block.index, _I64(BLOCK)), _I64(4 * quad)), vectors


def _panel(b: ir.IRBuilder, weights: Any, panel: ir.Value) -> ir.Value:
    size = b.udiv(weights.nitems, b.extract_value(weights.shape, 0))
    return b.gep(weights.data, [b.mul(panel, size)])


def _emit_tile(b: ir.IRBuilder, rows: int, arrays: list[Any], row: Any, panel: Any) -> None:
    codes, scales, offsets, _, out = (array.data for array in arrays)
    groups, weights = b.extract_value(arrays[1].shape, 1), _panel(b, arrays[3], panel)
    quads = _int5_quads if len(arrays[3].shape.type) == 3 else _int8_quads
    cells = [(r, v) for r in range(rows) for v in range(_VECTORS)]
    totals = {cell: cgutils.alloca_once_value(b, _FLOATS(None)) for cell in cells}
    sums = {cell: cgutils.alloca_once(b, _INTS) for cell in cells}

    with cgutils.for_range(b, groups) as group:
        at = [b.add(b.mul(b.add(row, _I64(r)), groups), group.index) for r in range(rows)]
        for r, v in cells:
            b.store(_splat(b, _load(b, offsets, at[r], _I32)), sums[r, v])
        for column, vectors in quads(b, weights, group.index):
            for r, v in cells:
                four = _load(b, codes, b.add(b.mul(at[r], _I64(GROUP)), column), _I32)
                b.store(_dot4(b, b.load(sums[r, v]), vectors[v], _splat(b, four)), sums[r, v])
        for r, v in cells:
            exact = b.sitofp(b.load(sums[r, v]), _FLOATS)
            scale = _splat(b, _load(b, scales, at[r], _F32))
            b.store(_multiply_add(b, exact, scale, b.load(totals[r, v])), totals[r, v])

    for r, v in cells:
        _store(b, b.load(totals[r, v]), out, _I64(r * PANEL + v * _LANES))


@intrinsic
def tile(
    _: Any, codes: Any, scales: Any, offsets: Any, weights: Any, out: Any, row: Any, panel: Any
) -> Any:
    """Multiply up to TILE_ROWS rows of `codes`, from `row` on, by one panel of `weights`.

    Every row is summed in the same order whatever its neighbours, so results do not depend on
    the batch. All arrays are C-contiguous: `codes` int8 [rows, inputs]; `scales` float32 and
    `offsets` int32 [rows, groups]; `weights` uint8 from `int8.pack` or `int8.pack5`; `out` float32
    [TILE_ROWS, PANEL].
    """

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        arrays = _arrays(context, b, signature, args)
        left = b.sub(b.extract_value(arrays[0].shape, 0), args[5])
        count = b.select(b.icmp_signed("<", left, _I64(TILE_ROWS)), left, _I64(TILE_ROWS))
        for rows in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", count, _I64(rows))):
                _emit_tile(b, rows, arrays, args[5], args[6])

    return types.void(codes, scales, offsets, weights, out, types.int64, types.int64), emit


@intrinsic
def expand(_: Any, weights: Any, out: Any, panel: Any) -> Any:
    """Write one panel of 5-bit `weights` to `out` [1, inputs / 4, PANEL, 4] as 8-bit ones."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        weights, out = _arrays(context, b, signature, args)
        start = _panel(b, weights, args[2])
        with cgutils.for_range(b, b.udiv(out.nitems, _I64(GROUP * PANEL))) as group:
            for column, vectors in _int5_quads(b, start, group.index):
                at = b.mul(b.add(b.mul(group.index, _I64(GROUP)), column), _I64(PANEL))
                for v, vector in enumerate(vectors):
                    _store(b, vector, out.data, b.add(at, _I64(4 * _LANES * v)))

    return types.void(weights, out, types.int64), emit


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _c, b, _s, args: b.bitcast(args[0], _F32)


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    """The maximum of two floats, in a form that lets loops vectorise. With NaN it may be either."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        result = _call(b, "llvm.maxnum.f32", _F32, *args)
        result.fastmath.update(("nnan", "nsz"))
        return result

    return types.float32(types.float32, types.float32), emit


@intrinsic
def larger_magnitude(_: Any, bits: Any, value: Any) -> Any:
    """The bits of max(|value|, the float with these `bits`). NaN wins, and loops vectorise."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        magnitude = b.and_(b.bitcast(args[1], _I32), _I32(0x7FFFFFFF))
        return _call(b, "llvm.smax.i32", _I32, args[0], magnitude)

    return types.int32(types.int32, types.float32), emit


def _arrays(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> list[Any]:
    pairs = zip(signature.args, args, strict=True)
    return [context.make_array(t)(context, b, a) for t, a in pairs if isinstance(t, types.Array)]


def _for_spans(b: ir.IRBuilder, size: ir.Value, emit: Callable[[ir.Type, ir.Value], None]) -> None:
    """Emit code that covers `size` floats with vectors of 64, then of 16, then of 1."""
    done = _I64(0)
    for width in (64, 16, 1):
        count = b.udiv(b.sub(size, done), _I64(width))
        with cgutils.for_range(b, count) as span:
            emit(ir.VectorType(_F32, width), b.add(done, b.mul(span.index, _I64(width))))
        done = b.add(done, b.mul(count, _I64(width)))


@intrinsic
def gather_dots(_: Any, query: Any, rows: Any, matrix: Any, out: Any) -> Any:
    """out += matrix[rows] @ query, for C-contiguous float32 arrays."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        query, rows, matrix, out = _arrays(context, b, signature, args)

        def span(kind: ir.VectorType, start: ir.Value) -> None:
            part = _load(b, query.data, start, kind)
            with cgutils.for_range(b, rows.nitems) as row:
                at = b.mul(_load(b, rows.data, row.index, _I64), query.nitems)
                products = b.fmul(part, _load(b, matrix.data, b.add(at, start), kind), flags=_FAST)
                reduce = f"llvm.vector.reduce.fadd.v{kind.count}f32"
                total = _call(b, reduce, _F32, _load(b, out.data, row.index, _F32), products)
                total.fastmath.update(_FAST)
                b.store(total, b.gep(out.data, [row.index]))

        _for_spans(b, query.nitems, span)

    return types.void(query, rows, matrix, out), emit


@intrinsic
def gather_sum(_: Any, weights: Any, rows: Any, matrix: Any, out: Any) -> Any:
    """out = weights @ matrix[rows], for C-contiguous float32 arrays."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        weights, rows, matrix, out = _arrays(context, b, signature, args)

        def span(kind: ir.VectorType, start: ir.Value) -> None:
            total = cgutils.alloca_once_value(b, kind(None))
            with cgutils.for_range(b, rows.nitems) as row:
                at = b.mul(_load(b, rows.data, row.index, _I64), out.nitems)
                weight = _splat(b, _load(b, weights.data, row.index, _F32), kind.count)
                values = _load(b, matrix.data, b.add(at, start), kind)
                b.store(_multiply_add(b, weight, values, b.load(total)), total)
            _store(b, b.load(total), out.data, start)

        _for_spans(b, out.nitems, span)

    return types.void(weights, rows, matrix, out), emit
