"""Cutting a ragged batch into tasks that each serve a range of sequences.

The work of every sequence is estimated at once with NumPy, and its prefix sum is cut into shares
that shrink from round to round, as in `query_blocks`. The heads of every range are cut alike. A
sequence that is too long to be served whole is left to `query_blocks`, which splits its queries or
its keys.

So the tasks of two calls with equal `RaggedCut.kinds` differ only in their `ranges`.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from startile.codelets.options.attention import Options
from startile.codelets.options.sequences import entries_in_use
from startile.codelets.tiling import costs
from startile.codelets.tiling.costs import FEW_ROWS, LONGEST_SECONDS, SHORTEST_SECONDS, Form
from startile.codelets.tiling.resources import Resources
from startile.kernels.tile import OPEN, SequenceRow, Visibility, power_of_two

_GRAINS_PER_WORKER = 32
"""Heads are cut until no sequence is more than one part in this many of a worker's work."""
_DECODED_PAIRS = 256
"""A sequence with few queries and this many pairs gains enough from `decode` to start a task."""


class SequenceRange(NamedTuple):
    """Neighbouring sequences that share their tasks. Queries and keys count in q and k as stored.
    With a page table, `key_start` and `key_stop` bound the pages in use instead."""

    start: int
    stop: int
    query_start: int
    query_stop: int
    key_start: int
    key_stop: int
    pairs: int
    """How many (query, key) pairs one head sees in all the sequences."""


class RaggedCut(NamedTuple):
    ranges: list[SequenceRange]
    are_narrow: list[bool]
    """For each range, whether all its sequences have few enough queries for `decode`."""
    heads: list[range]
    """Each range has one task for each of these."""
    left_out: list[int]
    """The sequences that are in no range, because they need tasks of their own."""
    seconds: float
    """The nominal time of the whole call."""

    @property
    def kinds(self) -> tuple[int, ...]:
        """All that decides the number of the ranges' tasks, their codelets and their heads."""
        return len(self.heads), *self.are_narrow


def cut_ragged(
    options: Options, form: Form, resources: Resources, prunes: bool = False
) -> RaggedCut | None:
    """None if the call is not ragged, or its tasks cannot be. `prunes` says that a mask will drop
    hidden tiles, which is done only for sequences that have tasks of their own."""
    table, kv_heads, group = options.sequences.table, options.shapes.kv_heads, options.group
    if table is None or not len(table) or not group or not resources.takes_ragged:
        return None
    if form is Form.STAGED or options.tile or options.dilation or options.late_band:
        return None
    rows = SequenceRow(*table.T)
    pairs = _visible_pairs(rows, options)
    work = costs.effective_pairs(pairs * group, rows.queries * group, 1, np.maximum)
    work *= costs.pair_seconds(options, form, resources.flops_per_second)  # For one key head.
    seconds, longest = float(work.sum()) * kv_heads, float(work.max())
    if seconds > costs.MOST_TASKS * LONGEST_SECONDS:
        return None

    workers, grain = 1, LONGEST_SECONDS
    if resources.workers > 1 and seconds >= costs.SHARED_SECONDS:
        workers = min(resources.workers, max(2, math.ceil(2 * seconds / SHORTEST_SECONDS)))
        shortest = min(SHORTEST_SECONDS / 2, seconds / 4)
        grain = min(grain, max(seconds / (_GRAINS_PER_WORKER * workers), shortest))
    limit = max(0 if prunes else min(2 * grain, LONGEST_SECONDS), 1.5 * SHORTEST_SECONDS)

    is_edge, left_out = np.zeros(len(table) + 1, bool), []
    # The queries after the last packed sequence must not get the sinks.
    has_spare_row = options.has_sinks and len(table) > options.grid[0]
    if longest > limit or has_spare_row:
        is_left_out = work > limit
        is_left_out[-1] |= has_spare_row
        is_edge[1:-1] = is_left_out[1:] != is_left_out[:-1]
        work[is_left_out], left_out = 0.0, is_left_out.nonzero()[0].tolist()
        longest = float(work.max())

    heads = _cut_heads(kv_heads, group, longest * kv_heads / grain)
    ends = work.cumsum()
    total = float(ends[-1])
    shares = accumulate(_shares(total * kv_heads, workers, len(heads)))
    is_edge[(ends - work / 2).searchsorted([total * share for share in shares][:-1])] = True
    is_edge[0] = is_edge[-1] = True
    is_wide = None
    if options.grid[2] * group > FEW_ROWS:
        is_wide = rows.queries > FEW_ROWS // group
        is_wide[options.grid[0] :] = False
        is_edge[_changes_of_kernel(is_wide, pairs)] = True

    edges = is_edge.nonzero()[0]
    starts, skipped = edges[:-1], {*left_out}
    wide = [0] * len(starts) if is_wide is None else np.add.reduceat(is_wide, starts).tolist()
    ranges, are_narrow = [], []
    for one, count in zip(_ranges(edges, rows, pairs, options), wide, strict=True):
        if one.start not in skipped and one.query_start < one.query_stop:
            ranges.append(one)
            are_narrow.append(not count)
    return RaggedCut(ranges, are_narrow, heads, left_out, seconds)


def _visible_pairs(rows: SequenceRow, options: Options) -> np.ndarray:
    """For one head of each sequence. They are floats, since they could overflow an int64."""
    if not options.needs_positions:
        pairs = rows.queries * rows.keys.astype(float)
    elif options.grid[2] == 1:
        seen = np.minimum(rows.high + 1, rows.keys) - np.maximum(rows.low, 0)
        pairs = rows.queries * np.maximum(seen, 0.0)
    else:
        columns = rows.queries, rows.keys, rows.low, rows.high
        pairs = Visibility(*np.array(columns, float)).band_pairs(np)
    return np.asarray(pairs)


def _cut_heads(kv_heads: int, group: int, least_parts: float) -> list[range]:
    """At least so many ranges of query heads, if there are enough. Equal ones are preferred."""
    least = min(kv_heads, power_of_two(math.ceil(least_parts)))
    parts = next((n for n in range(least, 2 * least) if kv_heads % n == 0), least)
    edges = [kv_heads * n // parts * group for n in range(parts + 1)]
    return [range(*ends) for ends in pairwise(edges)]


def _shares(seconds: float, workers: int, head_parts: int) -> Iterator[float]:
    """The fraction of the work in each range. A round gives every worker as many tasks as the
    others, and takes half of the work that is left."""
    tasks, left = math.lcm(workers, head_parts), 1.0
    while left:
        is_last = workers == 1 or left * seconds < 2 * tasks * SHORTEST_SECONDS
        share = left if is_last else left / 2
        repeats = power_of_two(math.ceil(share * seconds / (tasks * LONGEST_SECONDS)))
        count = repeats * tasks // head_parts
        yield from [share / count] * count
        left -= share


def _changes_of_kernel(is_wide: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The sequences at which a task should start, so that `flash` and `decode` each get their own
    kind of sequence. Those with little work may go to either."""
    decided = (is_wide | (pairs >= _DECODED_PAIRS)).nonzero()[0]
    kinds = is_wide[decided]
    changes: np.ndarray = decided[1:][kinds[1:] != kinds[:-1]]
    return changes


def _ranges(
    edges: np.ndarray, rows: SequenceRow, pairs: np.ndarray, options: Options
) -> Iterator[SequenceRange]:
    """The range between each edge and the next."""
    starts, stops = edges[:-1], edges[1:]
    if options.sequences.page_table is None:
        key_starts = rows.key_start[starts]
        key_stops = np.maximum.reduceat(rows.key_start + rows.keys, starts)
    else:
        key_starts, key_stops = _page_bounds(starts, rows, options)
    queries = rows.query_start[starts], (rows.query_start + rows.queries)[stops - 1]
    columns = starts, stops, *queries, key_starts, key_stops, np.add.reduceat(pairs, starts)
    return map(SequenceRange._make, np.array(columns, np.int64).T.tolist())


def _page_bounds(
    starts: np.ndarray, rows: SequenceRow, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """For each range, its lowest page and one more than its highest. Both are 0 if it has none."""
    table = options.sequences.page_table
    assert table is not None
    in_use = entries_in_use(rows, options.shapes.keys)[: len(table)]
    lowest, highest = np.full(len(rows.keys), OPEN), np.full(len(rows.keys), -1)
    table.min(1, out=lowest[: len(table)], initial=OPEN, where=in_use)
    table.max(1, out=highest[: len(table)], initial=-1, where=in_use)
    stops = np.maximum.reduceat(highest, starts) + 1
    return np.minimum(np.minimum.reduceat(lowest, starts), stops), stops
