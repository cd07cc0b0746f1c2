"""The two products of attention, with a full block of queries along the lanes.

Keys and values are copied a block at a time, and read from there by scalar broadcast.
"""

from startile.kernels.cpu import ir
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Blocking, Panel, load_block, scale_block
from startile.kernels.cpu.control import either, when
from startile.kernels.cpu.ir import Operand, Value, Variable
from startile.kernels.cpu.keys import Keys
from startile.kernels.cpu.products import all_finite, multiply, multiply_visible, padded
from startile.kernels.cpu.rules import length
from startile.kernels.cpu.workspace import CACHE_LINE_BYTES, Workspace

KEY_BLOCK = 192
"""Keys that are copied and used together. Their scores for one block of queries stay in L1."""


class Scorer:
    """Holds a panel of one matrix's rows, and multiplies them by the rows of K or V."""

    def __init__(self, space: Workspace, blocking: Blocking, keys: Keys, source: Array) -> None:
        self._keys, self._source = keys, source
        self.blocks = space.array(blocking.panel_blocks, source.shape[3], blocking.lanes)
        self._fetched = space.array(KEY_BLOCK, source.shape[3])

    def load(self, n: Value, matrix: Array, scale: Value) -> None:
        load_block(matrix, self.blocks[n])
        scale_block(self.blocks[n], scale)

    def fetch(self, panel: Panel, span: slice) -> None:
        self._keys.read(self._source, panel, span, self._fetched)

    def score(self, n: Value, keys: slice, scores: Array) -> None:
        """`keys` counts from the first that was fetched."""
        multiply(self._fetched[keys], self.blocks[n], scores)


class Accumulator:
    """Holds a panel of sums of the rows of V or K, and adds weighted rows to them."""

    def __init__(self, space: Workspace, blocking: Blocking, keys: Keys, source: Array) -> None:
        self._keys, self._source = keys, source
        self._line = CACHE_LINE_BYTES // space.format.itemsize
        size = source.shape[3]
        self._sums = space.array(blocking.panel_blocks, size, blocking.lanes)
        self._fetched = space.array(KEY_BLOCK, padded(size, self._line))
        self._finite = Variable(ir.constant(1, ir.I1))

    def clear(self, n: Value) -> None:
        self._sums[n].fill(0.0)

    def fetch(self, panel: Panel, span: slice) -> None:
        fetched = self._fetched[: length(span)]
        with when(ir.value(self._source.shape[3]) < fetched.shape[1]):
            last_line = fetched[:, fetched.shape[1] - self._line :]
            last_line[:, : self._line].fill(0.0)
        self._keys.read(self._source, panel, span, fetched)
        self._finite.set(all_finite(fetched, self._line))

    def add(
        self,
        n: Value,
        keys: slice,
        weights: Array,
        keep: Operand,
        ahead: bool = False,
        marks: Array | None = None,
    ) -> None:
        """sums = keep * sums + weights . rows. The hidden keys are told by `marks` or `weights`."""
        rows, sums = self._fetched[keys].T, self._sums[n]
        for finite in either(self._finite):
            if finite:
                multiply(rows, weights, sums, keep, ahead=ahead)
            else:
                multiply_visible(rows, weights, sums, keep, marks or weights, per_lane=True)

    def block(self, n: Value) -> Array:
        return self._sums[n]


class Products:
    """Both products, as a fused kernel uses them. Block `n` of the panel has `count` queries."""

    def __init__(
        self, space: Workspace, blocking: Blocking, keys: Keys, k: Array, v: Array
    ) -> None:
        self._scorer = Scorer(space, blocking, keys, k)
        self._sums = Accumulator(space, blocking, keys, v)

    @staticmethod
    def block_shape(space: Workspace) -> tuple[int, int]:
        return KEY_BLOCK, space.lanes

    def start(self, n: Value, queries: Array, scale: Value) -> None:
        self._scorer.load(n, queries, scale)
        self._sums.clear(n)

    def fetch(self, panel: Panel, span: slice) -> None:
        self._scorer.fetch(panel, span)
        self._sums.fetch(panel, span)

    def score(self, n: Value, count: Value, keys: slice, scores: Array) -> None:
        self._scorer.score(n, keys, scores)

    def add(self, n: Value, count: Value, keys: slice, weights: Array, rescale: Array) -> None:
        self._sums.add(n, keys, weights, rescale.load())

    def partial(self, n: Value) -> Array:
        return self._sums.block(n)
