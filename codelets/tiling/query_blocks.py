"""Cutting the batch, heads and queries of a call into blocks that are each worth a task.

Without `tile`, blocks come in rounds of one for each worker, and a round takes half the work that
is left. Tasks start large, which keeps them few, and end small, so the workers finish together. All
seconds here are the nominal ones of `costs`.

Query heads that share a key head stay together, as a *unit*, so that their keys are read once.
Dilation gives each head other keys, and then a unit is one head.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

from startile.codelets.options.attention import Options
from startile.codelets.options.sequences import Sequence
from startile.codelets.tiling import dilation
from startile.codelets.tiling.costs import (
    LANES,
    LONGEST_SECONDS,
    MOST_TASKS,
    SHORTEST_SECONDS,
    SHORTEST_STEP_SECONDS,
    SMALL_SECONDS,
    TEAM_SECONDS,
    Form,
    effective_pairs,
    pair_seconds,
)
from startile.codelets.tiling.coverage import UnhiddenPairs
from startile.codelets.tiling.limits import TileLimits
from startile.codelets.tiling.resources import Resources
from startile.kernels.expressions.sparsity import BlockTable
from startile.kernels.tile import Visibility, state_dtype
from startile.runtime import ArgumentError

_ROW_STEP = 128
"""Automatic tiles have a multiple of this many rows. Fewer would spend too long copying keys."""
_WORKERS_WITH_TILE = 32
"""With `tile` a plan is the same on every machine: it is made for this many workers."""
_SPLITS_WITH_TILE = 8
"""With `tile`, keys are split until a call has this many independent splits."""
_CUT_QUERIES = 32
"""A block that two workers share is cut at a multiple of this."""
_BLOCKS_BETWEEN_EDGES = 8
"""Ring attention gives each worker this many blocks, so that moving whole ones evens the work."""
_STAGED_ROWS = 2048
_DILATED_ROWS = 16384
"""Each pattern keeps a partial output for every row of a block."""
_SCORE_BYTES = 8 << 20
"""A tile of scores is written once and read twice, so it should stay in the last-level cache."""


@dataclass(frozen=True, slots=True)
class QueryBlock:
    """A box of batch, heads and queries, with the nominal time that it takes."""

    sequence: Sequence
    batch: range
    heads: range
    queries: range
    seconds: float
    splits: int
    """Into how many splits its keys should go, if there are enough of them."""
    abreast: float = math.inf
    """About how many blocks its unit is cut into."""

    @property
    def head_count(self) -> int:
        return len(self.batch) * len(self.heads)


class QueryCutter:
    """Cuts some of a call's sequences into query blocks."""

    def __init__(
        self,
        options: Options,
        form: Form,
        resources: Resources,
        sequences: Iterable[Sequence],
        table: BlockTable | None = None,
    ) -> None:
        self._unhidden = table and UnhiddenPairs(table, options.grid)
        self._options, self._form, shapes = options, form, options.shapes
        self.workers = _WORKERS_WITH_TILE if options.tile else resources.workers
        self.limits = TileLimits(
            options, resources.task_bytes, form is Form.STAGED, form is Form.BACKWARD
        )
        self._is_one_cpu = resources.takes_ragged
        """Whether all the workers are CPU cores with one memory, for which a task costs least."""
        itemsize = state_dtype(options.dtype).itemsize
        self._pair_seconds = pair_seconds(options, form, resources.flops_per_second)
        self._score_elements = _SCORE_BYTES // itemsize
        self._shortest = SHORTEST_SECONDS * (3 if form is Form.STAGED else 1)

        rate = max([1, *(r for _, r in options.dilation)])
        self._heads_differ = rate > 1
        self._unit = 1 if self._heads_differ else max(1, options.group)
        self._units = shapes.heads // self._unit
        rows = _STAGED_ROWS if form is Form.STAGED else _DILATED_ROWS if options.dilation else None
        automatic = self._queries_in(rows) if rows else shapes.queries
        fitting = self.limits.most_queries(self._unit)
        self._most_queries = options.tile[0] if options.tile else max(1, min(automatic, fitting))
        self._most_rows = min(fitting, automatic) if rows else fitting
        """The most queries of a block, summed over its units."""
        self._query_step = min(fitting, self._queries_in(min(_ROW_STEP * rate, _STAGED_ROWS)))

        self._sequences = [one for one in sequences if one.visible.queries]
        self._query_tiles = self._units * sum(
            len(one.batch) * -(-one.visible.queries // self._most_queries)
            for one in self._sequences
        )
        self._unit_seconds = [self._seconds(s, range(s.visible.queries)) for s in self._sequences]
        each = zip(self._sequences, self._unit_seconds, strict=True)
        self.seconds = self._units * sum(len(one.batch) * seconds for one, seconds in each)
        self.is_small = (
            form is not Form.STAGED and self.seconds < SMALL_SECONDS and not options.tile
        )
        self._small_parts = 1
        """Into how many parts a small call goes. Each has whole units, so the bits are the same."""
        if resources.has_team and form is Form.FUSED and len(self._sequences) == 1:
            units = self._units * len(self._sequences[0].batch)
            self._small_parts = max(1, min(self.workers, units, int(self.seconds / TEAM_SECONDS)))
        is_cut_finely = options.tile or options.dilation or resources.task_bytes < math.inf
        may_be_many = is_cut_finely or self.seconds > LONGEST_SECONDS
        if may_be_many and (tasks := self.least_tasks()) > MOST_TASKS:
            self._refuse(tasks)

    def blocks(self) -> Iterator[QueryBlock]:
        """The blocks, in rounds that shrink."""
        left, share, served = self.seconds, self._share(self.seconds, 0), 0
        even_share = None
        for sequence, unit_seconds in zip(self._sequences, self._unit_seconds, strict=True):
            position = 0
            while position < len(sequence.batch) * self._units:
                batch, heads = self._span(sequence.batch, position, self._units_in(share, sequence))
                spanned, stop = len(batch) * len(heads) // self._unit, sequence.visible.queries
                position += spanned
                # In a backward pass the blocks of one unit add to the same dk, so they wait for
                # each other. Units stay whole while they can. All the rest are cut to one even
                # share, so that several run side by side.
                is_long = unit_seconds > 1.001 * self.seconds / self.workers
                is_scarce = left < 0.999 * (self.workers - served) * unit_seconds
                if even_share is None and (is_long or is_scarce):
                    even_share = max(self._shortest / 2, 1.001 * left / self.workers)
                while stop:  # From the end, where a causal call has its longest rows.
                    allowed = share / spanned
                    if self._form is Form.BACKWARD:
                        allowed = unit_seconds if even_share is None else even_share / spanned
                    queries = range(self._query_cut(stop, allowed, sequence), stop)
                    seconds = spanned * self._seconds(sequence, queries)
                    splits = self._splits(seconds, share, sequence)
                    abreast = unit_seconds / allowed
                    yield QueryBlock(sequence, batch, heads, queries, seconds, splits, abreast)
                    left, stop, served = left - seconds, queries.start, served + splits
                    if served >= self.workers:
                        served %= self.workers
                        share = self._share(left, served)

    def blocks_between(self, axes: list[list[int]], shards: int) -> Iterator[QueryBlock]:
        """The blocks for ring attention. None crosses an edge that `axes` lists for the batch, the
        heads or the queries, and each has a task's worth of work on each of so many `shards` of
        keys."""
        per_task = self.seconds / (_BLOCKS_BETWEEN_EDGES * self.workers * shards)
        # One client places the tasks of all the workers, so with more of them tasks are longer.
        least, most = self._shortest * self.workers / 2, LONGEST_SECONDS * max(1, self.workers / 8)
        seconds = shards * min(max(per_task, least), most)
        for box in self.boxes_between(axes):
            yield from self.halves(box, seconds)

    def boxes_between(self, axes: list[list[int]]) -> Iterator[QueryBlock]:
        """The largest blocks that cross none of the edges in `axes`."""
        batch_edges, head_edges, query_edges = axes
        head_edges = sorted({edge // self._unit * self._unit for edge in head_edges})
        for sequence in self._sequences:
            edges = [edge - sequence.query_start for edge in query_edges]
            for batch, heads, queries in itertools.product(
                _between(sequence.batch, batch_edges),
                _between(range(self._options.shapes.heads), head_edges),
                _between(range(sequence.visible.queries), edges),
            ):
                yield self._timed(QueryBlock(sequence, batch, heads, queries, 0.0, 1))

    def cut_off(self, block: QueryBlock, seconds: float) -> list[QueryBlock]:
        """The block in parts, of which the first takes about `seconds`, or less if it is then whole
        sequences or heads. The block alone if it is too small to cut."""
        axis, step = "queries", _CUT_QUERIES
        if len(block.batch) > 1 or len(block.heads) > self._unit:
            axis, step = ("batch", 1) if len(block.batch) > 1 else ("heads", self._unit)
        whole: range = getattr(block, axis)

        def part(span: range) -> QueryBlock:
            return self._timed(replace(block, **{axis: span}))  # type: ignore[arg-type]

        if not (cuts := range(step, len(whole), step)):
            return [block]
        fitting = bisect_left(cuts, True, key=lambda n: part(whole[:n]).seconds > 1.01 * seconds)
        if not fitting and axis != "queries":  # Even one is too long, so its queries are cut too.
            return [*self.cut_off(part(whole[:step]), seconds), part(whole[step:])]
        middle = cuts[max(0, fitting - 1)]
        return [part(whole[:middle]), part(whole[middle:])]

    def _timed(self, block: QueryBlock) -> QueryBlock:
        units = block.head_count // self._unit
        return replace(block, seconds=units * self._seconds(block.sequence, block.queries))

    def halves(self, block: QueryBlock, most_seconds: float) -> Iterator[QueryBlock]:
        """Halve a block until its parts fit in memory, and in `most_seconds`."""
        sequence, queries, tile = block.sequence, block.queries, self._options.tile
        units = block.head_count // self._unit
        seconds = units * self._seconds(sequence, queries)
        fits = not self._heads_differ and units * len(queries) <= self._most_rows
        step = tile[0] if tile else min(self._query_step, self._most_queries)
        if units > 1 and (seconds > most_seconds or not fits):
            axis, step = ("batch", 1) if len(block.batch) > 1 else ("heads", self._unit)
        elif len(queries) > self._most_queries or (seconds > most_seconds and len(queries) > step):
            axis = "queries"
        else:
            yield replace(block, seconds=seconds)
            return
        whole: range = getattr(block, axis)
        middle = -(-len(whole) // step) // 2 * step
        for half in (whole[:middle], whole[middle:]):
            yield from self.halves(replace(block, **{axis: half}), most_seconds)  # type: ignore[arg-type]

    def most_staged_keys(self, block: QueryBlock, visible: Visibility) -> int:
        rows = block.head_count * max(LANES, visible.queries)
        return max(1, self._most_scores(visible) // rows)

    def least_tasks(self) -> int:
        """About the fewest tasks that the call can take, before a mask prunes any."""
        options, tile, share = self._options, self._options.tile, self._share(self.seconds, 0)
        longest = self.limits.most_keys(1, range(self._unit), range(1))
        if tile and self._form is not Form.FUSED:
            longest = min(longest, tile[1])
        elif self._form is Form.STAGED:
            longest = min(longest, 2 * self._score_elements // self._most_queries)
        # Where a pattern's rate does not divide its segment, each segment has tasks of its own.
        segments = [segment for segment, rate in options.dilation if segment % rate]
        tasks = 0
        for sequence in self._sequences:
            queries, keys = sequence.visible[:2]
            rows = min(queries, self._most_queries)
            pairs = dilation.pairs(sequence, options.dilation, range(queries))
            in_segments = sum([min(queries, keys) // segment for segment in segments])
            of_one_unit = max(-(-queries // rows), pairs // (rows * max(1, longest)), in_segments)
            together = max(1, self._units_in(share, sequence))
            tasks += of_one_unit * -(-len(sequence.batch) * self._units // together)
        return tasks * (3 if self._form is Form.STAGED else 1)

    def _refuse(self, tasks: int) -> NoReturn:
        options = self._options
        remedy = "split it into several calls"
        if options.tile:
            remedy = f"give a larger tile than {options.tile}, or none"
        elif any(segment % rate for segment, rate in options.dilation):
            remedy = "give dilation rates that divide their segments"
        elif self.limits.most_keys(1, range(1), range(1)) < options.grid[3]:
            remedy = "give the runtime more memory"
        problem = f"this call would take about {tasks:.1e} tasks, and {MOST_TASKS:,} is the most"
        raise ArgumentError(f"{problem}: {remedy}")

    def _queries_in(self, rows: int) -> int:
        return max(1, rows // self._unit // LANES) * LANES

    def _share(self, left: float, served: int) -> float:
        """How long each block of a round should take, when `left` seconds of work remain and
        `served` workers already have their blocks."""
        workers = self.workers
        if self._options.tile:
            return min(SHORTEST_SECONDS, self.seconds / (2 * workers))
        if self.is_small:
            parts = self._small_parts
            return LONGEST_SECONDS if parts == 1 else 1.001 * self.seconds / parts
        # Staged, a block costs four tasks and three temporaries: ever smaller ones do not pay.
        half = (self.seconds if self._form is Form.STAGED else left) / 2
        is_last = workers == 1 or half >= left or half < workers * self._shortest
        fair = left / (workers - served) if is_last else half / workers
        # A little over, so that rounding error does not cost a block its last head.
        return max(self._shortest / 2, min(1.001 * fair, LONGEST_SECONDS))

    def _splits(self, seconds: float, share: float, sequence: Sequence) -> int:
        """Into how many splits a block's keys should go. They are split when the block has too few
        queries to be cut down to its share."""
        if self._form is Form.BACKWARD:
            return 1
        if self._options.tile:
            return -(-_SPLITS_WITH_TILE // self._query_tiles)
        length = max(share, self._shortest)
        is_step = self._form is Form.FUSED and sequence.visible.queries == 1
        if is_step and self._is_one_cpu and not self.is_small:
            length = min(length, max(self.seconds / self.workers, SHORTEST_STEP_SECONDS))
        return max(1, int(seconds / length + 0.4))

    def _seconds(self, sequence: Sequence, queries: range) -> float:
        """The nominal time of these queries, for one unit."""
        patterns, rows = self._options.dilation, self._unit * len(queries)
        pairs = dilation.pairs(sequence, patterns, queries)
        pairs = pairs if self._unhidden is None else min(pairs, self._unhidden.of(queries))
        pairs = self._unit * (band_of(pairs) if sequence.visible.queries == 1 else pairs)
        return float(effective_pairs(pairs, rows, max(1, len(patterns))) * self._pair_seconds)

    def _units_in(self, seconds: float, sequence: Sequence) -> int:
        """How many units a block can span in this time, and within the memory for its scores."""
        options = self._options
        if self._heads_differ:
            return 1
        last_queries = range(sequence.visible.queries)[-self._most_queries :]
        unit_seconds = self._seconds(sequence, last_queries)
        largest = sequence.visible.rows(last_queries)
        keys = max(1, len(largest.seen_keys))
        fitting = self.limits.most_units(self._unit, len(last_queries), sequence.visible.keys)
        if self._form is not Form.STAGED:
            return min(int(seconds / unit_seconds), fitting)
        if options.tile:  # A task is one key tile, but a worker takes a whole chain of them.
            unit_seconds, keys = unit_seconds * min(1, options.tile[1] / keys), options.tile[1]
            seconds = min(seconds, unit_seconds * self._query_tiles / (2 * self.workers))
        elements = self._unit * max(LANES, largest.queries) * max(keys, options.shapes.value_size)
        return min(int(seconds / unit_seconds), self._most_scores(largest) // elements, fitting)

    def _most_scores(self, visible: Visibility) -> int:
        """How many elements a tile of scores may have. A tile that is half hidden may have twice as
        many, since its hidden part is never touched."""
        half_hidden = visible.pairs < 0.6 * visible.queries * len(visible.seen_keys)
        return self._score_elements * (2 if half_hidden else 1)

    def _span(self, batch: range, position: int, wanted: int) -> tuple[range, range]:
        """Up to `wanted` units from `position` on, or one, as a box of sequences and heads."""
        b, first = divmod(position, self._units)
        count = wanted // self._units if first == 0 and wanted >= self._units else 1
        last = min(self._units, first + max(1, wanted))
        return batch[b : b + count], range(first * self._unit, last * self._unit)

    def _query_cut(self, stop: int, seconds: float, sequence: Sequence) -> int:
        """Where the query tile that ends at `stop` starts."""
        most, step = self._most_queries, self._query_step
        if self._options.tile:
            return (stop - 1) // most * most

        def excess(start: int) -> float:
            return self._seconds(sequence, range(start, stop)) - seconds

        if stop <= most and (stop <= step or excess(0) <= seconds / 2):
            return 0
        starts = range(max(0, -(-(stop - most) // step) * step), stop, step)
        fits = bisect_left(starts, True, key=lambda start: excess(start) <= 0)
        return min(starts[max(0, fits - 1) : fits + 1], key=lambda start: abs(excess(start)))


def band_of(keys: int) -> int:
    """Round up the number of keys that a lone query sees, to a multiple of 64 or by less than a
    quarter. A call is cut as if it had so many, so many steps of decoding in a row get the same
    tasks."""
    step = max(64, 1 << max(0, keys.bit_length() - 3))
    return -(-keys // step) * step


def _between(whole: range, edges: list[int]) -> list[range]:
    inner = [edge for edge in edges if whole.start < edge < whole.stop]
    ends = itertools.pairwise([whole.start, *inner, whole.stop])
    return [range(start, stop) for start, stop in ends if start < stop]
