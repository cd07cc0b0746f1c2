"""Attention's options on one block: `tile.Visibility` and `scoring`, as vector code.

Each option is a branch around a pass over the block, taken when the kernel runs. So one compiled
kernel serves every combination, and an option that is not given costs a comparison a block.

A block's row 0 is its span's first key.
"""

import math

from startile.kernels import scoring
from startile.kernels.codegen import ir
from startile.kernels.codegen.control import either, loop, when, while_
from startile.kernels.codegen.ir import Value, Variable, maximum, minimum, where
from startile.kernels.cpu import exponential
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Rows, load_block
from startile.kernels.cpu.sweep import length, seen_by_all, seen_by_any, within
from startile.kernels.cpu.workspace import Workspace
from startile.kernels.scoring import Scoring
from startile.kernels.tile import OPEN, Origin, Visibility


def hide(visible: Visibility, block: Array, rows: Rows, span: slice, mark: float) -> None:
    """Put `mark` wherever a lane does not see a key."""
    clear = within(seen_by_all(visible, rows, span), span)
    with when(length(clear) < length(span)):
        start, stop = limits = [Variable(_word(ir.lane_numbers(rows.lanes))) for _ in range(2)]
        for is_band in either(visible.segment.equals(OPEN)):  # Division goes lane by lane.
            known = visible._replace(segment=OPEN) if is_band else visible
            for limit, key in zip(limits, known.span(rows.lane_queries, ir), strict=True):
                limit.set(_word(minimum(maximum(key, span.start), span.stop) - span.start))
        for edge in (slice(0, clear.start), slice(clear.stop, length(span))):
            for j in loop(edge.start, edge.stop):
                block[j].store(
                    where((_word(j) >= start) & (_word(j) < stop), block[j].load(), mark)
                )


def drop(block: Array, rows: Rows, span: slice, seed: Array, rate: Value, origin: Origin) -> None:
    """Apply dropout to a block of weights, or of their gradients."""
    with when(seed.given):
        stream = scoring.stream(
            (_word(seed[0].load()), _word(seed[0].load() >> 32)),
            _word(rows.batch + origin.batch),
            _word(rows.lane_heads + origin.head),
            _word(scoring.query_index(origin, rows.lane_queries)),
        )
        threshold = ir.cast("fptosi", rate * float(scoring.DRAWS), ir.I32)
        boost = ir.cast("fptrunc", ir.constant(1.0, ir.F64) / (1.0 - rate), block.format.stored)
        boosts = ir.broadcast(boost, rows.lanes)
        for j in loop(0, length(span)):
            kept = scoring.keeps(
                stream, _word(scoring.key_index(origin, span.start + j)), threshold
            )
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
                score, derivative = scoring.capped(scores[j].load(), self._softcap, exponential)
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
        """Add ALiBi's term, computed in float64, which holds any index exactly."""
        load_block(rows.of(self._slopes), self._spare)
        slope = ir.cast("fpext", self._spare[0].load(), ir.F64)
        position = ir.cast("sitofp", scoring.position(self._origin, rows.lane_queries), ir.F64)
        for j in loop(0, scores.shape[0]):
            key = ir.cast("sitofp", scoring.key_index(self._origin, span.start + j), ir.F64)
            term = ir.cast("fptrunc", scoring.alibi(slope, position, key), scores.format.stored)
            scores[j].store(scores[j].load() + term)


def _word(x: Value) -> Value:
    return ir.cast("trunc", x, ir.I32)


def _add_or_hide(block: Array, addend: Array) -> None:
    for j in loop(0, block.shape[0]):
        term = addend[j].load()
        block[j].store(where(term.equals(-math.inf), term, block[j].load() + term))
