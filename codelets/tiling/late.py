"""The fused plan of a call with *late* lengths, which are read only when its tasks run.

The work cannot be shared out by sequence, since any one of them may turn out to be the longest. So
every task serves all the sequences, with an equal share of the heads or of each sequence's keys.
The tasks are then equally long, whatever the lengths are.
"""

import itertools
import json
import math
from collections.abc import Iterator

from startile.codelets.options.sequences import Sequence
from startile.codelets.tiling import costs
from startile.codelets.tiling.costs import FEW_ROWS, LONGEST_SECONDS, SHARED_SECONDS
from startile.codelets.tiling.plan import Plan, as_slice, ends_of
from startile.codelets.tiling.tiles import KeyTile, KVSplit, QueryTile

_MOST_KEYS = 1 << 16
"""A sequence with room for more is planned for as if it had so many. That fills any machine."""
_LEAST_KEYS, _LEAST_QUERIES = 256, 128
"""For a task of their own."""
_TASK_SECONDS, _MOST_ROUNDS = 4e-3, 8
"""A worker gets a task for each so many seconds of its work, up to this many."""


class LatePlan(Plan):
    def count_work(self) -> None:
        """Set `is_brief`, for the longest sequences that there may be."""
        sequences = [one for one in self.options.sequences if one.visible.queries]
        self._seconds = [(one, self._seconds_of(one)) for one in sequences]
        self.is_brief = sum([seconds for _, seconds in self._seconds]) < SHARED_SECONDS

    def can_be_recorded(self) -> bool:
        return len(self._seconds) <= self.most_kept

    def cut(self) -> Iterator[QueryTile]:
        total = sum([seconds for _, seconds in self._seconds])
        for sequence, seconds in self._seconds:
            batch, heads, queries, splits = self._parts(sequence, seconds, total)
            for axes in itertools.product(batch, heads, queries):
                yield self._tile(sequence, *axes, splits)

    def _planned_keys(self, sequence: Sequence) -> int:
        band, (queries, keys) = self.options.late_band, sequence.visible[:2]
        assert band is not None
        return int(min(keys, band.left + band.right + queries, _MOST_KEYS))

    def _seconds_of(self, sequence: Sequence) -> float:
        options, rows = self.options, self.options.group * sequence.visible.queries
        pairs = costs.effective_pairs(rows * self._planned_keys(sequence), rows, 1)
        each = costs.pair_seconds(options, self.form, self.resources.flops_per_second)
        return float(len(sequence.batch) * options.shapes.kv_heads * pairs * each)

    def _parts(
        self, sequence: Sequence, seconds: float, total: float
    ) -> tuple[list[range], list[range], list[range], int]:
        """The ranges of the batch, the key heads and the queries, and the number of splits."""
        kv_heads, workers = self.options.shapes.kv_heads, self.resources.workers
        queries, tasks = sequence.visible.queries, math.ceil(seconds / LONGEST_SECONDS)
        if not self.is_brief and workers > 1:
            busy = min(workers, int(2 * total / SHARED_SECONDS))
            rounds = min(math.ceil(total / (busy * _TASK_SECONDS)), _MOST_ROUNDS)
            tasks = max(tasks, math.ceil(busy * rounds * (seconds / total)))
        heads = math.gcd(kv_heads, tasks)
        if self.is_brief and self.resources.has_team:  # Whole heads, so that the bits are the same.
            heads = max(1, min(kv_heads, workers, int(seconds / costs.TEAM_SECONDS)))
        counts, left = [], -(-tasks // heads)
        keys = self._planned_keys(sequence)
        for most in (queries // _LEAST_QUERIES, keys // _LEAST_KEYS, len(sequence.batch)):
            counts.append(max(1, min(left, most)))
            left = -(-left // counts[-1])
        return (
            _even(sequence.batch, counts[2]),
            _even(range(kv_heads), heads),
            _even(range(queries), counts[0]),
            counts[1],
        )

    def _tile(
        self, sequence: Sequence, batch: range, kv_heads: range, queries: range, splits: int
    ) -> QueryTile:
        options, group, keys = self.options, self.options.group, range(sequence.visible.keys)
        heads = range(kv_heads.start * group, kv_heads.stop * group)
        axes = {"batch": batch, "heads": heads, "queries": queries}
        where = {"grid": options.grid} | {name: ends_of(span) for name, span in axes.items()}
        pairs = len(batch) * len(queries) * self._planned_keys(sequence) // splits
        args = self.all_args({"queries": len(queries), "keys": len(keys), "pairs": pairs})
        if options.needs_origin:
            args |= {"batch": batch.start, "head": heads.start, "query": queries.start}
        tag, is_narrow = (
            json.dumps(where | {"keys": (0, len(keys))}),
            len(queries) * group <= FEW_ROWS,
        )
        spans = (
            [KeyTile(as_slice(keys), args, tag, (n, splits)) for n in range(splits)] if keys else []
        )
        rows = as_slice(queries), slice(None)
        return QueryTile(
            sequence, as_slice(batch), as_slice(heads), as_slice(kv_heads), as_slice(queries),
            tuple(KVSplit(n, *rows, (span,), is_narrow) for n, span in enumerate(spans)),
            len(spans), options.has_sinks or len(spans) != 1, json.dumps(where),
        )  # fmt: skip


def _even(whole: range, parts: int) -> list[range]:
    edges = [len(whole) * n // parts for n in range(parts + 1)]
    return [whole[start:stop] for start, stop in itertools.pairwise(edges) if start < stop]
