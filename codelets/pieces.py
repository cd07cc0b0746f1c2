"""Cutting the batch, heads and queries of a call into pieces that are each worth a task.

Without `tile`, pieces come in rounds of one for each worker, and a round takes half the work that
is left. Tasks start large, which keeps them few, and end small, so the workers finish together.
All seconds here are nominal: work divided by the device's peak rate.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from startile.codelets.options import Options
from startile.kernels.tile import Visibility, state_dtype

_SHORTEST_SECONDS = 1e-3
_LONGEST_SECONDS = 0.1
_QUERY_STEP = 128
"""Automatic query tiles are multiples of this. Shorter ones would spend too long copying keys."""
_RUNS_WITH_TILE = 8
"""With `tile`, keys are split until a call has this many independent runs."""
_LANES = 16
"""Fewer queries than this take as long as this many."""
_STAGED_QUERIES = 2048
_SCORE_BYTES = 8 << 20
"""A tile of scores is written once and read twice, so it should stay in the last-level cache."""


@dataclass(frozen=True, slots=True)
class Piece:
    batch: range
    heads: range
    queries: range
    sequence: Visibility
    runs: int = 1
    """Into how many runs its keys should be split, if there are enough of them."""

    @property
    def head_count(self) -> int:
        return len(self.batch) * len(self.heads)

    @property
    def visible(self) -> Visibility:
        return self.sequence.tile(self.queries, range(self.sequence.keys))


class Cutter:
    def __init__(self, options: Options, workers: int, flops_per_second: float) -> None:
        self._options, self._workers = options, workers
        itemsize = state_dtype(options.dtype).itemsize
        flops_per_pair = 2 * max(options.size + options.value_size, 16)
        self._pair_seconds = flops_per_pair / flops_per_second * itemsize / 4
        self._score_elements = _SCORE_BYTES // itemsize
        self._shortest = _SHORTEST_SECONDS * (1 if options.fuse else 3)
        automatic = options.queries if options.fuse else _STAGED_QUERIES
        self._most_queries = options.tile[0] if options.tile else automatic
        per_head = -(-options.queries // max(1, self._most_queries))
        self._query_tiles = options.batch * options.heads * per_head

    def pieces(self) -> Iterator[Piece]:
        options = self._options
        if not options.batch * options.heads * options.queries:
            return
        sequences = list(self._sequences())
        total = sum(len(batch) * options.heads * self._seconds(seen) for batch, seen in sequences)
        left, share, count = total, self._share(total, total, 0), 0

        for batch, sequence in sequences:
            blind = sequence.blind_queries
            if blind < options.queries:
                blind -= blind % (options.tile[0] if options.tile else _QUERY_STEP)
            if blind:
                yield Piece(batch, range(options.heads), range(blind), sequence)
            position = 0
            while blind < options.queries and position < len(batch) * options.heads:
                batches, heads = self._head_span(batch, position, self._heads_in(share, sequence))
                spanned, stop = len(batches) * len(heads), options.queries
                position += spanned
                while stop > blind:  # From the end, where a causal call has its longest rows.
                    start = max(blind, self._query_cut(stop, share / spanned, sequence))
                    queries = range(start, stop)
                    seconds = spanned * self._seconds(sequence.tile(queries, range(options.keys)))
                    runs = self._runs(seconds, share)
                    yield Piece(batches, heads, queries, sequence, runs)
                    left, stop, count = left - seconds, start, count + runs
                    if count >= self._workers:
                        count %= self._workers
                        share = self._share(left, total, count)

    def most_staged_keys(self, piece: Piece) -> int:
        rows = piece.head_count * max(_LANES, len(piece.queries))
        return max(1, self._score_room(piece.visible) // rows)

    def _share(self, left: float, total: float, served: int) -> float:
        """How long each piece of a round should be, when `served` workers already have theirs."""
        options, workers = self._options, self._workers
        if options.tile:
            return min(_SHORTEST_SECONDS, total / (2 * workers))
        # Staged, a piece costs four tasks and three temporaries: ever smaller ones do not pay.
        half = (left if options.fuse else total) / 2
        is_last = workers == 1 or half >= left or half < workers * self._shortest
        fair = left / (workers - served) if is_last else half / workers
        # A little over, so that rounding error does not cost a piece its last head.
        return max(self._shortest / 2, min(1.001 * fair, _LONGEST_SECONDS))

    def _runs(self, seconds: float, share: float) -> int:
        """Keys are split when a piece has too few queries to be cut down to its share."""
        if self._options.tile:
            return -(-_RUNS_WITH_TILE // self._query_tiles)
        return max(1, int(seconds / max(share, self._shortest) + 0.4))

    def _sequences(self) -> Iterator[tuple[range, Visibility]]:
        """Runs of neighbouring sequences that see the same keys."""
        options, start = self._options, 0
        offsets = options.q_offsets or (None,)
        views = [Visibility.of(options.queries, options.keys, offset) for offset in offsets]
        for sequence, alike in itertools.groupby(views):
            count = len(list(alike)) if len(views) > 1 else options.batch
            yield range(start, start + count), sequence
            start += count

    def _seconds(self, visible: Visibility) -> float:
        idle_lanes = max(0, _LANES - visible.queries) * visible.seen_keys
        return (visible.pairs + idle_lanes) * self._pair_seconds

    def _heads_in(self, seconds: float, sequence: Visibility) -> int:
        """How many heads a piece can span in this time, and within the room for its scores."""
        options = self._options
        last_queries = range(options.queries)[-self._most_queries :]
        largest = sequence.tile(last_queries, range(options.keys))
        if options.fuse:
            return int(seconds / self._seconds(largest))
        if options.tile:  # A task is one key tile, but a worker takes a whole chain of them.
            largest = Visibility.of(largest.queries, min(largest.seen_keys, options.tile[1]), None)
            seconds = min(seconds, self._seconds(largest) * self._query_tiles / (2 * self._workers))
        elements = max(_LANES, largest.queries) * max(largest.seen_keys, options.value_size)
        return min(int(seconds / self._seconds(largest)), self._score_room(largest) // elements)

    def _score_room(self, visible: Visibility) -> int:
        """The elements that a tile of scores may have. Its hidden part is never touched."""
        half_hidden = visible.pairs < 0.6 * visible.queries * visible.seen_keys
        return self._score_elements * (2 if half_hidden else 1)

    def _head_span(self, batch: range, position: int, wanted: int) -> tuple[range, range]:
        """Up to `wanted` heads from `position` on, as a box that uses whole key heads, or one."""
        heads, group = self._options.heads, self._options.heads // self._options.kv_heads
        b, h = divmod(position, heads)
        if h == 0 and wanted >= heads:
            return batch[b : b + wanted // heads], range(heads)
        if h % group == 0 and wanted >= group:
            return batch[b : b + 1], range(h, min(heads, h + wanted // group * group))
        return batch[b : b + 1], range(h, h + max(1, min(wanted, group - h % group)))

    def _query_cut(self, stop: int, seconds: float, sequence: Visibility) -> int:
        """Where the query tile that ends at `stop` starts."""
        most, keys = self._most_queries, range(sequence.keys)
        if self._options.tile:
            return (stop - 1) // most * most

        def excess(start: int) -> float:
            return self._seconds(sequence.tile(range(start, stop), keys)) - seconds

        if stop <= most and excess(0) <= seconds / 2:
            return 0
        lowest = max(0, -(-(stop - most) // _QUERY_STEP) * _QUERY_STEP)
        starts = range(lowest, stop, _QUERY_STEP)
        fits = bisect_left(starts, True, key=lambda start: excess(start) <= 0)
        return min(starts[max(0, fits - 1) : fits + 1], key=lambda start: abs(excess(start)))
