"""The kernels that treat each row by itself. `V.row_lanes` threads share its columns."""

from startile.kernels.cuda.parameters import Tensor, Tile
from startile.kernels.cuda.primitives import (
    barrier,
    block_index,
    divide,
    is_minus_zero,
    load,
    maximum,
    minimum,
    real,
    rebased,
    thread,
    where,
)
from startile.kernels.cuda.source.backward import row_dot, row_terms, through_softmax
from startile.kernels.cuda.source.rows import Row, load_at, store_at
from startile.kernels.cuda.source.softmax import HIDDEN, exp, origin_for, store_state, store_stats
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.tile import MAX, SUM, Number


def merge(
    partials: Tensor, stats: Tensor, out: Tensor, out_stats: Tensor, sinks: Tensor, alarms: Tensor,
    tile: Tile,
) -> None:  # fmt: skip
    """Join the states along the first axis, the sinks, and unless `tile.first` the state that
    `out` holds. `out_stats` says, by its columns, whether to finish the rows."""
    row, lane = _own_row(out, block_index()), thread() % V.row_lanes
    goes_on = row.exists & (tile.first == 0)
    own_max, own_sum = load_at(out_stats, row, MAX, goes_on), load_at(out_stats, row, SUM, goes_on)
    sink = load_at(sinks, row, 0, True) if V.has_sinks else real(HIDDEN)
    largest = maximum(_top(own_max, own_sum), sink)
    for part in range(stats.shape[0]):
        largest = maximum(largest, _top(_of(stats, part, row, MAX), _of(stats, part, row, SUM)))

    origin = origin_for(largest)
    keep = exp(_top(own_max, own_sum) - origin)
    total = own_sum * keep + exp(sink - origin)
    for part in range(stats.shape[0]):
        its_sum = _of(stats, part, row, SUM)
        total = total + its_sum * exp(_top(_of(stats, part, row, MAX), its_sum) - origin)
    barrier()  # The row's other threads have read the old stats.
    divisor = store_stats(out_stats, row, largest, total, lane == 0)

    for first in range(0, out.shape[3], V.row_lanes):
        column, is_there = minimum(first + lane, out.shape[3] - 1), first + lane < out.shape[3]
        value = load_at(out, row, column, goes_on & is_there) * keep
        for part in range(stats.shape[0]):
            term = _of(partials, part, row, column) * exp(_of(stats, part, row, MAX) - origin)
            value = value + where(_of(stats, part, row, SUM) == 0.0, 0.0, term)
        store_at(out, row, column, value / divisor, is_there)


def reopen(
    out: Tensor, lse: Tensor, partial: Tensor, stats: Tensor, alarms: Tensor, tile: Tile
) -> None:
    row, lane = _own_row(out, block_index()), thread() % V.row_lanes
    largest = load_at(lse, row, 0, True)
    total = where(largest == HIDDEN, 0.0, where(largest == largest, 1.0, largest))
    store_state(stats, row, (largest, total, real(0.0), real(0.0)), lane == 0)
    for first in range(0, out.shape[3], V.row_lanes):
        column = first + lane
        is_there = column < out.shape[3]
        store_at(partial, row, column, load_at(out, row, column, is_there), is_there)


def merge_gradient(
    out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor, part: Tensor, part_lse: Tensor,
    dpart: Tensor, dpart_lse: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """A part counts as one key, whose score is its lse and whose value is its output."""
    row, lane = _own_row(out, block_index()), thread() % V.row_lanes
    terms = row_terms(out, dout, stats, dlse, row)
    weight, ds = through_softmax(load_at(part_lse, row, 0, True), row_dot(part, dout, row), terms)
    store_at(dpart_lse, row, 0, ds, lane == 0)
    for first in range(0, out.shape[3], V.row_lanes):
        column = first + lane
        is_there = column < out.shape[3]
        value = weight * load_at(dout, row, column, is_there)
        store_at(dpart, row, column, where(is_minus_zero(weight), 0.0, value), is_there)


def total(parts: Tensor, out: Tensor, alarms: Tensor, tile: Tile) -> None:
    """The sum along the first axis, and unless `tile.first` of what `out` holds."""
    row, lane = _own_row(out, block_index()), thread() % V.row_lanes
    for first in range(0, out.shape[3], V.row_lanes):
        column, is_there = minimum(first + lane, out.shape[3] - 1), first + lane < out.shape[3]
        value = load_at(out, row, column, row.exists & is_there & (tile.first == 0))
        for part in range(parts.shape[0]):
            value = value + _of(parts, part, row, column)
        store_at(out, row, column, value, is_there)


def copy_views(source: Tensor, out: Tensor, addresses: Tensor, alarms: Tensor, tile: Tile) -> None:
    """Copy, or unless `tile.first` add, views that are laid out like `source` to others like `out`.
    Each row of `addresses` says where a pair is."""
    rows, each = out.shape[0] * out.shape[1] * out.shape[2], THREADS // V.row_lanes
    pair, place = divide(block_index(), (rows + each - 1) // each)
    row, lane = _own_row(out, place), thread() % V.row_lanes
    origin = rebased(source, load(addresses, 2 * pair, True))
    destination = rebased(out, load(addresses, 2 * pair + 1, True))
    for first in range(0, out.shape[3], V.row_lanes):
        column, is_there = first + lane, row.exists & (first + lane < out.shape[3])
        value = load_at(origin, row, column, is_there)
        if tile.first == 0:
            value = value + load_at(destination, row, column, is_there)
        store_at(destination, row, column, value, is_there)


def _own_row(out: Tensor, block: int) -> Row:
    rows = out.shape[0] * out.shape[1] * out.shape[2]
    number = block * (THREADS // V.row_lanes) + thread() // V.row_lanes
    rest, query = divide(minimum(number, rows - 1), out.shape[2])
    batch, head = divide(rest, out.shape[1])
    return Row(batch, head, query, number < rows)


def _of(parts: Tensor, part: int, row: Row, column: Number) -> Number:
    s = parts.strides
    offset = part * s[0] + row.batch * s[1] + row.head * s[2] + row.query * s[3] + column * s[4]
    return load(parts, offset, True)


def _top(largest: Number, total: Number) -> Number:
    """A state whose sum is zero has seen no key, whatever its maximum says."""
    return where(total == 0.0, HIDDEN, largest)
