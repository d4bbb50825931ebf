"""One tile of an int8 product, as LLVM IR."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from service.model.kernels.vectors import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    PANEL,
    TILE_ROWS,
    VECTORS,
    VNNI,
    arrays_of,
    call,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
)

GROUP = 64
"""Inputs that share one activation scale."""
BLOCK = 32
"""Inputs of one output that share a multiplier in 5-bit weights."""
BLOCK_BYTES = 21 * PANEL

_PREFETCH_BYTES = 4096


def _dot4(b: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Add to each 32-bit lane the dot product of its four unsigned and four signed bytes."""
    if VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{LANES * 32}", INTS, sums, unsigned, signed)
    shorts, wide = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES)
    eight = shorts([8] * 2 * LANES)
    left, right = b.bitcast(unsigned, shorts), b.bitcast(signed, shorts)
    for u, s in ((b.shl(left, eight), b.shl(right, eight)), (left, right)):
        products = b.mul(b.sext(b.lshr(u, eight), wide), b.sext(b.ashr(s, eight), wide))
        even, odd = (
            b.shuffle_vector(products, products, INTS(list(range(start, 2 * LANES, 2))))
            for start in (0, 1)
        )
        sums = b.add(sums, b.add(even, odd))
    return sums


_Quads = Iterator[tuple[ir.Value, list[ir.Value]]]
"""Emits a loop over one group. It yields the first of each four inputs, and their weights."""


def _int8_quads(b: ir.IRBuilder, weights: ir.Value, group: ir.Value) -> _Quads:
    with cgutils.for_range(b, I64(GROUP // 4)) as quad:
        column = b.mul(quad.index, I64(4))
        start = b.gep(weights, [b.mul(b.add(b.mul(group, I64(GROUP)), column), I64(PANEL))])
        prefetch(b, b.gep(start, [I64(_PREFETCH_BYTES)]), 4 * PANEL)
        yield column, [load(b, start, I64(4 * LANES * v), INTS) for v in range(VECTORS)]


def _int5_quads(b: ir.IRBuilder, weights: ir.Value, group: ir.Value) -> _Quads:
    """The same bytes as `_int8_quads` gives, rebuilt in registers; `int8.pack5` has the layout."""
    shorts = ir.VectorType(I16, 2 * LANES)

    def every(value: int) -> ir.Value:
        return INTS([value] * LANES)

    with cgutils.for_range(b, I64(GROUP // BLOCK)) as block:
        index = b.add(b.mul(group, I64(GROUP // BLOCK)), block.index)
        start = b.gep(weights, [b.mul(index, I64(BLOCK_BYTES))])
        prefetch(b, b.gep(start, [I64(_PREFETCH_BYTES)]), BLOCK_BYTES)
        steps = []
        for v in range(VECTORS):
            step = load(b, start, I64(20 * PANEL + LANES * v), ir.VectorType(I8, LANES))
            step = b.mul(b.zext(step, INTS), every(0x00010001))
            sixteen = b.shl(b.or_(step, b.shl(step, every(8))), every(4))
            steps.append((b.bitcast(step, shorts), b.sub(every(-0x7F7F7F80), sixteen)))
        for quad in range(BLOCK // 4):
            vectors = []
            for v, (step, shift) in enumerate(steps):
                low, high = (
                    load(b, start, I64(4 * (PANEL * plane + LANES * v)), INTS)
                    for plane in (quad // 2, 4)
                )
                low = b.and_(b.lshr(low, every(quad % 2 * 4)), every(0x0F0F0F0F))
                high = (b.shl if quad < 4 else b.lshr)(high, every(abs(quad - 4)))
                codes = b.bitcast(b.or_(low, b.and_(high, every(0x10101010))), shorts)
                vectors.append(
                    b.add(b.bitcast(b.mul(codes, step), INTS), shift)
                )  # No byte carries.
            yield b.add(b.mul(block.index, I64(BLOCK)), I64(4 * quad)), vectors


def _panel(b: ir.IRBuilder, weights: Any, panel: ir.Value) -> ir.Value:
    size = b.udiv(weights.nitems, b.extract_value(weights.shape, 0))
    return b.gep(weights.data, [b.mul(panel, size)])


def _emit_tile(b: ir.IRBuilder, rows: int, arrays: list[Any], row: Any, panel: Any) -> None:
    codes, scales, offsets, _, out = (array.data for array in arrays)
    groups, weights = b.extract_value(arrays[1].shape, 1), _panel(b, arrays[3], panel)
    quads = _int5_quads if len(arrays[3].shape.type) == 3 else _int8_quads
    cells = [(r, v) for r in range(rows) for v in range(VECTORS)]
    totals = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in cells}
    sums = {cell: cgutils.alloca_once(b, INTS) for cell in cells}

    with cgutils.for_range(b, groups) as group:
        at = [b.add(b.mul(b.add(row, I64(r)), groups), group.index) for r in range(rows)]
        for r, v in cells:
            b.store(splat(b, load(b, offsets, at[r], I32)), sums[r, v])
        for column, vectors in quads(b, weights, group.index):
            for r, v in cells:
                four = load(b, codes, b.add(b.mul(at[r], I64(GROUP)), column), I32)
                b.store(_dot4(b, b.load(sums[r, v]), vectors[v], splat(b, four)), sums[r, v])
        for r, v in cells:
            exact = b.sitofp(b.load(sums[r, v]), FLOATS)
            scale = splat(b, load(b, scales, at[r], F32))
            b.store(multiply_add(b, exact, scale, b.load(totals[r, v])), totals[r, v])

    for r, v in cells:
        store(b, b.load(totals[r, v]), out, I64(r * PANEL + v * LANES))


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
        arrays = arrays_of(context, b, signature, args)
        left = b.sub(b.extract_value(arrays[0].shape, 0), args[5])
        count = b.select(b.icmp_signed("<", left, I64(TILE_ROWS)), left, I64(TILE_ROWS))
        for rows in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", count, I64(rows))):
                _emit_tile(b, rows, arrays, args[5], args[6])

    return types.void(codes, scales, offsets, weights, out, types.int64, types.int64), emit


@intrinsic
def expand(_: Any, weights: Any, out: Any, panel: Any) -> Any:
    """Write one panel of 5-bit `weights` to `out` [1, inputs / 4, PANEL, 4] as 8-bit ones."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        weights, out = arrays_of(context, b, signature, args)
        start = _panel(b, weights, args[2])
        with cgutils.for_range(b, b.udiv(out.nitems, I64(GROUP * PANEL))) as group:
            for column, vectors in _int5_quads(b, start, group.index):
                at = b.mul(b.add(b.mul(group.index, I64(GROUP)), column), I64(PANEL))
                for v, vector in enumerate(vectors):
                    store(b, vector, out.data, b.add(at, I64(4 * LANES * v)))

    return types.void(weights, out, types.int64), emit
