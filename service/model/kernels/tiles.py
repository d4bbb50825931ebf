"""One tile of an int8 product, as LLVM IR."""

from collections.abc import Iterator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from service.model.kernels.vectors import (
    AVX2,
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
SPREAD_BYTES = 33 * PANEL
"""Of a block whose 5-bit codes each have a byte of their own, followed by the steps."""
OFFSETS = 1 + GROUP // BLOCK
"""What cancels the weights' shift to unsigned: for a group, then as two halves for each block."""
NARROW = AVX2 and not VNNI
"""Whether 5-bit products are summed in 16 bits."""

_PREFETCH_BYTES = 4096
_SHORTS, _BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
_VECTORS = range(VECTORS)

binding.initialize_native_asmparser()  # Also needed to compile the callers of a cached tile.


def _every(value: int) -> ir.Value:
    return INTS([value] * LANES)


def _pair_sums(b: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """In each 32-bit lane, the dot product of its two signed 16-bit numbers."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(left, wide), b.sext(right, wide))
    even, odd = (
        b.shuffle_vector(products, products, INTS(list(range(start, 2 * LANES, 2))))
        for start in (0, 1)
    )
    return b.add(even, odd)


def _dot4(b: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Add to each 32-bit lane the dot product of its four unsigned and four signed bytes."""
    if VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{LANES * 32}", INTS, sums, unsigned, signed)
    eight = _SHORTS([8] * 2 * LANES)
    left, right = b.bitcast(unsigned, _SHORTS), b.bitcast(signed, _SHORTS)
    for u, s in ((b.shl(left, eight), b.shl(right, eight)), (left, right)):
        sums = b.add(sums, _pair_sums(b, b.lshr(u, eight), b.ashr(s, eight)))
    return sums


class _Block:
    """Reads one panel's weights for BLOCK inputs; `int5.pack` has the layout."""

    def __init__(self, b: ir.IRBuilder, weights: ir.Value, index: ir.Value, spread: bool = False):
        size = SPREAD_BYTES if spread else BLOCK_BYTES
        self._b, self._spread, self._steps = b, spread, size - PANEL
        self._start = b.gep(weights, [b.mul(index, I64(size))])
        if not spread:
            prefetch(b, b.gep(self._start, [I64(_PREFETCH_BYTES)]), size)

    def step_bytes(self, v: int) -> ir.Value:
        return load(self._b, self._start, I64(self._steps + LANES * v), ir.VectorType(I8, LANES))

    def steps(self, v: int) -> ir.Value:
        """Each output's, in both halves of its lane."""
        step = self._b.zext(self.step_bytes(v), INTS)
        return self._b.or_(step, self._b.shl(step, _every(16)))

    def codes(self, quad: int, v: int) -> ir.Value:
        """From 0 to 31, for four inputs of each output."""
        b = self._b

        def plane(index: int) -> ir.Value:
            return load(b, self._start, I64(4 * (PANEL * index + LANES * v)), INTS)

        if self._spread:
            return plane(quad)
        low = b.and_(b.lshr(plane(quad // 2), _every(quad % 2 * 4)), _every(0x0F0F0F0F))
        high = (b.shl if quad < 4 else b.lshr)(plane(4), _every(abs(quad - 4)))
        return b.or_(low, b.and_(high, _every(0x10101010)))


_Quads = Iterator[tuple[ir.Value, list[ir.Value]]]
"""Emits a loop over one group. It yields the first of each four inputs, and their weights."""


def _int8_quads(b: ir.IRBuilder, weights: ir.Value, group: ir.Value) -> _Quads:
    with cgutils.for_range(b, I64(GROUP // 4)) as quad:
        column = b.mul(quad.index, I64(4))
        start = b.gep(weights, [b.mul(b.add(b.mul(group, I64(GROUP)), column), I64(PANEL))])
        prefetch(b, b.gep(start, [I64(_PREFETCH_BYTES)]), 4 * PANEL)
        yield column, [load(b, start, I64(4 * LANES * v), INTS) for v in _VECTORS]


def _int5_quads(b: ir.IRBuilder, weights: ir.Value, group: ir.Value) -> _Quads:
    """The same bytes as `_int8_quads` gives, rebuilt in registers."""
    with cgutils.for_range(b, I64(GROUP // BLOCK)) as half:
        block = _Block(b, weights, b.add(b.mul(group, I64(GROUP // BLOCK)), half.index))
        steps = []
        for step in map(block.steps, _VECTORS):
            sixteen = b.shl(b.or_(step, b.shl(step, _every(8))), _every(4))
            steps.append((b.bitcast(step, _SHORTS), b.sub(_every(-0x7F7F7F80), sixteen)))
        for quad in range(BLOCK // 4):
            vectors = []
            for v, (step, shift) in enumerate(steps):
                scaled = b.mul(b.bitcast(block.codes(quad, v), _SHORTS), step)
                vectors.append(b.add(b.bitcast(scaled, INTS), shift))  # No byte carries.
            yield b.add(b.mul(half.index, I64(BLOCK)), I64(4 * quad)), vectors


def _panel(b: ir.IRBuilder, weights: Any, panel: ir.Value) -> ir.Value:
    size = b.udiv(weights.nitems, b.extract_value(weights.shape, 0))
    return b.gep(weights.data, [b.mul(panel, size)])


class _Tile:
    """Emits the product of so many rows and one panel."""

    def __init__(self, b: ir.IRBuilder, rows: int, arrays: list[Any], panel: ir.Value):
        self._b, self._rows = b, range(rows)
        self._codes, self._scales, self._offsets, _, self._out = (array.data for array in arrays)
        self._groups = b.extract_value(arrays[1].shape, 1)
        self._weights, self._axes = _panel(b, arrays[3], panel), len(arrays[3].shape.type)
        self._sums = {(r, v): cgutils.alloca_once(b, INTS) for r in self._rows for v in _VECTORS}

    def emit(self, row: ir.Value) -> None:
        b = self._b
        totals = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in self._sums}
        with cgutils.for_range(b, self._groups) as group:
            at = [b.add(b.mul(b.add(row, I64(r)), self._groups), group.index) for r in self._rows]
            (self._sum_narrow if NARROW and self._axes < 4 else self._sum_wide)(group.index, at)
            for (r, v), total in totals.items():
                exact = b.sitofp(b.load(self._sums[r, v]), FLOATS)
                scale = splat(b, load(b, self._scales, at[r], F32))
                b.store(multiply_add(b, exact, scale, b.load(total)), total)
        for (r, v), total in totals.items():
            store(b, b.load(total), self._out, I64(r * PANEL + v * LANES))

    def _four(self, at: ir.Value, column: ir.Value) -> ir.Value:
        b = self._b
        return splat(b, load(b, self._codes, b.add(b.mul(at, I64(GROUP)), column), I32))

    def _offset(self, at: ir.Value, index: ir.Value) -> ir.Value:
        b = self._b
        return splat(b, load(b, self._offsets, b.add(b.mul(at, I64(OFFSETS)), index), I32))

    def _sum_wide(self, group: ir.Value, at: list[ir.Value]) -> None:
        b, quads = self._b, _int5_quads if self._axes == 3 else _int8_quads
        for (r, _), total in self._sums.items():
            b.store(self._offset(at[r], I64(0)), total)
        for column, vectors in quads(b, self._weights, group):
            for (r, v), total in self._sums.items():
                b.store(_dot4(b, b.load(total), vectors[v], self._four(at[r], column)), total)

    def _sum_narrow(self, group: ir.Value, at: list[ir.Value]) -> None:
        """Half a block's products of 5 and 8 bits fit in 16, which halves the multiplications.
        The sums may wrap on the way, since they start from what cancels the codes' shift."""
        b = self._b
        for total in self._sums.values():
            b.store(INTS(None), total)
        with cgutils.for_range(b, I64(GROUP // BLOCK)) as half:
            index = b.add(b.mul(group, I64(GROUP // BLOCK)), half.index)
            block = _Block(b, self._weights, index, spread=self._axes == 2)
            starts = [self._offset(one, b.add(half.index, I64(1))) for one in at]
            narrow = {(r, v): b.bitcast(starts[r], _SHORTS) for r, v in self._sums}
            column = b.mul(half.index, I64(BLOCK))
            inputs = [b.gep(self._codes, [b.add(b.mul(one, I64(GROUP)), column)]) for one in at]
            for quad in range(BLOCK // 4):
                vectors = [b.bitcast(block.codes(quad, v), _BYTES) for v in _VECTORS]
                for r in self._rows:
                    four = _broadcast(b, inputs[r], 4 * quad)
                    for v in _VECTORS:
                        products = call(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, vectors[v], four)
                        narrow[r, v] = _pinned(b, b.add(narrow[r, v], products))
            for (r, v), total in self._sums.items():
                scaled = _pair_sums(b, narrow[r, v], b.bitcast(block.steps(v), _SHORTS))
                b.store(b.add(b.load(total), scaled), total)


def _broadcast(b: ir.IRBuilder, address: ir.Value, offset: int) -> ir.Value:
    """LLVM would choose the integer form, which on AMD's cores also takes a vector unit."""
    signature = ir.FunctionType(_BYTES, [address.type])
    return b.asm(signature, f"vbroadcastss {offset}($1), $0", "=x,r", [address], True)


def _pinned(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Keeps LLVM from regrouping a chain of sums, which would spill its terms."""
    return b.asm(ir.FunctionType(value.type, [value.type]), "", "=x,0", [value], True)


@intrinsic
def tile(
    _: Any, codes: Any, scales: Any, offsets: Any, weights: Any, out: Any, row: Any, panel: Any
) -> Any:
    """Multiply up to TILE_ROWS rows of `codes`, from `row` on, by one panel of `weights`.

    Every row is summed in the same order whatever its neighbours, so results do not depend on
    the batch. All arrays are C-contiguous: `codes` int8 [rows, inputs]; `scales` float32 [rows,
    groups]; `offsets` int32 [rows, groups, OFFSETS]; `weights` uint8 from `int8.pack`, `int5.pack`
    or `expand`; `out` float32 [TILE_ROWS, PANEL].
    """

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        arrays = arrays_of(context, b, signature, args)
        left = b.sub(b.extract_value(arrays[0].shape, 0), args[5])
        count = b.select(b.icmp_signed("<", left, I64(TILE_ROWS)), left, I64(TILE_ROWS))
        for rows in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", count, I64(rows))):
                _Tile(b, rows, arrays, args[6]).emit(args[5])

    return types.void(codes, scales, offsets, weights, out, types.int64, types.int64), emit


@intrinsic
def expand(_: Any, weights: Any, out: Any, panel: Any) -> Any:
    """Write one panel of 5-bit `weights` in a form that is quicker to multiply by.

    `out` is [1, inputs / 4, PANEL, 4] for 8-bit weights, or [1, blocks * SPREAD_BYTES].
    """

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        source, target = arrays_of(context, b, signature, args)
        start, blocks = _panel(b, source, args[2]), b.extract_value(source.shape, 1)
        if out.ndim == 4:
            with cgutils.for_range(b, b.udiv(blocks, I64(GROUP // BLOCK))) as group:
                for column, vectors in _int5_quads(b, start, group.index):
                    at = b.mul(b.add(b.mul(group.index, I64(GROUP)), column), I64(PANEL))
                    for v, vector in enumerate(vectors):
                        store(b, vector, target.data, b.add(at, I64(4 * LANES * v)))
            return
        with cgutils.for_range(b, blocks) as each:
            block = _Block(b, start, each.index)
            spread = b.gep(target.data, [b.mul(each.index, I64(SPREAD_BYTES))])
            for v in _VECTORS:
                for quad in range(BLOCK // 4):
                    store(b, block.codes(quad, v), spread, I64(4 * (PANEL * quad + LANES * v)))
                store(b, block.step_bytes(v), spread, I64(BLOCK * PANEL + LANES * v))

    return types.void(weights, out, types.int64), emit
