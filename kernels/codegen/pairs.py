"""Instructions that multiply pairs of bfloat16 and add both products to a float32.

A pair is a 32-bit integer, with its first element in the low half. Where the target lacks its pair
unit's instructions, plain IR with the same meaning stands in, so that any machine can test the code
around them. The meanings are those in Intel's and Arm's manuals, but for the rounding of the sum
on Arm, and for subnormal inputs, which the instructions take as zero.
"""

from llvmlite import ir as llvm

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop
from startile.kernels.codegen.ir import F32, I8, I16, I32, Index, Value
from startile.kernels.codegen.target import AMX, BFDOT

TILE_ROWS = TILE_LANES = 16
"""Of every AMX tile. A lane has 32 bits."""
_TILES, _ROW_BYTES = 8, 4 * TILE_LANES


class _Bfloat(llvm.Type):  # type: ignore[misc]
    """llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _Bfloat()


def _halves(pairs: Value) -> tuple[Value, Value]:
    """The first and the second elements, as float32."""
    return ir.cast("bitcast", pairs << 16, F32), ir.cast("bitcast", pairs & -(1 << 16), F32)


def dot(a: Value, b: Value, total: Value) -> Value:
    """In each lane, total + a . b. `a` may be one pair for all the lanes."""
    on, a = ir.target(), a if a.type == b.type else ir.broadcast(a, b.type.count)
    if not on.has_pair_instructions or on.pairs == AMX:
        (a0, a1), (b0, b1) = _halves(a), _halves(b)
        return ir.fma(a0, b0, ir.fma(a1, b1, total))
    lanes, name = (
        (4, "llvm.aarch64.neon.bfdot.v4f32.v8bf16")
        if on.pairs == BFDOT
        else (16, "llvm.x86.avx512bf16.dpbf16ps.512")
    )
    parts = zip(*(ir.split(x, lanes) for x in (total, a, b)), strict=True)
    return ir.join([ir.call(name, c.type, c, _elements(x), _elements(y)) for c, x, y in parts])


def narrow(x: Value) -> Value:
    """The bits of the nearest bfloat16, on a target that has its pair unit's instructions."""
    return ir.cast("bitcast", ir.cast("fptrunc", x, _BFLOAT), I16)


def _elements(pairs: Value) -> Value:
    return Value(ir.builder().bitcast(pairs.llvm, llvm.VectorType(_BFLOAT, 2 * pairs.type.count)))


def open_tiles() -> None:
    """Give the calling thread AMX's tiles, if the target uses them. Other libraries set up their
    own, so each kernel does this anew."""
    if ir.target().pairs == AMX and ir.target().has_pair_instructions:
        palette, row_bytes = [1, *[0] * 15], [_ROW_BYTES, 0] * _TILES + [0] * 16
        fields = [*palette, *row_bytes, *[TILE_ROWS] * _TILES, *[0] * 8]
        config = ir.constant(fields, ir.vector(I8, len(fields)))
        ir.store(slot := ir.stack_slot(config.type), config)
        ir.call("llvm.x86.ldtilecfg", ir.VOID, slot)


def close_tiles() -> None:
    """The system then need not save them when it switches threads."""
    if ir.target().pairs == AMX and ir.target().has_pair_instructions:
        ir.call("llvm.x86.tilerelease", ir.VOID)


class Tile:
    """One of AMX's eight registers. Strides count bytes."""

    def __init__(self, number: int) -> None:
        self._number, self._is_real = ir.constant(number, I8), ir.target().has_pair_instructions
        self._rows = ir.stack_slot(llvm.ArrayType(I32, TILE_ROWS * TILE_LANES))

    def clear(self) -> None:
        if self._is_real:
            ir.call("llvm.x86.tilezero", ir.VOID, self._number)
            return
        for row in loop(0, TILE_ROWS):
            ir.store(self._row(row), ir.constant(0, ir.vector(I32, TILE_LANES)))

    def load(self, start: Value, stride: Index) -> None:
        if self._is_real:
            ir.call("llvm.x86.tileloadd64", ir.VOID, self._number, start, ir.value(stride))
            return
        for row in loop(0, TILE_ROWS):
            ir.copy_bytes(self._row(row), ir.advance(start, row * stride), ir.constant(_ROW_BYTES))

    def store(self, start: Value, stride: Index) -> None:
        if self._is_real:
            ir.call("llvm.x86.tilestored64", ir.VOID, self._number, start, ir.value(stride))
            return
        for row in loop(0, TILE_ROWS):
            ir.copy_bytes(ir.advance(start, row * stride), self._row(row), ir.constant(_ROW_BYTES))

    def add_product(self, a: "Tile", b: "Tile") -> None:
        """Lane n of row m gains the sum over k of a[m, k] . b[k, n]."""
        if self._is_real:
            ir.call("llvm.x86.tdpbf16ps", ir.VOID, self._number, a._number, b._number)
            return
        for m in loop(0, TILE_ROWS):
            total = ir.Variable(ir.load(self._row(m), ir.vector(F32, TILE_LANES)))
            for k in loop(0, TILE_ROWS):
                pair = ir.load(ir.advance(a._row(m), 4 * k), I32)
                total.set(dot(pair, ir.load(b._row(k), ir.vector(I32, TILE_LANES)), total))
            ir.store(self._row(m), total)

    def _row(self, row: Value) -> Value:
        return ir.advance(self._rows, row * _ROW_BYTES)
