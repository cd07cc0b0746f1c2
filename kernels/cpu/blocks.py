"""Laying queries along the vector lanes.

A *block* is a workspace matrix whose row is one wide vector, with a lane for each query. Maximum,
exponential and sum are then lane-wise, with no horizontal reduction. Lanes never mix. A *panel* is
the blocks that share one copy of some keys: they may be of any of the heads that use those keys.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop, when
from startile.kernels.codegen.ir import Index, Value, maximum, minimum, where
from startile.kernels.cpu.arrays import Array, copy

PANEL_BYTES = 512 * 1024


@dataclass(frozen=True, slots=True)
class Rows:
    """What a block's lanes stand for: `count` queries of one head, or one query of `count` heads.

    The lanes left over are loaded as zeros, and never stored.
    """

    lanes: int
    batch: Value
    head: Value
    query: Value
    count: Value
    across_heads: Value

    def of(self, array: Array) -> Array:
        """These rows of a (batch, heads, queries, columns) array, as a matrix."""
        stride = where(self.across_heads, array.strides[1], array.strides[2])
        data = array[self.batch, self.head, self.query].data
        return Array(data, (self.count, array.shape[3]), (stride, array.strides[3]), array.format)

    @property
    def last_query(self) -> Value:
        return self.query + where(self.across_heads, 0, self.count - 1)

    @property
    def lane_queries(self) -> Value:
        return minimum(ir.lane_numbers(self.lanes) + self.query, self.last_query)

    @property
    def lane_heads(self) -> Value:
        return ir.lane_numbers(self.lanes) * where(self.across_heads, 1, 0) + self.head


@dataclass(frozen=True, slots=True)
class Panel:
    """The blocks that share one copy of some keys, in order of query."""

    blocking: "Blocking"
    number: Value
    batch: Value
    kv_head: Value
    first_block: Value
    count: Value

    def __getitem__(self, n: Index) -> Rows:
        return self.blocking.rows(self.batch, self.kv_head, self.first_block + n)

    def following(self, steps: Index) -> "Panel":
        """The panel that comes `steps` later, or the last panel if there are not so many."""
        return self.blocking.panel(minimum(self.number + steps, self.blocking.panel_count - 1))

    def after(self, n: Value) -> Rows:
        """The block after block `n`, which may be in the next panel."""
        goes_on = n + 1 < self.count
        return self.following(where(goes_on, 0, 1))[where(goes_on, n + 1, 0)]

    def __iter__(self) -> Iterator[tuple[Value, Rows]]:
        for n in loop(0, self.count):
            yield n, self[n]


class Blocking:
    """The cutting of (batch, heads, queries) into blocks and panels."""

    def __init__(
        self,
        q: Array,
        kv_heads: Index,
        lanes: int,
        bytes_per_query: Index,
        batch: slice | None = None,
    ) -> None:
        """`batch` selects some of the batch entries of `q`."""
        batch = batch or slice(0, q.shape[0])
        self.lanes, self._bytes_per_query, self._first_batch = lanes, bytes_per_query, batch.start
        heads, self._queries = map(ir.value, q.shape[1:3])
        self._kv_heads, self.group = kv_heads, heads // maximum(kv_heads, 1)
        queries, group = self._queries, self.group
        self._across = (queries < lanes) & (queries * _ceil(group, lanes) < group)
        self._abreast = where(self._across, _ceil(group, lanes), group)
        self._blocks = self._abreast * where(self._across, queries, _ceil(queries, lanes))
        most = maximum(1, PANEL_BYTES // (maximum(bytes_per_query, 1) * lanes))
        self.most_blocks = maximum(1, minimum(most, self._blocks))
        """No panel has more blocks, here or in a `part`. Workspace arrays have this many."""
        self._panel_blocks = maximum(1, _ceil(self._blocks, maximum(1, _ceil(self._blocks, most))))
        self._panels_per_head = _ceil(self._blocks, self._panel_blocks)
        self.panel_count = (batch.stop - batch.start) * kv_heads * self._panels_per_head

    def part(self, q: Array, batch: slice) -> "Blocking":
        """The blocking of some batch entries of `q`, which has the same heads and no more rows."""
        return Blocking(q, self._kv_heads, self.lanes, self._bytes_per_query, batch)

    def panels(self) -> Iterator[Panel]:
        return map(self.panel, loop(0, self.panel_count))

    def panel(self, number: Value) -> Panel:
        head = number // self._panels_per_head
        first = number % self._panels_per_head * self._panel_blocks
        count = minimum(self._panel_blocks, self._blocks - first)
        batch = head // self._kv_heads + self._first_batch
        return Panel(self, number, batch, head % self._kv_heads, first, count)

    def rows(self, batch: Value, kv_head: Value, block: Value) -> Rows:
        across, lanes = self._across, self.lanes
        query = block // self._abreast * where(across, 1, lanes)
        head = block % self._abreast * where(across, lanes, 1)
        count = minimum(lanes, where(across, self.group - head, self._queries - query))
        return Rows(lanes, batch, kv_head * self.group + head, query, count, across)


def keyless_blocking(array: Array, lanes: int) -> Blocking:
    """The blocking of a kernel that uses no keys, so that any heads may share a block."""
    groups = where(ir.value(array.shape[2]) < lanes, 1, array.shape[1])
    return Blocking(array, groups, lanes, 0)


def each_block(array: Array, lanes: int) -> Iterator[Rows]:
    for panel in keyless_blocking(array, lanes).panels():
        for _, rows in panel:
            yield rows


def load_block(matrix: Array, block: Array) -> None:
    """Copy a matrix of (queries, columns) into a block, with a query in each lane."""
    with when(ir.value(matrix.shape[0]) < block.shape[1]):
        block[: matrix.shape[1]].fill(0.0)
    copy(matrix.T, block)


def store_block(block: Array, matrix: Array) -> None:
    copy(block[: matrix.shape[1], : matrix.shape[0]], matrix.T)


def scale_block(block: Array, factor: Value) -> None:
    for row in loop(0, block.shape[0]):
        block[row].store(block[row].load() * factor)


@contextmanager
def as_block(matrix: Array, spare: Array, mode: str, apart: Value | None = None) -> Iterator[Array]:
    """Use a matrix of (queries, columns) as a block. It is used in place if it lies like one and
    `apart` is not true. Otherwise it is copied to `spare` if `mode` has "r", and back if it has
    "w"."""
    lanes, itemsize = spare.shape[1], spare.format.itemsize
    moved = ~(ir.value(lanes).equals(matrix.shape[0]) & matrix.contiguous(0))
    moved = moved if apart is None else moved | apart
    data = where(moved, spare.data, matrix.data)
    stride = where(moved, spare.strides[0], matrix.strides[1])
    if "r" in mode:
        with when(moved):
            load_block(matrix, spare)
    yield Array(data, (matrix.shape[1], lanes), (stride, itemsize), spare.format)
    if "w" in mode:
        with when(moved):
            store_block(spare, matrix)


def _ceil(count: Value, unit: Index) -> Value:
    return (count + unit - 1) // unit
