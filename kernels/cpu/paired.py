"""Laying out bfloat16 factors in pairs, for a target with a pair unit (`codegen/pairs.py`).

A product's two operands pair neighbours along the axis that it sums over. That axis is padded with
zeros to a multiple of the unit's depth. A factor that is not finite would spoil the lanes that hide
it, so it is paired as zero, and `products.multiply_visible` adds its terms afterwards.
"""

import math
from collections.abc import Callable

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop, subroutine, when
from startile.kernels.codegen.ir import F32, I32, Index, Value, where
from startile.kernels.cpu.arrays import Array, vector_lanes
from startile.kernels.cpu.formats import FORMATS

PAIRS = FORMATS["pairs"]
_HIGH_HALF = -(1 << 16)


def pair_count(length: Index) -> Index:
    """How many pairs a summed axis of this length takes, with its padding."""
    unit = ir.target().pairs
    assert unit is not None
    return (length + 2 * unit.depth - 1) // (2 * unit.depth) * unit.depth


def along_rows(matrix: Array) -> Array:
    """A bfloat16 matrix with contiguous and padded rows, as pairs of neighbours in each row."""
    shape = matrix.shape[0], pair_count(matrix.shape[1])
    return Array(matrix.data, shape, (matrix.strides[0], PAIRS.itemsize), PAIRS)


def split_scale(scale: Value) -> tuple[Value, Value]:
    """The scale as a power of two, by which bfloat16 queries are multiplied exactly, and a factor
    from 1 to 2 in magnitude for their products. So no product overflows unless its score does."""
    power = ir.cast("bitcast", _bits(scale) & 0x7F800000, F32)
    return power, where(power > 0.0, scale / power, 1.0)


def clear(matrix: Array, first_column: Index = 0) -> None:
    """Zero a workspace matrix's columns from one on."""
    for row in loop(0, matrix.shape[0]):
        for column in loop(first_column, matrix.shape[1]):
            matrix[row, column].store(ir.constant(0, matrix.format.stored))


@subroutine
def pair_rows(source: Array, pairs: Array) -> None:
    """Pair each even row of a bfloat16 matrix with the next. The rest of `pairs` gets zeros."""
    (rows, columns), lanes = source.shape, vector_lanes(source)
    whole = columns // lanes * lanes
    for j in loop(0, pairs.shape[0]):
        for start, stop, width in ((0, whole, lanes), (whole, columns, 1)):
            for d in loop(start, stop, width):
                both = []
                for row in (2 * j, 2 * j + 1):
                    x = ir.Variable(ir.constant(0.0, ir.vector(F32, width)))
                    with when(row < rows):
                        x.set(source[row, d].load(width))
                    both.append(where(abs(x) < math.inf, x, 0.0))
                pairs[j, d].store(_pair(*both))


@subroutine
def pair_weights(
    weights: Array,
    skipped: Value,
    pairs: Array,
    rest: Array | None = None,
    factor: Value | None = None,
) -> None:
    """Round a block's rows and pair them, after `skipped` rows of zeros, which is 0 or 1. The rest
    of `pairs` gets zeros. With `rest`, what the rounding took off is paired there. With a
    `factor`, the rows are multiplied by it first.

    Rounding may lose a NaN. `rest` keeps it, and so does the sum of a forward pass's weights.
    """
    count = ir.value(weights.shape[0])

    def at_edge(j: Value) -> Value:
        inside = (j >= 0) & (j < count)
        return where(inside, weights[where(inside, j, 0)].load(), 0.0)

    def pair(start: Index, stop: Index, load: Callable[[Value], Value]) -> None:
        for j in loop(start, stop):
            first, second = load(2 * j - skipped), load(2 * j + 1 - skipped)
            if factor is not None:
                first, second = first * factor, second * factor
            near = _rounded(first), _rounded(second)
            pairs[j].store(_pair(*near))
            if rest is not None:
                rest[j].store(_pair(first - near[0], second - near[1]))

    whole = (skipped + count) // 2
    pair(0, skipped, at_edge)
    pair(skipped, whole, lambda j: weights[j].load())
    pair(ir.maximum(whole, skipped), pairs.shape[0], at_edge)


def _rounded(x: Value) -> Value:
    """To the nearest bfloat16, with ties away from zero, which takes half the instructions."""
    return ir.cast("bitcast", (_bits(x) + 0x8000) & _HIGH_HALF, F32)


def _pair(first: Value, second: Value) -> Value:
    """The pair that is made of the high halves of two float32 numbers."""
    return _bits(first) >> 16 | _bits(second) & _HIGH_HALF


def _bits(x: Value) -> Value:
    return ir.cast("bitcast", x, I32)
