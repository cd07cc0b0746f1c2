"""The arithmetic of attention on one block. The fused and the staged kernels both call these.

Queries lie along the vector lanes: a *block* is a workspace matrix whose row is one wide vector,
with a lane for each query. Maximum, exponential and sum are then lane-wise, with no horizontal
reduction, and keys and values are read by scalar broadcast. Lanes never mix, so a query's result
does not depend on which queries share its block.

`diagonal` is as in `Visibility`: lane i sees key j when j <= i + diagonal. `look_ahead` says that
the block lies in a large tile, with the next one beside it.
"""

import math
from collections.abc import Iterator

from startile.kernels.cpu import ir
from startile.kernels.cpu.arrays import CACHE_LINE_BYTES, Array
from startile.kernels.cpu.exponential import exp
from startile.kernels.cpu.ir import Index, Value, Variable, fma, loop, maximum, minimum, where
from startile.kernels.tile import CARRY, MAX, RESCALE, SUM

_UNROLL = 4
_SUM_LENGTH = 16
"""Weights are summed in subtotals this long, which are added with compensation. A plain sum would
round away the many small weights that follow one dominant key, as language models have."""


def score(queries: Array, keys: Array, scores: Array) -> None:
    """scores[j] = sum over d of keys[j, d] * queries[d]."""
    for j, height in _row_panels(scores.shape[0]):
        sums = _zeros(height, scores)
        _multiply_add(sums, keys[j:], queries, queries.shape[0])
        for r, total in enumerate(sums):
            scores[j + r].store(total)


def weigh(scores: Array, stats: Array, diagonal: Value, look_ahead: bool = False) -> None:
    """One step of the online softmax: scores become exp(score - MAX), and `stats` moves on."""
    for j in loop(_seen_by_all(scores, diagonal), scores.shape[0]):
        scores[j].store(where(_sees(scores, j, diagonal), scores[j].load(), -math.inf))

    previous = stats[MAX].load()
    maxima = [Variable(previous) for _ in range(_UNROLL)]
    for j, copy in _unrolled(scores.shape[0]):
        maxima[copy].set(maximum(scores[j].load(), maxima[copy]))
    largest = maximum(maximum(*maxima[:2]), maximum(*maxima[2:]))

    origin = _origin(largest)
    rescale = exp(previous - origin)
    total, carry = (Variable(stats[row].load() * rescale) for row in (SUM, CARRY))
    for first in loop(0, scores.shape[0], _SUM_LENGTH):
        subtotal = Variable(carry)
        for j in loop(first, minimum(first + _SUM_LENGTH, scores.shape[0])):
            weight = exp(scores[j].load() - origin)
            scores[j].store(weight)
            subtotal.set(subtotal + weight)
            if look_ahead:
                _prefetch_next_block(scores, j)
        rounded = total + subtotal
        carry.set(subtotal - (rounded - total))
        total.set(rounded)

    for row, value in ((MAX, largest), (SUM, total), (CARRY, carry), (RESCALE, rescale)):
        stats[row].store(value)


def accumulate(
    weights: Array,
    values: Array,
    partial: Array,
    rescale: ir.Operand,
    diagonal: Value,
    look_ahead: bool = False,
) -> None:
    """partial[d] = rescale * partial[d] + sum over visible j of values[j, d] * weights[j].

    Each call sums from zero, so rounding error grows with the number of blocks, not of keys.
    """
    unmasked = _seen_by_all(weights, diagonal)
    keys_per_row = (weights.shape[0] + partial.shape[0]) // maximum(partial.shape[0], 1)
    for d, height in _row_panels(partial.shape[0]):
        if look_ahead:  # A share for each panel, so that the misses overlap the arithmetic.
            for j in loop(d * keys_per_row, minimum((d + height) * keys_per_row, weights.shape[0])):
                _prefetch_next_block(weights, j)
        sums = _zeros(height, weights)
        _multiply_add(sums, values.T[d:], weights, unmasked)
        # Zero times NaN is NaN, so a hidden key needs both its weight and its value zeroed.
        for j in loop(unmasked, weights.shape[0]):
            sees = _sees(weights, j, diagonal)
            weight = where(sees, weights[j].load(), 0.0)
            for r, total in enumerate(sums):
                value = ir.broadcast(values[j, d + r].load(), weight.type.count)
                total.set(fma(where(sees, value, 0.0), weight, total))
        for r, total in enumerate(sums):
            partial[d + r].store(fma(partial[d + r].load(), rescale, total))


def clear(stats: Array) -> None:
    """The statistics of a row that has seen no key."""
    stats.fill(0.0)
    stats[MAX].fill(-math.inf)


def join(partial: Array, stats: Array, other_partial: Array, other_stats: Array) -> None:
    """Add the state of another run of keys to (partial, stats)."""
    ours, theirs = stats[MAX].load(), other_stats[MAX].load()
    largest = maximum(ours, theirs)
    keep, take = exp(ours - _origin(largest)), exp(theirs - _origin(largest))
    stats[MAX].store(largest)
    stats[SUM].store(fma(stats[SUM].load(), keep, other_stats[SUM].load() * take))
    for d in loop(0, partial.shape[0]):
        partial[d].store(fma(partial[d].load(), keep, other_partial[d].load() * take))


def normalise(partial: Array, stats: Array) -> None:
    """Divide the partial output by SUM. The lse takes the place of MAX, in the first row."""
    total = stats[SUM].load()
    divisor = where(total.equals(0.0), 1.0, total)
    for d in loop(0, partial.shape[0]):
        partial[d].store(partial[d].load() / divisor)
    stats[MAX].store(stats[MAX].load() + ir.log(total))


def _multiply_add(sums: list[Variable], scalars: Array, block: Array, depth: Index) -> None:
    """The micro-kernel of both products: sums[r] += scalars[r, k] * block[k], for k < depth."""
    for k, _ in _unrolled(depth):
        row = block[k].load()
        for r, total in enumerate(sums):
            total.set(fma(scalars[r, k].load(), row, total))


def _row_panels(rows: Index) -> Iterator[tuple[Value, int]]:
    """Cover `rows` with (first row, height): as tall as the registers allow, then four, then one.

    Four rows still hide the latency of a multiply-add, so 128 is cut as 20 x 6 + 2 x 4 rather than
    leaving two single rows.
    """
    tall = ir.target().unit.rows
    tall_rows = rows // tall * tall
    if tall % 4:
        spare_pair = ir.constant(2).equals((rows - tall_rows) & 2) & (tall_rows >= tall)
        tall_rows = where(spare_pair, tall_rows - tall, tall_rows)
    single_rows = rows - (rows - tall_rows) % 4
    fours = [(tall_rows, single_rows, 4)] if tall > 4 else []
    for start, stop, height in ((0, tall_rows, tall), *fours, (single_rows, rows, 1)):
        for first in loop(start, stop, height):
            yield first, height


def _unrolled(count: Index) -> Iterator[tuple[Value, int]]:
    """`loop(0, count)` with several copies of the body a trip. Yields (index, which copy)."""
    whole = count // _UNROLL * _UNROLL
    for first in loop(0, whole, _UNROLL):
        for copy in range(_UNROLL):
            yield first + copy, copy
    for index in loop(whole, count):
        yield index, 0


def _prefetch_next_block(block: Array, row: Value) -> None:
    lanes = block.shape[1]
    assert isinstance(lanes, int)
    for lane in range(lanes, 2 * lanes, CACHE_LINE_BYTES // block.format.itemsize):
        ir.prefetch(block[row, lane].data)


def _zeros(count: int, block: Array) -> list[Variable]:
    return [Variable(ir.constant(0.0, block[0].load().type)) for _ in range(count)]


def _origin(largest: Value) -> Value:
    """What to subtract from scores: their maximum, unless -inf - -inf would make a NaN."""
    return where(largest.equals(-math.inf), 0.0, largest)


def _seen_by_all(block: Array, diagonal: Value) -> Value:
    return maximum(0, minimum(diagonal + 1, block.shape[0]))


def _sees(block: Array, key: Value, diagonal: Value) -> Value:
    row = block[0].load().type
    lane = ir.constant([float(i) for i in range(row.count)], row)
    return lane >= ir.cast("sitofp", key - diagonal, row.element)
