"""Float products over chosen rows of a matrix, which attention on the CPU is made of."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from service.model.kernels.vectors import (
    F32,
    FAST,
    I64,
    PANEL,
    TILE_ROWS,
    arrays_of,
    call,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
)

_AHEAD = 16


def _for_spans(b: ir.IRBuilder, size: ir.Value, emit: Callable[[ir.Type, ir.Value], None]) -> None:
    """Emit code that covers `size` floats with vectors of 64, then of 16, then of 1."""
    done = I64(0)
    for width in (64, 16, 1):
        count = b.udiv(b.sub(size, done), I64(width))
        with cgutils.for_range(b, count) as span:
            emit(ir.VectorType(F32, width), b.add(done, b.mul(span.index, I64(width))))
        done = b.add(done, b.mul(count, I64(width)))


def _fetch_ahead(
    b: ir.IRBuilder, matrix: Any, rows: Any, index: ir.Value, start: ir.Value, kind: ir.VectorType
) -> None:
    """Rows lie in scattered pages, which the hardware's own prefetcher does not follow."""
    later = call(b, "llvm.smin.i64", I64, b.add(index, I64(_AHEAD)), b.sub(rows.nitems, I64(1)))
    at = b.mul(load(b, rows.data, later, I64), b.extract_value(matrix.shape, 1))
    prefetch(b, b.gep(matrix.data, [b.add(at, start)]), 4 * kind.count)


@intrinsic
def gather_dots(_: Any, query: Any, rows: Any, matrix: Any, out: Any) -> Any:
    """out += matrix[rows] @ query, for C-contiguous float32 arrays."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        query, rows, matrix, out = arrays_of(context, b, signature, args)

        def span(kind: ir.VectorType, start: ir.Value) -> None:
            part = load(b, query.data, start, kind)
            with cgutils.for_range(b, rows.nitems) as row:
                at = b.mul(load(b, rows.data, row.index, I64), query.nitems)
                _fetch_ahead(b, matrix, rows, row.index, start, kind)
                products = b.fmul(part, load(b, matrix.data, b.add(at, start), kind), flags=FAST)
                reduce = f"llvm.vector.reduce.fadd.v{kind.count}f32"
                total = call(b, reduce, F32, load(b, out.data, row.index, F32), products)
                total.fastmath.update(FAST)
                b.store(total, b.gep(out.data, [row.index]))

        _for_spans(b, query.nitems, span)

    return types.void(query, rows, matrix, out), emit


@intrinsic
def gather_sum(_: Any, weights: Any, rows: Any, matrix: Any, out: Any) -> Any:
    """out = weights @ matrix[rows], for C-contiguous float32 arrays."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        weights, rows, matrix, out = arrays_of(context, b, signature, args)

        def span(kind: ir.VectorType, start: ir.Value) -> None:
            total = cgutils.alloca_once_value(b, kind(None))
            with cgutils.for_range(b, rows.nitems) as row:
                at = b.mul(load(b, rows.data, row.index, I64), out.nitems)
                _fetch_ahead(b, matrix, rows, row.index, start, kind)
                weight = splat(b, load(b, weights.data, row.index, F32), kind.count)
                values = load(b, matrix.data, b.add(at, start), kind)
                b.store(multiply_add(b, weight, values, b.load(total)), total)
            store(b, b.load(total), out.data, start)

        _for_spans(b, out.nitems, span)

    return types.void(weights, rows, matrix, out), emit


def _gathered_product(transposed: bool) -> Any:
    def define(_: Any, matrix: Any, rows: Any, panel: Any, out: Any) -> Any:
        def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
            matrix, rows, panel, out = arrays_of(context, b, signature, args)
            width, kind = b.extract_value(matrix.shape, 1), ir.VectorType(F32, PANEL)
            count, depth = (width, rows.nitems) if transposed else (rows.nitems, width)
            sums = [cgutils.alloca_once(b, kind) for _ in range(TILE_ROWS)]

            def start_of(row: ir.Value) -> ir.Value:
                return b.mul(load(b, rows.data, row, I64), width)

            with cgutils.for_range_slice(b, I64(0), count, I64(TILE_ROWS)) as (top, _):
                # Past the end, the last row is computed again.
                own = [
                    call(b, "llvm.smin.i64", I64, b.add(top, I64(r)), b.sub(count, I64(1)))
                    for r in range(TILE_ROWS)
                ]
                offsets = own if transposed else list(map(start_of, own))
                for row, total in zip(own, sums, strict=True):
                    b.store(load(b, out.data, b.mul(row, I64(PANEL)), kind), total)
                with cgutils.for_range(b, depth) as step:
                    lanes = load(b, panel.data, b.mul(step.index, I64(PANEL)), kind)
                    along = start_of(step.index) if transposed else step.index
                    for offset, total in zip(offsets, sums, strict=True):
                        factor = splat(b, load(b, matrix.data, b.add(offset, along), F32), PANEL)
                        b.store(multiply_add(b, factor, lanes, b.load(total)), total)
                for row, total in zip(own, sums, strict=True):
                    store(b, b.load(total), out.data, b.mul(row, I64(PANEL)))

        return types.void(matrix, rows, panel, out), emit

    return intrinsic(define)


gather_product, gather_product_transposed = _gathered_product(False), _gathered_product(True)
"""out += matrix[rows] @ panel, and out += matrix[rows].T @ panel. The arrays are C-contiguous
float32, and `panel` and `out` have PANEL columns."""
