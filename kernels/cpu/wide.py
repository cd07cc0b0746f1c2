"""The two products of attention, with a full block of queries along the lanes.

Keys and values are read by scalar broadcast, a block at a time: where they lie if their rows adjoin
and need no widening, and else from a copy.
"""

from dataclasses import replace

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import either
from startile.kernels.codegen.ir import Operand, Value, Variable, where
from startile.kernels.cpu import stages
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Blocking, load_block, scale_block, store_block
from startile.kernels.cpu.keys import Keys
from startile.kernels.cpu.lookahead import Lookahead
from startile.kernels.cpu.products import all_finite, multiply, multiply_visible
from startile.kernels.cpu.sweep import Sweep, length
from startile.kernels.cpu.workspace import Workspace

KEY_BLOCK = 192
"""Keys that are used together. Their scores for one block of queries stay in L1."""


class Fetched:
    """The rows of K or V for one span of keys. Row 0 is the span's first key."""

    def __init__(self, space: Workspace, keys: Keys, source: Array, ahead: Lookahead) -> None:
        self._keys, self._source, self.ahead = keys, source, ahead
        self.size = source.shape[3]
        self._copies = space.array(KEY_BLOCK, self.size)
        itemsize = space.format.itemsize
        dense = source.contiguous(3) & ir.value(source.strides[2]).equals(self.size * itemsize)
        self._in_place = dense & ~keys.paged & (source.format is space.format)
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

    def check(self, span: slice) -> None:
        """Set `finite` for the span that has been fetched."""
        self.finite.set(all_finite(self.rows[: length(span)]))


class Scorer:
    """Holds a panel of one matrix's rows, and multiplies them by the rows of K or V."""

    def __init__(self, space: Workspace, blocking: Blocking, fetched: Fetched) -> None:
        self._fetched = fetched
        self.blocks = space.array(blocking.most_blocks, fetched.size, blocking.lanes)

    def load(self, n: Value, matrix: Array, scale: Value) -> None:
        load_block(matrix, self.blocks[n])
        scale_block(self.blocks[n], scale)

    def score(self, n: Value, keys: slice, scores: Array) -> None:
        multiply(self._fetched.rows[keys], self.blocks[n], scores, None, self._fetched.ahead)


class Accumulator:
    """Holds a panel of sums of the rows of V or K, and adds weighted rows to them."""

    def __init__(self, space: Workspace, blocking: Blocking, fetched: Fetched) -> None:
        self._fetched = fetched
        self.blocks = space.array(blocking.most_blocks, fetched.size, blocking.lanes)

    def add(
        self, n: Value, keys: slice, weights: Array, keep: Operand, marks: Array | None = None
    ) -> None:
        """sums = keep * sums + weights . rows. The hidden keys are told by `marks` or `weights`."""
        rows, sums = self._fetched.rows[keys].T, self.blocks[n]
        for finite in either(self._fetched.finite):
            if finite:
                multiply(rows, weights, sums, keep, self._fetched.ahead)
            else:
                multiply_visible(rows, weights, sums, keep, marks or weights, per_lane=True)


class Products:
    """Both products, as a fused kernel uses them. Block `n` of the panel has `count` queries."""

    def __init__(
        self, space: Workspace, blocking: Blocking, keys: Keys, k: Array, v: Array
    ) -> None:
        self._ahead = Lookahead.of(space)
        self._k, self._v = (Fetched(space, keys, source, self._ahead) for source in (k, v))
        self._scorer = Scorer(space, blocking, self._k)
        self._sums = Accumulator(space, blocking, self._v)

    @staticmethod
    def block_shape(space: Workspace) -> tuple[int, int]:
        return KEY_BLOCK, space.lanes

    @property
    def needs_marks(self) -> Value:
        """Whether `add` must be able to tell hidden keys from their weights."""
        return ~self._v.finite

    def expect(self, matrix: Array) -> None:
        self._ahead.expect(matrix)

    def start(self, n: Value, queries: Array, scale: Value) -> None:
        self._scorer.load(n, queries, scale)
        self._sums.blocks[n].fill(0.0)

    def fetch(self, sweep: Sweep, span: slice) -> None:
        self._ahead.clear()
        self._k.fetch(sweep, span)
        self._v.fetch(sweep, span)
        self._v.check(span)

    def score(self, n: Value, count: Value, keys: slice, scores: Array) -> None:
        self._scorer.score(n, keys, scores)

    def add(self, n: Value, count: Value, keys: slice, weights: Array, rescale: Array) -> None:
        self._sums.add(n, keys, weights, rescale.load())

    def finish(self, n: Value, count: Value, stats: Array) -> None:
        """Divide a block's sums by those of its weights, and finish its `stats`."""
        stages.finish(self._sums.blocks[n], stats)

    def store(self, n: Value, out: Array) -> None:
        """Write a block's sums to a matrix of (queries, value size)."""
        store_block(self._sums.blocks[n], out)
