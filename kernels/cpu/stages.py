"""The softmax on one block, and the states that it leaves. Every kernel calls these."""

import functools
import math
import operator
from collections.abc import Callable

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import UNROLL, either, loop, spans, unrolled
from startile.kernels.codegen.ir import Value, Variable, fma, maximum, where
from startile.kernels.codegen.target import SSE2
from startile.kernels.cpu.arrays import Array, vector_lanes
from startile.kernels.cpu.exponential import exp, log
from startile.kernels.tile import CARRY, FINAL_MAX, FINAL_SUM, LSE, MAX, RESCALE, SUM

SPARE_ROWS = 4
"""How many writable rows must follow a block of scores whose rows are shorter than a vector."""

_SUM_LENGTH = 16
"""Weights are summed in subtotals this long, which are added with compensation. A plain sum would
round away the many small weights that follow one dominant key, as language models have."""


def weigh(
    scores: Array, stats: Array, marked: Value, each_row: Callable[[], None] = lambda: None
) -> None:
    """One step of the online softmax: scores become exp(score - MAX), and `stats` moves on.

    Unless `marked`, a hidden key's weight is a plain zero. `each_row` generates other work to be
    spread over the exponentials.
    """
    previous = stats[MAX].load()
    lanes, scores = previous.type.count, _filling_vectors(scores)
    copies = scores.shape[1] // lanes
    maxima = [Variable(ir.join([previous] * copies)) for _ in range(UNROLL)]
    for j, copy in unrolled(scores.shape[0]):
        maxima[copy].set(maximum(scores[j].load(), maxima[copy]))
    largest = functools.reduce(maximum, [x for one in maxima for x in ir.split(one, lanes)])

    origin = _origin(largest)
    rescale, origins = exp(previous - origin), ir.join([origin] * copies)
    total, carry = (Variable(stats[row].load() * rescale) for row in (SUM, CARRY))
    for span in spans(0, scores.shape[0], _SUM_LENGTH):
        subtotals = Variable(ir.join([carry, *[ir.constant(0.0, carry.type)] * (copies - 1)]))
        for marking in either(marked):
            for j in loop(span.start, span.stop):
                score = scores[j].load()
                weight = exp(score - origins)
                scores[j].store(where(score.equals(-math.inf), -0.0, weight) if marking else weight)
                subtotals.set(subtotals + weight)
                each_row()
        subtotal = functools.reduce(operator.add, ir.split(subtotals, lanes))
        rounded = total + subtotal
        carry.set(subtotal - (rounded - total))
        total.set(rounded)

    for row, value in ((MAX, largest), (SUM, total), (CARRY, carry), (RESCALE, rescale)):
        stats[row].store(value)


def clear(stats: Array) -> None:
    """Set the statistics to those of rows that have seen no key."""
    stats.fill(0.0)
    stats[MAX].fill(-math.inf)


def from_lse(stats: Array) -> None:
    """Make the statistics of rows whose output is already divided, from the lse in MAX's place."""
    lse = stats[MAX].load()
    stats[SUM].store(where(lse.equals(-math.inf), 0.0, where(ir.is_nan(lse), lse, 1.0)))


def join(partial: Array, stats: Array, other_partial: Array, other_stats: Array) -> None:
    """Add the state of another split of keys to (partial, stats)."""
    empty = other_stats[SUM].load().equals(0.0)
    ours, theirs = (
        where(one[SUM].load().equals(0.0), -math.inf, one[MAX].load())
        for one in (stats, other_stats)
    )
    largest = maximum(ours, theirs)
    keep, take = exp(ours - _origin(largest)), exp(theirs - _origin(largest))
    stats[MAX].store(largest)
    stats[SUM].store(fma(stats[SUM].load(), keep, other_stats[SUM].load() * take))
    for d in loop(0, partial.shape[0]):
        taken = where(empty, 0.0, other_partial[d].load() * take)
        partial[d].store(fma(partial[d].load(), keep, taken))


def finish(partial: Array, stats: Array) -> None:
    """Divide the partial output by SUM, and turn `stats` into those of a finished row."""
    divisor = divisor_for(stats[SUM].load())
    for d in loop(0, partial.shape[0]):
        partial[d].store(divide(partial[d].load(), divisor))
    finish_stats(stats)


def divisor_for(total: Value) -> Value:
    """What to divide a partial output by. A row that has seen no key stays zero."""
    return where(total.equals(0.0), 1.0, total)


def finish_stats(stats: Array) -> None:
    largest, total = stats[MAX].load(), stats[SUM].load()
    for row, value in ((LSE, largest + log(total)), (FINAL_MAX, largest), (FINAL_SUM, total)):
        stats[row].store(value)


def _filling_vectors(scores: Array) -> Array:
    """A block whose rows are shorter than a vector, as longer rows, padded with hidden keys."""
    (rows, lanes), whole = scores.shape, vector_lanes(scores)
    assert isinstance(lanes, int)
    if lanes >= whole:
        return scores
    scores[rows].store(ir.constant(-math.inf, scores.load(whole).type))
    strides = whole * scores.format.itemsize, scores.format.itemsize
    return Array(scores.data, ((rows * lanes + whole - 1) // whole, whole), strides, scores.format)


def divide(x: Value, divisor: Value) -> Value:
    """x / divisor, for a divisor that a loop repeats. Correcting x * (1 / divisor) by its exact
    remainder is as accurate as dividing, and much quicker, but needs a multiply-add that rounds
    once."""
    if ir.target().unit == SSE2:
        return x / divisor
    inverse = ir.constant(1.0, divisor.type) / divisor
    rough = x * inverse
    corrected = fma(fma(-rough, divisor, x), inverse, rough)
    return where(ir.is_nan(corrected), rough, corrected)


def _origin(largest: Value) -> Value:
    """What to subtract from scores: their maximum, unless -inf - -inf would make a NaN."""
    return where(largest.equals(-math.inf), 0.0, largest)
