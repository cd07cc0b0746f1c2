"""The five attention kernels: loops that bring blocks into cache and apply `stages` to them.

Arrays are (batch, heads, rows, columns), with any strides. K and V may have fewer heads than Q.
The state between kernels is that of `startile.kernels.tile`; it moves fastest when its queries
are adjacent in memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from startile.kernels.cpu import ir, stages
from startile.kernels.cpu.arrays import Array, copy, workspace
from startile.kernels.cpu.ir import Index, Value, loop, maximum, minimum, when, where
from startile.kernels.tile import RESCALE, STATS

KEY_BLOCK = 192
"""Keys that are copied and used together. Their scores for one block of queries stay in L1."""

PANEL_BYTES = 512 * 1024
"""The queries and partial outputs that share one copy of a key block."""


def flash(
    q: Array, k: Array, v: Array, out: Array, stats: Array, scale: Value, diagonal: Value
) -> None:
    """All stages fused. `stats` with STATS columns asks for the state, and with one for the
    finished output and its lse."""
    wide, lanes = q.format.wide, _lanes(q)
    size, value_size = q.shape[3], v.shape[3]
    blocks = _panel_blocks(q, size + value_size)
    with workspace(
        wide,
        (blocks, size, lanes),
        (blocks, value_size, lanes),
        (blocks, STATS, lanes),
        (KEY_BLOCK, size),
        (KEY_BLOCK, value_size),
        (KEY_BLOCK, lanes),
    ) as (queries, partials, statistics, keys, values, scores):
        for head, kv_head in _heads(q, k):
            for panel in _spans(0, q.shape[2], blocks * lanes):
                for n, rows in _blocks(panel, lanes):
                    _load_queries(q[head][rows], queries[n], scale)
                    partials[n].fill(0.0)
                    stages.clear(statistics[n])

                for span in _key_blocks(panel, k, diagonal):
                    copy(k[kv_head][span], keys)
                    copy(v[kv_head][span], values)
                    for n, _, seen, edge in _seeing(panel, lanes, span, diagonal):
                        stages.score(queries[n], keys, scores[:seen])
                        stages.weigh(scores[:seen], statistics[n], edge)
                        rescale = statistics[n, RESCALE].load()
                        stages.accumulate(scores[:seen], values, partials[n], rescale, edge)

                finishing = ir.constant(1).equals(stats.shape[3])
                for n, rows in _blocks(panel, lanes):
                    with when(finishing):
                        stages.normalise(partials[n], statistics[n])
                    _store_block(partials[n], out[head][rows])
                    _store_block(statistics[n], stats[head][rows])


def qk(q: Array, k: Array, scores: Array, scale: Value, diagonal: Value) -> None:
    """scores = scale * q . k."""
    lanes, size = _lanes(q), q.shape[3]
    blocks = _panel_blocks(q, size)
    shapes = (blocks, size, lanes), (KEY_BLOCK, size), (KEY_BLOCK, lanes)
    with workspace(scores.format, *shapes) as (queries, keys, spare):
        for head, kv_head in _heads(q, k):
            for panel in _spans(0, q.shape[2], blocks * lanes):
                for n, rows in _blocks(panel, lanes):
                    _load_queries(q[head][rows], queries[n], scale)
                for span in _key_blocks(panel, k, diagonal):
                    copy(k[kv_head][span], keys)
                    for n, rows, seen, _ in _seeing(panel, lanes, span, diagonal):
                        with _as_block(scores[head][rows, span][:, :seen], spare, "w") as block:
                            stages.score(queries[n], keys, block)


def softmax(scores: Array, stats: Array, diagonal: Value, first: Value) -> None:
    """Turn scores into weights in place, and update `stats`, or with `first` start it."""
    lanes, keys = _lanes(scores), slice(0, scores.shape[3])
    with workspace(scores.format, (keys.stop, lanes), (STATS, lanes)) as (spare, statistics):
        for head, _ in _heads(scores, scores):
            for rows in _spans(0, scores.shape[2], lanes):
                stages.clear(statistics)
                with when(first.equals(0)):
                    _load_block(stats[head][rows], statistics)
                seen = _seen(rows, keys, diagonal)
                with _as_block(scores[head][rows, :seen], spare, "rw") as block:
                    stages.weigh(block, statistics, diagonal + rows.start, look_ahead=True)
                _store_block(statistics, stats[head][rows])


def pv(
    weights: Array, v: Array, stats: Array, partial: Array, diagonal: Value, first: Value
) -> None:
    """partial = RESCALE * partial + weights . v, or with `first` just the product."""
    lanes, size = _lanes(weights), v.shape[3]
    blocks = _panel_blocks(weights, size)
    shapes = (blocks, size, lanes), (KEY_BLOCK, size), (KEY_BLOCK, lanes)
    with workspace(weights.format, *shapes) as (partials, values, spare):
        for head, kv_head in _heads(weights, v):
            for panel in _spans(0, weights.shape[2], blocks * lanes):
                for n, rows in _blocks(panel, lanes):
                    partials[n].fill(0.0)
                    with when(first.equals(0)):
                        _load_block(partial[head][rows], partials[n])
                        _load_block(stats[head][rows, RESCALE : RESCALE + 1], spare)
                        _multiply(partials[n], spare[0].load())

                for span in _key_blocks(panel, v, diagonal):
                    copy(v[kv_head][span], values)
                    for n, rows, seen, edge in _seeing(panel, lanes, span, diagonal):
                        with _as_block(weights[head][rows, span][:, :seen], spare, "r") as block:
                            stages.accumulate(
                                block, values, partials[n], 1.0, edge, look_ahead=True
                            )

                for n, rows in _blocks(panel, lanes):
                    _store_block(partials[n], partial[head][rows])


def merge(partials: Array, stats: Array, out: Array, lse: Array) -> None:
    """Join the states along the first axis, in order, into the finished output and its lse."""
    lanes = _lanes(out)
    shapes = (out.shape[3], lanes), (STATS, lanes)
    with workspace(lse.format, *shapes, *shapes) as (total, total_stats, one, one_stats):
        for head, _ in _heads(out, out):
            for rows in _spans(0, out.shape[2], lanes):
                total.fill(0.0)
                stages.clear(total_stats)
                for run in loop(0, partials.shape[0]):
                    _load_block(partials[run][head][rows], one)
                    _load_block(stats[run][head][rows], one_stats)
                    stages.join(total, total_stats, one, one_stats)
                stages.normalise(total, total_stats)
                _store_block(total, out[head][rows])
                _store_block(total_stats, lse[head][rows])


def _lanes(array: Array) -> int:
    return ir.target().unit.lanes(array.format.wide.itemsize)


def _panel_blocks(queries: Array, columns: Index) -> Value:
    """How many blocks of queries a panel holds, when each query takes `columns` numbers."""
    lanes = _lanes(queries)
    block_bytes = maximum(columns, 1) * lanes * queries.format.wide.itemsize
    needed = (queries.shape[2] + lanes - 1) // lanes
    return maximum(1, minimum(needed, PANEL_BYTES // block_bytes))


def _heads(q: Array, kv: Array) -> Iterator[tuple[tuple[Value, Value], tuple[Value, Value]]]:
    """Each (batch, head) of `q`, and the one of `kv` that it uses."""
    for b in loop(0, q.shape[0]):
        for h in loop(0, q.shape[1]):
            yield (b, h), (b, h // (q.shape[1] // kv.shape[1]))


def _spans(start: Index, stop: Index, length: Index) -> Iterator[slice]:
    for first in loop(start, stop, length):
        yield slice(first, minimum(first + length, stop))


def _blocks(panel: slice, lanes: int) -> Iterator[tuple[Value, slice]]:
    for rows in _spans(panel.start, panel.stop, lanes):
        yield (rows.start - panel.start) // lanes, rows


def _key_blocks(panel: slice, kv: Array, diagonal: Value) -> Iterator[slice]:
    return _spans(0, _seen(panel, slice(0, kv.shape[2]), diagonal), KEY_BLOCK)


def _seeing(
    panel: slice, lanes: int, keys: slice, diagonal: Value
) -> Iterator[tuple[Value, slice, Value, Value]]:
    """The blocks that see any of `keys`: (number, queries, keys seen, the diagonal from there)."""
    for n, rows in _blocks(panel, lanes):
        seen = _seen(rows, keys, diagonal)
        with when(seen > 0):
            yield n, rows, seen, diagonal + rows.start - keys.start


def _seen(queries: slice, keys: slice, diagonal: Value) -> Value:
    """How many of `keys` the last of `queries` sees."""
    return maximum(0, minimum(keys.stop, queries.stop + diagonal) - keys.start)


def _load_block(rows: Array, block: Array) -> None:
    """Lay (queries, columns) along the lanes. Lanes with no query hold zeros."""
    with when(ir.constant(0) < block.shape[1] - rows.shape[0]):
        block[: rows.shape[1]].fill(0.0)
    copy(rows.T, block)


def _store_block(block: Array, rows: Array) -> None:
    copy(block[: rows.shape[1], : rows.shape[0]], rows.T)


@contextmanager
def _as_block(rows: Array, spare: Array, mode: str) -> Iterator[Array]:
    """(queries, columns) as a block: in place if it lies like one, else by way of `spare`."""
    lanes, itemsize = spare.shape[1], spare.format.itemsize
    fits = ir.constant(0).equals((rows.shape[0] - lanes) | (rows.strides[0] - itemsize))
    data, stride = (
        where(fits, rows.data, spare.data),
        where(fits, rows.strides[1], spare.strides[0]),
    )
    if "r" in mode:
        with when(fits.equals(0)):
            _load_block(rows, spare)
    yield Array(data, (rows.shape[1], lanes), (stride, itemsize), spare.format)
    if "w" in mode:
        with when(fits.equals(0)):
            _store_block(spare, rows)


def _load_queries(q: Array, block: Array, scale: Value) -> None:
    _load_block(q, block)
    _multiply(block, ir.cast("fptrunc", scale, block.format.stored))


def _multiply(block: Array, factor: Value) -> None:
    for row in loop(0, block.shape[0]):
        block[row].store(block[row].load() * factor)
