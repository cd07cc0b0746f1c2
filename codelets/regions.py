"""The parts of a call's inputs that its tasks may read.

Most of a cache is often unused: it may be unwritten, or change while the call's gradients are still
to come. So whatever checks or saves an input looks only at these parts.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from startile.codelets.options.attention import Options
from startile.codelets.options.layouts import as_bhld, four_axes
from startile.kernels.tile import OPEN, SequenceRow, Visibility
from startile.runtime import incomplete_rows

_Index = tuple[range | None, ...]
"""A range on each axis of (batch, heads, rows, columns). None is the whole axis."""

_GATHERED_BYTES = 1 << 18
_STRIPE = 128
"""Queries whose rows of a mask or a bias are taken together."""


def parts_read(
    options: Options, table: np.ndarray | None, name: str, x: Any, unless_written: bool = False
) -> Iterator[Any]:
    """The parts of the input `name`, with four axes each, or more.

    For a handle they are views, and `unless_written` may leave out some that have all their values.
    For an array they may be small copies.
    """
    indices: Iterable[_Index]
    if name in ("mask", "bias"):
        x = four_axes(x)
        indices = _scores(options, x.shape)
    elif name in ("k", "v") and options.is_paged and options.late_band:
        indices = [()]
    elif name in ("k", "v") and table is not None:
        full, indices = _pages(options, table)
        yield from _whole_pages(x, incomplete_rows(x, full) if unless_written else full)
    elif name in ("q", "k", "v"):
        x, indices = as_bhld(x, options.layout), _rows(options, of_keys=name != "q")
    else:
        x, indices = four_axes(x) if len(x.shape) < 4 else x, [()]
    for index in dict.fromkeys(indices):
        yield x[tuple([slice(None) if n is None else slice(n.start, n.stop) for n in index])]


def _rows(options: Options, of_keys: bool) -> Iterator[_Index]:
    if options.layout == "thd":
        yield from ((None, None, rows) for rows in _packed_rows(options, of_keys))
        return
    for sequence in options.sequences:
        if seen := sequence.visible.seen_keys:
            yield sequence.batch, None, seen if of_keys else range(sequence.visible.queries)


def _packed_rows(options: Options, of_keys: bool) -> Iterator[range]:
    """The keys that some query sees, or the queries of the sequences in which one sees a key."""
    assert options.sequences.table is not None
    rows = SequenceRow(*options.sequences.table.T)
    visible = Visibility(rows.queries, rows.keys, rows.low, rows.high)
    first, stop = visible.span(0, np)[0], visible.span(rows.queries - 1, np)[1]
    is_read = (first < stop) & (rows.queries > 0)
    if of_keys:
        return _joined((rows.key_start + first)[is_read], (rows.key_start + stop)[is_read])
    return _joined(rows.query_start[is_read], (rows.query_start + rows.queries)[is_read])


def _pages(options: Options, table: np.ndarray) -> tuple[np.ndarray, list[_Index]]:
    """Return the sorted numbers of the pages whose slots are all read, and an index for the slots
    that are read in each other page."""
    size, full = options.shapes.keys, [np.zeros(0, np.int64)]
    partial: list[_Index] = []
    for sequence in options.sequences:
        if seen := sequence.visible.seen_keys:
            entries = table[sequence.batch.start : sequence.batch.stop]
            full.append(entries[:, -(-seen.start // size) : seen.stop // size].ravel())
            for entry in {seen.start // size, (seen.stop - 1) // size}:
                slots = range(size)[max(0, seen.start - entry * size) : seen.stop - entry * size]
                if len(slots) < size:
                    partial += [(range(n, n + 1), None, slots) for n in entries[:, entry].tolist()]
    return np.unique(np.concatenate(full)), partial


def _whole_pages(pool: Any, pages: np.ndarray) -> Iterator[Any]:
    """These pages of the pool. Small pages of an array come as gathered copies, which is quicker
    than taking a view of each."""
    together = _GATHERED_BYTES // max(1, math.prod(pool.shape[1:]) * pool.dtype.itemsize)
    if isinstance(pool, np.ndarray) and together > 8:
        return (pool[pages[n : n + together]] for n in range(0, len(pages), together))
    return (pool[run.start : run.stop] for run in _joined(pages, pages + 1))


def _scores(options: Options, shape: tuple[int, ...]) -> Iterator[_Index]:
    reach = max([segment for segment, _ in options.dilation], default=OPEN)
    for sequence in options.sequences:
        visible, offset = sequence.visible, sequence.q_offset
        low, high = max(visible.low, offset - reach), min(visible.high, offset + reach)
        visible, queries = visible._replace(low=low, high=high), range(visible.queries)
        stripe = _STRIPE if shape[2] > 1 else max(1, len(queries))
        for first in queries[::stripe]:
            rows = queries[first : first + stripe]
            if keys := visible.rows(rows).seen_keys:
                spans = zip((sequence.batch, None, rows, keys), shape, strict=True)
                yield tuple([span if length > 1 else None for span, length in spans])


def _joined(starts: np.ndarray, stops: np.ndarray) -> Iterator[range]:
    """The ranges from `starts` to `stops`, with neighbours that adjoin made into one."""
    is_gap = np.ones(len(starts) + 1, bool)
    is_gap[1:-1] = starts[1:] != stops[:-1]
    return map(range, starts[is_gap[:-1]].tolist(), stops[is_gap[1:]].tolist())
