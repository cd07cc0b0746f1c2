"""Attention's options on one block: `tile.Visibility`, `scoring` and a program, as vector code.

Each option is a branch around a pass over the block, taken when the kernel runs. So one compiled
kernel serves every combination, and an option that is not given costs a comparison a block.

A block's row 0 is its span's first key.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from startile.kernels import scoring
from startile.kernels.abi import BAD_MASK, BAD_SCORE
from startile.kernels.codegen import ir
from startile.kernels.codegen.control import either, leave, loop, when, while_
from startile.kernels.codegen.ir import Value, Variable, maximum, minimum, where
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Panel, Rows, load_block
from startile.kernels.cpu.programs import hooks
from startile.kernels.cpu.programs.hooks import Hooks, Region
from startile.kernels.cpu.sweep import Sweep, length, seen_by_all, seen_by_any, within
from startile.kernels.cpu.workspace import Workspace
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
        operands: tuple[Array, Array],
        records: tuple[Visibility, Origin, Hooks],
    ) -> None:
        assert block_shape[0] <= hooks.MOST_KEYS
        self._mask, self._bias = (array.broadcast() for array in operands)
        self._visible, self._origin, self._hooks = records
        self._addend, self._spare, self._faults, self._saved = (
            space.array(*block_shape) for _ in range(4)
        )
        self._has_addend, self._addend_start = Variable(ir.FALSE), Variable(ir.constant(0))
        self._status = Variable(ir.constant(0, ir.I32))

    def finish(self) -> None:
        """Leave the kernel with a status, if its program had a fault at a score that is seen.
        Call this after the workspace has closed."""
        leave(self._status)

    def unhidden(self, part: Rows | Panel, span: slice) -> tuple[slice, Value]:
        """The part of `span` from the first key that a block table leaves to the last, and whether
        a program's mask has nothing to hide there."""
        found = ir.Words.on_stack(3)
        found[0], found[1], found[2] = 0, length(span), 1
        with when((self._hooks.find_keys > 0) & (length(span) > 0)):
            results = replace(self._spare, data=found.pointer(0))
            self._call(self._hooks.find_keys, part, span, results)
        return slice(span.start + found[0], span.start + found[1]), found[2] > 0

    def sweep(self, panel: Panel, most_keys: int) -> Sweep:
        keys = self.unhidden(panel, slice(0, self._visible.keys))[0]
        return Sweep(self._visible, panel, most_keys, keys)

    def has_keys(self, panel: Panel, span: slice) -> Value:
        """False if a block table hides the whole span from the panel."""
        return length(self.unhidden(panel, span)[0]) > 0

    def narrow(self, rows: Rows, span: slice) -> slice:
        """The part of `span` worth computing: from the first key that some lane sees to the last.

        Call this before `apply`, for which it loads the masks and the bias as one addend.
        """
        span, is_full = self.unhidden(rows, seen_by_any(self._visible, rows, span))
        start, stop = Variable(span.start), Variable(span.stop)
        self._has_addend.set(ir.FALSE)
        with when((self._mask.given | self._bias.given | ~is_full) & (start < stop)):
            self._addend_start.set(start)
            self._load_addend(rows, span, is_full)

            def is_dark(key: Value) -> Value:
                row = self._addend[minimum(maximum(key, span.start), span.stop - 1) - span.start]
                return ~_any_seen(row, rows)

            for _ in while_(lambda: (start < stop) & is_dark(start)):
                start.set(start + 1)
            for _ in while_(lambda: (start < stop) & is_dark(stop - 1)):
                stop.set(stop - 1)
        return slice(Value(start.llvm), Value(stop.llvm))

    def apply(self, scores: Array, rows: Rows, span: slice) -> None:
        with when(self._hooks.modify > 0):
            blocks = scores, self._faults, self._saved
            with when(self._call(self._hooks.modify, rows, span, *blocks)):
                self._look_into_faults(rows, span, BAD_SCORE)
        self._hide(scores, rows, span)

    def differentiate(self, ds: Array, weights: Array, rows: Rows, span: slice) -> None:
        """Turn the gradients of the scores that `apply` last made into those of its input."""
        with when(self._hooks.differentiate > 0):
            self._call(self._hooks.differentiate, rows, span, ds, self._saved, weights)

    def _hide(self, block: Array, rows: Rows, span: slice) -> None:
        with when(self._has_addend):
            _add_or_hide(block, self._addend[span.start - self._addend_start :])
        hide(self._visible, block, rows, span, -math.inf)

    def _load_addend(self, rows: Rows, span: slice, is_full: Value) -> None:
        addend = self._addend[: length(span)]

        def include(write: Callable[[Array], None]) -> None:
            write(replace(addend, data=where(self._has_addend, self._spare.data, addend.data)))
            with when(self._has_addend):
                _add_or_hide(addend, self._spare)
            self._has_addend.set(ir.TRUE)

        def evaluate_mask(block: Array) -> None:
            with when(self._call(self._hooks.mask, rows, span, block, self._faults)):
                self._look_into_faults(rows, span, BAD_MASK)

        for array in (self._bias, self._mask):
            with when(array.given):
                include(partial(load_block, rows.of(array)[:, span]))
        with when(~is_full):
            include(evaluate_mask)

    def _look_into_faults(self, rows: Rows, span: slice, status: int) -> None:
        """A fault counts only at a score that nothing else hides."""
        self._hide(faults := self._faults[: length(span)], rows, span)
        for j in loop(0, length(span)):
            self._status.set(where(_any_seen(faults[j], rows), status, self._status))

    def _call(self, function: Value, part: Rows | Panel, span: slice, *blocks: Array) -> Value:
        return hooks.call(function, self._hooks, Region.of(part, span, self._origin), blocks)


def _any_seen(row: Array, rows: Rows) -> Value:
    return ir.any_lane((ir.lane_numbers(rows.lanes) < rows.count) & ~row.load().equals(-math.inf))


def _word(x: Value) -> Value:
    return ir.cast("trunc", x, ir.I32)


def _add_or_hide(block: Array, addend: Array) -> None:
    for j in loop(0, block.shape[0]):
        term = addend[j].load()
        block[j].store(where(term.equals(-math.inf), term, block[j].load() + term))
