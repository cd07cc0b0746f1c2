"""Attention's options on one block: `tile.Visibility` and `scoring`, as vector code.

Each option is a branch around a pass over the block, taken when the kernel runs. So one compiled
kernel serves every combination, and an option that is not given costs a comparison a block.

Spans of keys are slices, counted from the tile's first key. A block's row 0 is its span's first
key.
"""

import math
from collections.abc import Iterator
from types import SimpleNamespace

from startile.kernels import scoring
from startile.kernels.cpu import ir
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Panel, Rows, load_block
from startile.kernels.cpu.control import either, loop, when, while_
from startile.kernels.cpu.exponential import tanh
from startile.kernels.cpu.ir import Index, Value, Variable, maximum, minimum, where
from startile.kernels.cpu.workspace import Workspace
from startile.kernels.scoring import Scoring
from startile.kernels.tile import OPEN, Origin, Visibility

_XP = SimpleNamespace(minimum=minimum, maximum=maximum, tanh=tanh)


def length(span: slice) -> Value:
    count: Value = span.stop - span.start
    return count


def within(span: slice, outer: slice) -> slice:
    """`span`, counted from the start of `outer`."""
    return slice(span.start - outer.start, span.stop - outer.start)


class Sweep:
    """The keys that some block of a panel sees, in spans of `most`. Keys or none, there is a first
    span, and each block of the panel begins in one span and ends in one."""

    def __init__(self, visible: Visibility, panel: Panel, most: int) -> None:
        self._visible, self.panel, self._most = visible, panel, most
        start = minimum(visible.span(panel[0].query, _XP)[0], visible.keys)
        stop = visible.span(panel[panel.count - 1].last_query, _XP)[1]
        self._keys = slice(start, maximum(start, stop))

    def __iter__(self) -> Iterator[slice]:
        start, stop = self._keys.start, self._keys.stop
        return map(self._span, loop(start, maximum(stop, start + 1), self._most))

    def after(self, span: slice) -> tuple[Panel, slice]:
        """What is fetched next, for this panel or another."""
        goes_on = span.stop < self._keys.stop
        panel = self.panel.following(where(goes_on, 0, 1))
        sweep = Sweep(self._visible, panel, self._most)
        return panel, sweep._span(where(goes_on, span.stop, sweep._keys.start))

    def ends(self, rows: Rows, span: slice) -> tuple[Value, Value]:
        """Whether the block begins in this span, and whether it ends there."""
        seen = seen_by_any(self._visible, rows, self._keys)
        last = maximum(seen.stop - 1, self._keys.start)
        first, limit = minimum(seen.start, last), span.start + self._most
        return (span.start <= first) & (first < limit), (span.start <= last) & (last < limit)

    def _span(self, start: Value) -> slice:
        return slice(start, minimum(start + self._most, self._keys.stop))


def seen_by_any(visible: Visibility, rows: Rows, span: slice) -> slice:
    start, stop = visible.span(rows.query, _XP)[0], visible.span(rows.last_query, _XP)[1]
    return _clip(start, stop, span)


def seen_by_all(visible: Visibility, rows: Rows, span: slice) -> slice:
    start, stop = visible.span(rows.last_query, _XP)[0], visible.span(rows.query, _XP)[1]
    return _clip(start, stop, span)


def hide(visible: Visibility, block: Array, rows: Rows, span: slice, mark: float) -> None:
    """Put `mark` wherever a lane does not see a key."""
    clear = within(seen_by_all(visible, rows, span), span)
    with when(length(clear) < length(span)):
        start, stop = limits = [Variable(ir.lane_numbers(rows.lanes)) for _ in range(2)]
        for is_band in either(visible.segment.equals(OPEN)):  # Division goes lane by lane.
            known = visible._replace(segment=OPEN) if is_band else visible
            for limit, key in zip(limits, known.span(rows.lane_queries, _XP), strict=True):
                limit.set(key - span.start)
        for edge in (slice(0, clear.start), slice(clear.stop, length(span))):
            for j in loop(edge.start, edge.stop):
                block[j].store(where((j >= start) & (j < stop), block[j].load(), mark))


def drop(block: Array, rows: Rows, span: slice, seed: Array, rate: Value, origin: Origin) -> None:
    """Dropout on weights, or on their gradients."""

    def word(x: Value) -> Value:
        return ir.cast("trunc", x, ir.I32)

    with when(seed.given):
        stream = scoring.stream(
            (word(seed[0].load()), word(seed[0].load() >> 32)),
            word(rows.batch + origin.batch),
            word(rows.lane_heads + origin.head),
            word(scoring.query_index(origin, rows.lane_queries)),
        )
        threshold = ir.cast("fptosi", rate * float(scoring.DRAWS), ir.I32)
        boost = ir.cast("fptrunc", ir.constant(1.0, ir.F64) / (1.0 - rate), block.format.stored)
        boosts = ir.broadcast(boost, rows.lanes)
        for j in loop(0, length(span)):
            kept = scoring.keeps(stream, word(scoring.key_index(origin, span.start + j)), threshold)
            block[j].store(block[j].load() * where(kept, boosts, 0.0))


class Changes:
    """All that happens to a block's scores between the product and the softmax."""

    def __init__(
        self,
        space: Workspace,
        block_shape: tuple[int, int],
        operands: tuple[Array, Array, Array],
        records: tuple[Visibility, Scoring, Origin],
    ) -> None:
        self._mask, self._bias, self._slopes = (array.broadcast() for array in operands)
        self._visible, options, self._origin = records
        self.has_softcap: Value = options.softcap > 0.0
        self._softcap = space.number(options.softcap)
        self._has_addend = self._mask.given | self._bias.given
        self._addend, self._spare = space.array(*block_shape), space.array(*block_shape)
        self._addend_start = Variable(ir.constant(0))

    def narrow(self, rows: Rows, span: slice) -> slice:
        """The part of `span` worth computing: from the first key that some lane sees to the last.

        Call this before `apply`, for which it loads the mask and the bias as one addend.
        """
        span = seen_by_any(self._visible, rows, span)
        start, stop = Variable(span.start), Variable(span.stop)
        with when(self._has_addend & (start < stop)):
            self._addend_start.set(start)
            self._load_addend(rows, span)
            real = ir.lane_numbers(rows.lanes) < rows.count

            def is_dark(key: Value) -> Value:
                row = self._addend[minimum(maximum(key, span.start), span.stop - 1) - span.start]
                return ~ir.any_lane(real & ~row.load().equals(-math.inf))

            for _ in while_(lambda: (start < stop) & is_dark(start)):
                start.set(start + 1)
            for _ in while_(lambda: (start < stop) & is_dark(stop - 1)):
                stop.set(stop - 1)
        return slice(Value(start.llvm), Value(stop.llvm))

    def apply(
        self, scores: Array, rows: Rows, span: slice, cap_derivative: Array | None = None
    ) -> None:
        with when(self.has_softcap):
            for j in loop(0, scores.shape[0]):
                score, derivative = scoring.capped(scores[j].load(), self._softcap, _XP)
                scores[j].store(score)
                if cap_derivative is not None:
                    cap_derivative[j].store(derivative)
        with when(self._slopes.given):
            self._add_alibi(scores, rows, span)
        with when(self._has_addend):
            _add_or_hide(scores, self._addend[span.start - self._addend_start :])
        hide(self._visible, scores, rows, span, -math.inf)

    def _load_addend(self, rows: Rows, span: slice) -> None:
        addend = self._addend[: length(span)]
        for has_bias in either(self._bias.given):
            load_block(rows.of(self._bias if has_bias else self._mask)[:, span], addend)
        with when(self._bias.given & self._mask.given):
            load_block(rows.of(self._mask)[:, span], self._spare)
            _add_or_hide(addend, self._spare)

    def _add_alibi(self, scores: Array, rows: Rows, span: slice) -> None:
        """In float64, which holds any index exactly."""
        load_block(rows.of(self._slopes), self._spare)
        slope = ir.cast("fpext", self._spare[0].load(), ir.F64)
        position = ir.cast("sitofp", scoring.position(self._origin, rows.lane_queries), ir.F64)
        for j in loop(0, scores.shape[0]):
            key = ir.cast("sitofp", scoring.key_index(self._origin, span.start + j), ir.F64)
            term = ir.cast("fptrunc", scoring.alibi(slope, position, key), scores.format.stored)
            scores[j].store(scores[j].load() + term)


def _add_or_hide(block: Array, addend: Array) -> None:
    for j in loop(0, block.shape[0]):
        term = addend[j].load()
        block[j].store(where(term.equals(-math.inf), term, block[j].load() + term))


def _clip(start: Index, stop: Index, span: slice) -> slice:
    start = minimum(maximum(start, span.start), span.stop)
    return slice(start, maximum(minimum(stop, span.stop), start))
