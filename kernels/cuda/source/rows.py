"""Which rows and keys a block has, and which of them a thread holds.

A *row* is one query of one head. The heads that share a key head alternate within its rows, so
they read its keys once, and a block's queries are as few as can be.

Scores and sums lie in registers as tensor cores leave them, on every chip. Each warp has 16 rows
for each of its tiles. A quad has every eighth of those, and its thread t has the columns 2t and
2t + 1 of every eight. So `x[r, c]` is row `own_row(r)` and column `own_column(c)` of the block.
"""

from typing import Any, NamedTuple

from startile.kernels.cuda import primitives as xp
from startile.kernels.cuda.parameters import NO_SUCH_PAGE, Tensor, Tile
from startile.kernels.cuda.primitives import (
    block_index,
    divide,
    load,
    load_float32,
    maximum,
    minimum,
    narrow,
    opaque,
    real,
    store,
    thread,
    where,
)
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.storage import FLOAT8_UNIT, scale_offset, value_offset
from startile.kernels.tile import OPEN, Number, Visibility

_span = Visibility.span
_LARGEST_DIVISOR = (1 << 31) - 1
_FLOAT8_STEP = FLOAT8_UNIT * 2.0**-10
"""Half of the smallest float8."""


class Block(NamedTuple):
    batch: int
    kv_head: int
    group: int
    """Query heads to a key head."""
    part: int
    first_row: int
    rows: int
    start: int
    stop: int
    """Of the keys that it takes. Some row sees each end."""
    clear_start: int
    clear_stop: int
    """Of those that every row sees."""
    boundary: int
    """The first query of the task's second segment."""


class Row(NamedTuple):
    batch: Number
    head: Number
    query: Number
    exists: Number
    """One past the block's last repeats that, so it can be read but must not be written."""


class Keys(NamedTuple):
    """What it takes to find a key."""

    table: Tensor
    alarms: Tensor


def locate(queries: Tensor, kv_heads: int, tile: Tile) -> Block:
    """`queries` is any tensor with the task's rows. A head's blocks are neighbours, to share its
    keys in the cache, and its last rows come first, since in a causal call they take longest."""
    group = divide(queries.shape[1], kv_heads)[0]
    all_rows = group * queries.shape[2]
    count = (all_rows + V.rows - 1) // V.rows
    rest, place = divide(block_index(), count)
    rest, part = divide(rest, tile.parts)
    batch, kv_head = divide(rest, kv_heads)
    first_row = (count - 1 - place) * V.rows
    rows = minimum(all_rows - first_row, V.rows)
    boundary = boundary_of(tile)
    start, clear_stop = span(tile, boundary, divide(first_row, group)[0])
    clear_start, stop = span(tile, boundary, divide(first_row + rows - 1, group)[0])
    all_steps = (maximum(stop - start, 0) + V.keys - 1) // V.keys
    steps = divide(all_steps + tile.parts - 1, tile.parts)[0]
    start = minimum(start + part * steps * V.keys, stop)
    stop = minimum(start + steps * V.keys, stop)
    return Block(
        batch, kv_head, group, part, narrow(first_row), narrow(rows),
        narrow(start), narrow(stop), clear_start, narrow(minimum(clear_stop, stop)), boundary,
    )  # fmt: skip


def boundary_of(tile: Tile) -> int:
    segment, phase = tile.visible.segment, tile.visible.query_phase
    boundary: int = (phase // segment + 1) * segment - phase if V.has_segments else 0
    return boundary


def queries_seeing(tile: Tile, key: int) -> tuple[Number, Number]:
    """The span of those that see a key. It is slow with segments, and not for use in a loop."""
    queries, keys, low, high, segment, query_phase, key_phase = tile.visible
    if not V.has_segments:
        segment, query_phase, key_phase = OPEN, 0, 0
    mirrored = Visibility(keys, queries, -high, -low, segment, key_phase, query_phase)
    start, stop = _span(mirrored, key, xp)
    return minimum(start, queries), maximum(stop, 0)


def span(tile: Tile, boundary: int, query: Number) -> tuple[Number, Number]:
    """The keys that a query sees. Segments are counted from the block's `boundary`, because the
    64-bit division in `Visibility.span` is a call, which in a loop would spill registers."""
    queries, keys, low, high, segment, query_phase, key_phase = tile.visible
    start, stop = _span(Visibility(queries, keys, low, high, OPEN, 0, 0), query, xp)
    if V.has_segments:
        passed = divide(maximum(query - boundary, 0), minimum(segment, _LARGEST_DIVISOR))[0]
        first = boundary + where(query < boundary, -1, passed) * segment + query_phase - key_phase
        start, stop = maximum(start, first), minimum(stop, first + segment)
    return narrow(minimum(start, keys)), narrow(maximum(stop, 0))


def row_at(block: Block, number: Number) -> Row:
    query, head = divide(block.first_row + minimum(number, block.rows - 1), block.group)
    return Row(block.batch, block.kv_head * block.group + head, query, number < block.rows)


def own_row(r: int) -> Number:
    warp = thread() // 32 if V.is_hopper else thread() % THREADS // 32
    return warp * 16 * V.warp_tiles + 8 * r + thread() % 32 // 4


def own_column(c: int) -> Number:
    return thread() % 4 * 2 + past_first(c)


def past_first(c: int) -> int:
    """How far a thread's column lies past its first. That is a constant, so whatever is counted
    from the first column is worked out once for them all."""
    return 8 * (c // 2) + c % 2


def is_before(first: int, c: int, stop: Number) -> Number:
    """Whether `first + own_column(c)` is."""
    return past_first(c) < narrow(stop - first - own_column(0))


def is_within(first: int, c: int, start: Number, stop: Number) -> Number:
    return (past_first(c) >= narrow(start - first - own_column(0))) & is_before(first, c, stop)


def row_offset(tensor: Tensor, row: Row) -> Number:
    strides = tensor.strides
    return row.batch * strides[0] + row.head * strides[1] + row.query * strides[2]


def own_offset(tensor: Tensor, row: Row, first: int, c: int) -> Number:
    """Of the row's column `first + own_column(c)`."""
    stride = tensor.strides[3]
    start = row_offset(tensor, row) + (first + own_column(0)) * stride
    return opaque(start) + past_first(c) * opaque(stride)


def load_at(tensor: Tensor, row: Row, column: Number, when: Number) -> Number:
    return load(tensor, row_offset(tensor, row) + column * tensor.strides[3], when)


def store_at(tensor: Tensor, row: Row, column: Number, value: Number, when: Number) -> None:
    store(tensor, row_offset(tensor, row) + column * tensor.strides[3], value, when & row.exists)


def load_own(tensor: Tensor, row: Row, c: int, when: Number) -> Number:
    """Column `own_column(c)`, if the tensor has it. Load a whole row before storing any of it: a
    load is never moved ahead of a store, so each would wait for the last."""
    return load(tensor, own_offset(tensor, row, 0, c), when & is_before(0, c, tensor.shape[3]))


def store_own(tensor: Tensor, row: Row, c: int, value: Number) -> None:
    is_there = row.exists & is_before(0, c, tensor.shape[3])
    store(tensor, own_offset(tensor, row, 0, c), value, is_there)


def key_offset(tensor: Tensor, keys: Keys, block: Block, key: Number, tile: Tile) -> Number:
    """Of a key's row in K, V or a gradient of theirs. A key past the block's last is that one."""
    matrix, row = block.batch, minimum(key, block.stop - 1)
    if V.has_table:
        table = keys.table
        entry, row = divide(tile.paging.first_slot + tile.origin.step * row, tensor.shape[2])
        page = load(table, block.batch * table.strides[0] + entry * table.strides[1], True)
        page = page - tile.paging.first_page
        is_missing = (page < 0) | (page >= tensor.shape[0])
        store(keys.alarms, NO_SUCH_PAGE, 1, is_missing)
        matrix = where(is_missing, 0, page)
    return matrix * tensor.strides[0] + block.kv_head * tensor.strides[1] + row * tensor.strides[2]


def load_column(source: Tensor, row: Number, column: Number) -> Number:
    """An element of the row at that offset, or zero past its end."""
    return load(source, row + column * source.strides[3], column < source.shape[3])


def load_stored(source: Tensor, row: Number, column: Number) -> Number:
    """`load_column` for K or V, which may be stored with scales."""
    if not V.is_scaled:
        return load_column(source, row, column)
    is_there = value_offset(column) < source.shape[3]
    scale = load_float32(source, row + scale_offset(column), is_there)
    byte = load(source, row + value_offset(column), is_there)
    if V.stores_int8:
        return real((byte ^ 128) - 128) * scale
    exponent, fraction = byte >> 3 & 15, byte & 7
    units = where(exponent == 0, 2 * fraction, (8 + fraction) << exponent)
    return real(where(byte < 128, units, -units)) * _FLOAT8_STEP * scale


def fill(values: Any, columns: int, value: Number) -> None:
    for r in range(V.own_rows):
        for c in range(columns):
            values[r, c] = value


def scale_by(values: Any, columns: int, factor: Number) -> None:
    for r in range(V.own_rows):
        for c in range(columns):
            values[r, c] = values[r, c] * factor
