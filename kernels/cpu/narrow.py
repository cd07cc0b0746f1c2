"""The two products of attention for a few queries, which would leave a wide block's lanes empty.

Here the head size lies along the lanes. Such a call is bound by memory, so keys and values are read
once, where they lie, and each product prefetches its next block at an even pace. Scores still form
a block, of LANES queries, so all that comes between the products is shared with `wide`.
"""

import math
from collections.abc import Iterator

from startile.kernels.cpu import ir
from startile.kernels.cpu.arrays import Array, copy
from startile.kernels.cpu.blocks import Blocking, Panel
from startile.kernels.cpu.control import either, loop, when
from startile.kernels.cpu.formats import FORMATS
from startile.kernels.cpu.ir import Index, Value, Variable, fma, minimum, where
from startile.kernels.cpu.keys import Keys
from startile.kernels.cpu.products import is_hidden, padded
from startile.kernels.cpu.rules import Sweep, length
from startile.kernels.cpu.workspace import CACHE_LINE_BYTES, Workspace

LANES = 4
KEY_BLOCK = 16
"""Short, so that K and V stream side by side. Each block costs a step of the softmax."""
_FAR_AHEAD = 3 * KEY_BLOCK
"""One line in every few rows is fetched this early, for the TLB: shuffled pages miss there."""


class Addresses:
    """Where each of some rows of K or V lies. Rows that are not made of whole contiguous vectors
    are copied first, with zeros after them."""

    def __init__(self, space: Workspace, keys: Keys, source: Array) -> None:
        self._keys, self._source = keys, source
        self.width = CACHE_LINE_BYTES // space.format.itemsize
        self.size = padded(source.shape[3], self.width)
        self._in_place = source.contiguous(3) & ir.value(self.size).equals(source.shape[3])
        self._addresses = space.array(KEY_BLOCK + _FAR_AHEAD, format_=FORMATS["int64"])
        self._copies = space.array(KEY_BLOCK, self.size, format_=source.format)
        with when(~self._in_place):
            for j in loop(0, KEY_BLOCK):
                self._clear(self._copies[j])
        for j in loop(0, KEY_BLOCK + _FAR_AHEAD):
            self._note(j, self._copies[0])

    def find(self, panel: Panel, span: slice) -> None:
        """Locate the span's rows, and those after them that are only to be prefetched."""
        reach = slice(span.start, minimum(span.stop + _FAR_AHEAD, self._keys.count))
        for done, matrix in self._keys.runs(self._source, panel, reach):
            for j in loop(0, matrix.shape[0]):
                self._note(done + j, matrix[j])
        with when(~self._in_place):
            self._keys.read(self._source, panel, span, self._copies)
            for j in loop(0, length(span)):
                self._note(j, self._copies[j])

    def at(self, j: Index, column: Index) -> Array:
        row = ir.pointer(self._addresses[j].load())
        format_ = self._source.format
        return Array(ir.advance(row, column * format_.itemsize), (), (), format_)

    def _note(self, j: Value, row: Array) -> None:
        self._addresses[j].store(ir.address(row.data))

    def _clear(self, row: Array) -> None:
        for d in loop(0, self.size, self.width):
            row[d].store(ir.constant(0.0, row[d].load(self.width).type))


class Products:
    """As `wide.Products`."""

    def __init__(
        self, space: Workspace, blocking: Blocking, keys: Keys, k: Array, v: Array
    ) -> None:
        self._k, self._v = Addresses(space, keys, k), Addresses(space, keys, v)
        self._queries = space.array(blocking.panel_blocks, LANES, self._k.size)
        self._sums, self._carries = (
            space.array(blocking.panel_blocks, LANES, self._v.size) for _ in range(2)
        )
        self._block = space.array(v.shape[3], LANES)
        self._width = self._k.width
        self._zero = ir.constant(0.0, ir.vector(space.format.stored, self._width))

    @staticmethod
    def block_shape(space: Workspace) -> tuple[int, int]:
        return KEY_BLOCK, LANES

    def start(self, n: Value, queries: Array, scale: Value) -> None:
        for matrix in (self._queries[n], self._sums[n], self._carries[n]):
            for vector in self._vectors(matrix):
                vector.store(self._zero)
        copy(queries, self._queries[n])
        for vector in self._vectors(self._queries[n]):
            vector.store(vector.load(self._width) * scale)

    @property
    def needs_marks(self) -> Value:
        return ir.constant(1, ir.I1)

    def expect(self, matrix: Array) -> None:
        """A few queries are not worth prefetching."""

    def fetch(self, sweep: Sweep, span: slice) -> None:
        self._k.find(sweep.panel, span)
        self._v.find(sweep.panel, span)

    def score(self, n: Value, count: Value, keys: slice, scores: Array) -> None:
        width, queries = self._width, self._queries[n]
        for height in _heights(count):
            for j in loop(keys.start, keys.stop):
                sums = [Variable(self._zero) for _ in range(height)]
                key, later = self._k.at(j, 0), self._k.at(j + KEY_BLOCK, 0)
                with when((j & 3).equals(0)):
                    for rows in (self._k, self._v):
                        ir.prefetch(rows.at(j + _FAR_AHEAD, 0).data)
                for d in loop(0, self._k.size, width):
                    ir.prefetch(_along(later, d).data)
                    part = _along(key, d).load(width)
                    for r, total in enumerate(sums):
                        total.set(fma(queries[r, d].load(width), part, total))
                scores[j - keys.start].store(_totals([*sums] * (LANES // height)))

    def add(self, n: Value, count: Value, keys: slice, weights: Array, rescale: Array) -> None:
        hidden = Variable(ir.constant(0, ir.vector(ir.I1, LANES)))
        for j in loop(0, weights.shape[0]):
            hidden.set(hidden | is_hidden(weights[j].load()))
        for selecting in either(ir.any_lane(hidden)):
            for height in (LANES,) if selecting else _heights(count):
                self._add(n, height, keys, weights, rescale, selecting)

    def partial(self, n: Value) -> Array:
        copy(self._sums[n, :, : self._block.shape[0]].T, self._block)
        return self._block

    def _add(
        self, n: Value, height: int, keys: slice, weights: Array, rescale: Array, selecting: bool
    ) -> None:
        """Blocks are short and many, so what rounding takes from one is carried to the next."""
        width, size, out, carries = self._width, self._v.size, self._sums[n], self._carries[n]
        # This goes down the columns, but memory is quicker to deliver the next block row by row.
        row, column = Variable(keys.start + KEY_BLOCK), Variable(ir.constant(0))
        for d in loop(0, size, width):
            sums = [Variable(carries[r, d].load(width) * rescale[r].load()) for r in range(height)]
            for j in loop(keys.start, keys.stop):
                ir.prefetch(self._v.at(row, column).data)
                wraps = column + width >= size
                row.set(row + where(wraps, 1, 0))
                column.set(where(wraps, 0, column + width))
                part = self._v.at(j, d).load(width)
                for r, total in enumerate(sums):
                    weight = weights[j - keys.start, r].load()
                    more = fma(weight, part, total)
                    total.set(where(is_hidden(weight), total, more) if selecting else more)
            for r, total in enumerate(sums):
                before = out[r, d].load(width) * rescale[r].load()
                out[r, d].store(after := before + total)
                lost = total - (after - before)
                carries[r, d].store(where(abs(lost) < math.inf, lost, 0.0))

    def _vectors(self, matrix: Array) -> Iterator[Array]:
        for r in loop(0, LANES):
            for d in loop(0, matrix.shape[1], self._width):
                yield matrix[r, d]


def _along(element: Array, count: Value) -> Array:
    return Array(ir.advance(element.data, count * element.format.itemsize), (), (), element.format)


def _heights(count: Value) -> Iterator[int]:
    """Generate the body for a lone query, and for a whole block."""
    for alone in either(count.equals(1)):
        yield 1 if alone else LANES


def _totals(vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, as one vector."""

    def halve(x: Value, y: Value, picks: list[int], distance: int) -> Value:
        return ir.shuffle(x, y, picks) + ir.shuffle(x, y, [pick + distance for pick in picks])

    while (half := vectors[0].type.count // 2) >= LANES:
        vectors = [halve(x, x, list(range(half)), half) for x in vectors]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [halve(x, y, list(range(0, 2 * LANES, 2)), 1) for x, y in pairs]
    return vectors[0]
