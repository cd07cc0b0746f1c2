"""The two products of attention, with a full block of queries along the lanes.

Keys and values are read by scalar broadcast, a block at a time: where they lie if their rows adjoin
and need no widening, and else from a copy. With a pair unit the operands are bfloat16, laid out as
`paired.py` says.
"""

from dataclasses import replace

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import either, loop, when
from startile.kernels.codegen.ir import Index, Operand, Value, Variable, where
from startile.kernels.codegen.target import AMX
from startile.kernels.cpu import paired, stages
from startile.kernels.cpu.arrays import Array, copy
from startile.kernels.cpu.blocks import Blocking, load_block, scale_block, store_block
from startile.kernels.cpu.keys import Keys, no_table
from startile.kernels.cpu.lookahead import Lookahead
from startile.kernels.cpu.paired import (
    PAIRS,
    along_rows,
    pair_count,
    pair_rows,
    pair_weights,
)
from startile.kernels.cpu.products import SharedKeys, all_finite, multiply, multiply_visible, padded
from startile.kernels.cpu.sweep import Sweep, length
from startile.kernels.cpu.workspace import Workspace, workspace
from startile.kernels.scoring import Scoring
from startile.kernels.tile import Origin, Paging, Purpose

KEY_BLOCK = 192
"""Keys that are used together. Their scores for one block of queries stay in L1."""
SAMPLE_ROWS = 41


class Fetched:
    """The rows of K or V for one span of keys. Row 0 is the span's first key."""

    def __init__(self, space: Workspace, keys: Keys, source: Array, ahead: Lookahead) -> None:
        self._keys, self._source, self.ahead = keys, source, ahead
        self.size, itemsize = source.shape[3], space.factors.itemsize
        self._copies = factor_rows(space, KEY_BLOCK, self.size)
        dense = source.contiguous(3) & ir.value(source.strides[2]).equals(self.size * itemsize)
        self._in_place = dense & ~keys.paged & (source.format is space.factors)
        if space.pairs:
            self._in_place &= ir.value(self.size & 1).equals(0) & (not space.pairs.spare_rows)
        self._first = Variable(self._copies.data)
        stride = where(self._in_place, source.strides[2], self._copies.strides[0])
        self.rows = replace(self._copies, data=self._first, strides=(stride, itemsize))
        self.finite = Variable(ir.FALSE)
        """Whether they are known to hold no NaN or infinity."""

    def fetch(self, sweep: Sweep, span: slice) -> None:
        """Make `rows` hold the span, and list the sweep's next span for prefetching."""
        panel = sweep.panel
        for in_place in either(self._in_place):
            if in_place:
                self._first.set(self._keys.address(self._source, panel, span.start))
            else:
                self._keys.read(self._source, panel, span, self._copies)
        self._keys.expect(self._source, *sweep.after(span), self.ahead)


def factor_rows(space: Workspace, rows: Index, size: Index, multiple: int = 1) -> Array:
    """A matrix for a product's operand. Its rows are padded with zeros as a pair unit needs, and
    to a `multiple`."""
    if space.pairs is None:
        return space.array(rows, size)
    width = padded(2 * pair_count(size), multiple)
    matrix = space.array(rows + space.pairs.spare_rows, width, format_=space.factors)
    paired.clear(matrix[:rows], size)
    return matrix[:rows, :size]


class Scorer:
    """Holds a panel of one matrix's rows, and multiplies them by the rows of K or V."""

    def __init__(
        self, space: Workspace, blocks: Index, fetched: Fetched, scale: Value | None
    ) -> None:
        self._fetched, self._scale, self._is_paired = fetched, scale, space.pairs is not None
        self.size, self._lanes = fetched.size, space.lanes
        self.gain = None
        """What the products must still be multiplied by."""
        if self._is_paired and scale is not None:
            self._scale, self.gain = paired.split_scale(scale)
        if not self._is_paired:
            self.blocks = space.array(blocks, fetched.size, space.lanes)
            return
        self.blocks = space.array(blocks, pair_count(fetched.size), space.lanes, format_=PAIRS)
        self.rows = factor_rows(space, blocks * space.lanes, fetched.size, space.lanes)
        """The same rows, one after another."""

    def load(self, n: Value, matrix: Array) -> None:
        if not self._is_paired:
            load_block(matrix, self.blocks[n])
            if self._scale is not None:
                scale_block(self.blocks[n], self._scale)
            return
        lanes = self._lanes
        rows = self.rows[n * lanes :][:lanes]
        copy(matrix, rows)
        paired.clear(rows[matrix.shape[0] :])
        if self._scale is not None:
            for i in loop(0, matrix.shape[0]):
                for d in loop(0, self.size, lanes):
                    rows[i, d].store(rows[i, d].load(lanes) * self._scale)
        copy(along_rows(rows).T, self.blocks[n])

    def score(self, n: Value, keys: slice, scores: Array, shared: SharedKeys | None = None) -> None:
        """The caller must hide the scores that no query sees, since some are left out."""
        shared = shared and replace(shared, keys_are_rows=True)
        rows = self._fetched.rows[keys]
        rows = along_rows(rows) if self._is_paired else rows
        multiply(rows, self.blocks[n], scores, None, self._fetched.ahead, self.gain, shared)


class Accumulator:
    """Holds a panel of sums of the rows of V or K, and adds weighted rows to them."""

    def __init__(
        self,
        space: Workspace,
        blocking: Blocking,
        fetched: Fetched,
        takes_rest: Value,
        dropout: Value | None = None,
    ) -> None:
        """If it `takes_rest`, a pair unit adds a second product, with what rounding took off the
        weights, which then have 16 bits. Both passes need that, or dq would gain the keys' mean.

        A row's only weight must stay exactly 1, for its dS to be zero. So the factor by which
        `dropout` raised the weights is moved from them to the product.
        """
        self._fetched, self._unit, self._takes_rest = fetched, space.pairs, takes_rest
        self._kept = self._boost = None
        if dropout is not None:
            self._kept = space.number(1.0 - dropout)
            self._boost = space.number(ir.constant(1.0, ir.F64) / (1.0 - dropout))
        self.blocks = space.array(blocking.most_blocks, fetched.size, blocking.lanes)
        if unit := space.pairs:
            most = KEY_BLOCK // 2 + unit.depth
            self._weights = space.array(2, most, blocking.lanes, format_=PAIRS)
            self._pairs = space.array(most, fetched.size, format_=PAIRS)
            self._columns = self._pairs.T
            if unit == AMX:
                self._columns = space.array(fetched.size + unit.spare_rows, most, format_=PAIRS)

    def prepare(self, span: slice) -> None:
        """Note whether the fetched span is finite, and pair its rows for a pair unit."""
        rows = self._fetched.rows[: length(span)]
        self._fetched.finite.set(all_finite(rows))
        if self._unit:  # A product that starts at a later key may run on for one more step.
            pair_rows(rows, pairs := self._pairs[: (length(span) + 1) // 2 + self._unit.depth - 1])
            if self._unit == AMX:
                copy(pairs.T, self._columns)

    def add(
        self,
        n: Value,
        keys: slice,
        weights: Array,
        keep: Operand,
        shared: SharedKeys,
        marks: Array | None = None,
    ) -> None:
        """sums = keep * sums + weights . rows. The hidden keys are told by `marks` or `weights`."""
        rows, sums = self._fetched.rows[keys].T, self.blocks[n]
        if self._unit:
            self._add_pairs(keys, weights, sums, keep, shared)
            keep = 1.0
        for finite in either(self._fetched.finite):
            if not finite:
                multiply_visible(rows, weights, sums, keep, marks or weights, per_lane=True)
            elif not self._unit:
                multiply(rows, weights, sums, keep, self._fetched.ahead, None, shared)

    def _add_pairs(
        self, keys: slice, weights: Array, sums: Array, keep: Operand, shared: SharedKeys
    ) -> None:
        skipped, ahead = keys.start & 1, self._fetched.ahead
        near, rest = (self._weights[n, : pair_count(skipped + length(keys))] for n in range(2))
        columns = self._columns[:, keys.start // 2 :]
        shared = SharedKeys((skipped + shared.start) // 2, (skipped + shared.stop + 1) // 2)
        for takes_rest in either(self._takes_rest):
            if takes_rest:
                pair_weights(weights, skipped, near, rest, self._kept)
            else:
                pair_weights(weights, skipped, near)
        gain = None if self._boost is None else where(self._takes_rest, self._boost, 1.0)
        multiply(columns, near, sums, keep, ahead, gain, shared)
        with when(self._takes_rest):
            multiply(columns, rest, sums, 1.0, ahead, gain, shared)


def sample_product(left: Array, right: Array, out: Array) -> None:
    """left right^T as scores are made, for a self-check. `right` has a few rows."""
    with workspace(out) as space:
        keys = Keys(no_table(out), Origin(), Paging())
        never_in_place = Array(left.data, (1, 1, *left.shape), (0, 0, 0, 0), left.format)
        fetched = Fetched(space, keys, never_in_place, Lookahead.of(space))
        scorer, scores = Scorer(space, 1, fetched, None), space.array(SAMPLE_ROWS, space.lanes)
        copy(left, fetched.rows)
        scorer.load(first := ir.constant(0), right)
        scorer.score(first, slice(0, SAMPLE_ROWS), scores)
        copy(scores[:, : right.shape[0]], out)


class Products:
    """Both products, as a fused kernel uses them. Block `n` of the panel has `count` queries."""

    def __init__(
        self,
        space: Workspace,
        blocking: Blocking,
        keys: Keys,
        k: Array,
        v: Array,
        scoring: Scoring,
        purpose: Purpose,
    ) -> None:
        self._ahead = Lookahead.of(space)
        self._k, self._v = (Fetched(space, keys, source, self._ahead) for source in (k, v))
        self._scorer = Scorer(space, blocking.most_blocks, self._k, space.number(scoring.scale))
        self._sums = Accumulator(
            space, blocking, self._v, purpose.for_backward > 0, scoring.dropout
        )

    @staticmethod
    def block_shape(space: Workspace, k: Array) -> tuple[int, int]:
        return KEY_BLOCK, space.lanes

    @property
    def needs_marks(self) -> Value:
        """Whether `add` must be able to tell hidden keys from their weights."""
        return ~self._v.finite

    def expect(self, matrix: Array) -> None:
        self._ahead.expect(matrix)

    def start(self, n: Value, queries: Array) -> None:
        self._scorer.load(n, queries)
        self._sums.blocks[n].fill(0.0)

    def fetch(self, sweep: Sweep, span: slice) -> None:
        self._ahead.clear()
        self._k.fetch(sweep, span)
        self._v.fetch(sweep, span)
        self._sums.prepare(span)

    def score(self, n: Value, count: Value, keys: slice, shared: SharedKeys, scores: Array) -> None:
        self._scorer.score(n, keys, scores, shared)

    def add(
        self,
        n: Value,
        count: Value,
        keys: slice,
        shared: SharedKeys,
        weights: Array,
        rescale: Array,
    ) -> None:
        self._sums.add(n, keys, weights, rescale.load(), shared)

    def finish(self, n: Value, count: Value, stats: Array) -> None:
        """Divide a block's sums by those of its weights, and finish its `stats`."""
        stages.finish(self._sums.blocks[n], stats)

    def store(self, n: Value, out: Array) -> None:
        """Write a block's sums to a matrix of (queries, value size)."""
        store_block(self._sums.blocks[n], out)
