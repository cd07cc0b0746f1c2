"""The two products of attention for a few queries, which would leave a wide block's lanes empty.

Here the head size lies along the lanes. Such a call is bound by memory, so keys and values are read
once, where they lie, while the next block of both is prefetched at the same pace. Scores still form
a block, of LANES queries, so all that comes between the products is shared with `wide`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from startile.kernels.codegen import ir, pairs
from startile.kernels.codegen.control import either, loop, when
from startile.kernels.codegen.ir import Index, Value, Variable, fma, where
from startile.kernels.cpu.arrays import Array, copy
from startile.kernels.cpu.blocks import Blocking
from startile.kernels.cpu.formats import FORMATS, convert
from startile.kernels.cpu.keys import Keys
from startile.kernels.cpu.lookahead import PIECE_BYTES, Lookahead
from startile.kernels.cpu.paired import split_scale
from startile.kernels.cpu.products import SharedKeys, is_hidden, padded
from startile.kernels.cpu.stages import SPARE_ROWS, divide, divisor_for, finish_stats
from startile.kernels.cpu.sweep import Sweep, length
from startile.kernels.cpu.workspace import CACHE_LINE_BYTES, Workspace
from startile.kernels.scoring import Scoring
from startile.kernels.storage import GROUP, GROUP_BYTES
from startile.kernels.tile import SUM, Purpose

LANES = 4
KEY_BLOCK, SCALED_KEY_BLOCK = 32, 128
"""Each block costs a step of the softmax, but a longer one sums with more rounding error. Beside
the error of 8-bit rows, that is nothing."""
_ABREAST = SPARE_ROWS
"""Keys that are scored together, or vectors of a value summed together, registers allowing."""


class Addresses:
    """Where each of some rows of K or V lies. Rows that are not made of whole contiguous vectors
    are copied first, with zeros after them. A few places past the last row can be read too."""

    def __init__(
        self, space: Workspace, keys: Keys, source: Array, most_keys: int, is_paired: bool
    ) -> None:
        self._keys, self._source, self.ahead = keys, source, Lookahead.of(space)
        self.width = CACHE_LINE_BYTES // (space.factors if is_paired else space.format).itemsize
        self._is_paired = is_paired
        self.size = padded(source.shape[3], self.width)
        self._in_place = source.contiguous(3) & ir.value(self.size).equals(source.shape[3])
        self._real = space.format.stored
        self._addresses = space.array(most_keys + 2 * _ABREAST, format_=FORMATS["int64"])
        if source.format.largest:  # Such rows are always contiguous and padded.
            return
        self._copies = space.array(most_keys, self.size, format_=source.format)
        with when(ir.value(source.shape[3]) < self.size):
            for j in loop(0, most_keys):
                last = self._copies[j, self.size - self.width]
                last.store(ir.constant(0.0, last.load(self.width).type))

    def find(self, sweep: Sweep, span: slice) -> None:
        for in_place in [True] if self._source.format.largest else either(self._in_place):
            if in_place:
                for done, matrix in self._keys.matrices(self._source, sweep.panel, span):
                    self._note(done, matrix)
            else:
                self._keys.read(self._source, sweep.panel, span, self._copies)
                self._note(0, self._copies[: length(span)])
        self.ahead.clear()
        self._keys.expect(self._source, *sweep.after(span), self.ahead)

    def load(self, j: Index, column: Index) -> Value:
        format_ = self._source.format
        row = Array(ir.to_pointer(self._addresses[j].load()), (0,), (format_.itemsize,), format_)
        if self._is_paired:
            return self.vector(row[column])
        return convert(row.values(column, self.width), self._real)

    def vector(self, first: Array) -> Value:
        """The `width` elements from this one, as a product takes them."""
        if self._is_paired:
            return replace(first, format=FORMATS["pairs"]).load(self.width // 2)
        return first.load(self.width)

    def _note(self, first: Index, matrix: Array) -> None:
        rows = matrix.shape[0]
        for j in loop(0, rows + _ABREAST - 1, _ABREAST):
            offsets = ir.minimum(ir.lane_numbers(_ABREAST) + j, rows - 1) * matrix.strides[0]
            self._addresses[first + j].store(offsets + ir.to_address(matrix.data))


class Products:
    """Both products for a block of `LANES` queries, with the methods of `wide.Products`. A pair
    unit makes only the scores, since V would have to be copied into pairs."""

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
        self._scale, self._is_paired = space.number(scoring.scale), space.pairs is not None
        if self._is_paired:
            self._scale, self._gain = split_scale(self._scale)
        most_keys, _ = self.block_shape(space, k)
        self._k = Addresses(space, keys, k, most_keys, self._is_paired)
        self._v = Addresses(space, keys, v, most_keys, False)
        self._queries = space.array(
            blocking.most_blocks, LANES, self._k.size, format_=space.factors
        )
        self._sums, self._carries = (
            space.array(blocking.most_blocks, LANES, self._v.size) for _ in range(2)
        )
        self._width = self._v.width
        self._vector_bytes = self._width * k.format.itemsize
        if k.format.largest:
            self._vector_bytes = self._width * GROUP_BYTES // GROUP
        self._zero = ir.constant(0.0, ir.vector(space.format.stored, self._width))

    @staticmethod
    def block_shape(space: Workspace, k: Array) -> tuple[int, int]:
        return SCALED_KEY_BLOCK if k.format.largest else KEY_BLOCK, LANES

    @property
    def needs_marks(self) -> Value:
        return ir.TRUE

    def expect(self, matrix: Array) -> None:
        """Do nothing: a few queries are not worth prefetching."""

    def start(self, n: Value, queries: Array) -> None:
        for matrix in (self._queries[n], self._sums[n], self._carries[n]):
            for vector in self._vectors(matrix):
                vector.store(self._zero)
        copy(queries, self._queries[n])
        for vector in self._vectors(self._queries[n]):
            vector.store(vector.load(self._width) * self._scale)

    def fetch(self, sweep: Sweep, span: slice) -> None:
        self._k.find(sweep, span)
        self._v.find(sweep, span)

    def score(self, n: Value, count: Value, keys: slice, shared: SharedKeys, scores: Array) -> None:
        """Fill `scores` with the products of the queries and keys. This also overwrites the
        `SPARE_ROWS` after it."""
        width, queries = self._k.width, self._queries[n]
        add_term = pairs.dot if self._is_paired else fma
        with self._fetching() as keep_pace:
            for height in _heights(count):
                abreast = _abreast(height)
                for first in loop(keys.start, keys.stop, abreast):
                    sums = [[Variable(self._zero) for _ in range(height)] for _ in range(abreast)]
                    for d in loop(0, self._k.size, width):
                        keep_pace(abreast * width // self._width)
                        for j, row in enumerate(sums):
                            part = self._k.load(first + j, d)
                            for r, total in enumerate(row):
                                total.set(add_term(self._k.vector(queries[r, d]), part, total))
                    totals = _totals([total for row in sums for total in row])
                    totals = totals * self._gain if self._is_paired else totals
                    picks = [lane * height // LANES for lane in range(abreast * LANES)]
                    scores[first - keys.start].store(ir.shuffle(totals, totals, picks))

    def add(
        self,
        n: Value,
        count: Value,
        keys: slice,
        shared: SharedKeys,
        weights: Array,
        rescale: Array,
    ) -> None:
        hidden, size = Variable(ir.constant(0, ir.vector(ir.I1, _ABREAST * LANES))), self._v.size
        for j in loop(0, weights.shape[0], _ABREAST):
            real = ir.lane_numbers(_ABREAST * LANES) < (weights.shape[0] - j) * LANES
            hidden.set(hidden | real & is_hidden(weights[j].load(_ABREAST * LANES)))
        operands = n, keys, weights, rescale
        for selecting in either(ir.any_lane(hidden)):
            for height in (LANES,) if selecting else _heights(count):
                abreast = 1 if selecting else _abreast(height)
                whole = size - size % (abreast * self._width)
                for d in loop(0, whole, abreast * self._width):
                    self._add(*operands, height, d, abreast, selecting)
                if abreast > 1:
                    for d in loop(whole, size, self._width):
                        self._add(*operands, height, d, 1, selecting)

    def finish(self, n: Value, count: Value, stats: Array) -> None:
        for r in loop(0, count):
            divisor = ir.broadcast(divisor_for(stats[SUM, r].load()), self._width)
            for d in loop(0, self._v.size, self._width):
                vector = self._sums[n, r, d]
                vector.store(divide(vector.load(self._width), divisor))
        finish_stats(stats)

    def store(self, n: Value, out: Array) -> None:
        copy(self._sums[n, : out.shape[0], : out.shape[1]], out)

    def _add(
        self,
        n: Value,
        keys: slice,
        weights: Array,
        rescale: Array,
        height: int,
        first: Value,
        abreast: int,
        selecting: bool,
    ) -> None:
        """Add weighted values to some columns of the sums. Blocks are short and many, so what
        rounding takes from one block's sum is carried to the next."""
        width, out, carries = self._width, self._sums[n], self._carries[n]
        columns = [first + i * width for i in range(abreast)]
        sums = [
            [Variable(carries[r, d].load(width) * rescale[r].load()) for d in columns]
            for r in range(height)
        ]
        with self._fetching() as keep_pace:
            for j in loop(keys.start, keys.stop):
                keep_pace(abreast)
                parts = [self._v.load(j, d) for d in columns]
                for r, row in enumerate(sums):
                    weight = weights[j - keys.start, r].load()
                    for part, total in zip(parts, row, strict=True):
                        more = fma(weight, part, total)
                        total.set(where(is_hidden(weight), total, more) if selecting else more)
        for r, row in enumerate(sums):
            for d, total in zip(columns, row, strict=True):
                before = out[r, d].load(width) * rescale[r].load()
                out[r, d].store(after := before + total)
                lost = total - (after - before)
                carries[r, d].store(where(abs(lost) < math.inf, lost, 0.0))

    @contextmanager
    def _fetching(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that is told how many vectors have been read, and prefetches as many
        bytes. Half are of K and half of V, since memory delivers two streams faster than one."""
        owed = Variable(ir.constant(0))
        with self._k.ahead.fetching() as fetch_k, self._v.ahead.fetching() as fetch_v:

            def keep_pace(vectors: int) -> None:
                owed.set(owed + vectors * self._vector_bytes)
                with when(owed >= 2 * PIECE_BYTES):
                    owed.set(owed - 2 * PIECE_BYTES)
                    fetch_k()
                    fetch_v()

            yield keep_pace

    def _vectors(self, matrix: Array) -> Iterator[Array]:
        for r in loop(0, LANES):
            for d in loop(0, matrix.shape[1], self._width):
                yield matrix[r, d]


def _heights(count: Value) -> Iterator[int]:
    """Generate the body for a lone query, and for a whole block."""
    for alone in either(count.equals(1)):
        yield 1 if alone else LANES


def _abreast(height: int) -> int:
    unit = ir.target().unit
    sums = unit.rows * unit.vectors * unit.vector_bytes // (height * CACHE_LINE_BYTES)
    return max(1, min(_ABREAST, sums))


def _totals(vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, as one vector. Each round adds the halves of every sum's
    lanes, and packs two vectors into one while there are two."""
    count, lanes = len(vectors), vectors[0].type.count
    while lanes > 1:
        couples = list(zip(vectors[::2], vectors[1::2] or vectors, strict=True))
        held = count * lanes // len(couples)
        low = [lane for lane in range(held) if lane % lanes < lanes // 2]
        lanes //= 2
        vectors = [
            ir.shuffle(x, y, low) + ir.shuffle(x, y, [i + lanes for i in low]) for x, y in couples
        ]
    return ir.join(vectors)
