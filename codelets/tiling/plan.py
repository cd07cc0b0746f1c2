"""Cutting an attention call into tiles.

A plan follows from the options, the mask and the device's nominal rates, never from timings, so a
repeated call gives the same bits. With `tile` given it does not depend on the workers either,
unless a task would not fit in their memory.

`ragged` groups short sequences of unequal lengths into tasks. For all other sequences,
`query_blocks` cuts the batch, heads and queries, and this module cuts each block's keys.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from startile.codelets.options.attention import Options
from startile.codelets.options.sequences import Sequence
from startile.codelets.tiling.args import TILE_ARGS
from startile.codelets.tiling.costs import (
    FEW_ROWS,
    LONGEST_SECONDS,
    SHORTEST_SECONDS,
    SMALL_SECONDS,
    Form,
)
from startile.codelets.tiling.coverage import Mask, MaskCoverage, coverage_of
from startile.codelets.tiling.dilation import DilatedSegment, segments
from startile.codelets.tiling.query_blocks import QueryBlock, QueryCutter
from startile.codelets.tiling.ragged import SequenceRange, cut_ragged
from startile.codelets.tiling.resources import Resources
from startile.codelets.tiling.tiles import KeyTile, KVSplit, QueryTile
from startile.kernels.expressions.sparsity import BlockTable
from startile.kernels.tile import Origin, Visibility

_KEPT_TILES, _KEPT_TILES_PER_WORKER = 512, 64
"""A plan with more tiles than both is made as it is submitted, which costs little beside running
it. More workers run it sooner, so they need more to be kept."""
_BYTES_PER_TILE = 1500
_MASKED_KEYS = 512
"""A fused split is broken where a mask hides this many keys together."""
_PIPELINE_DEPTH = 4
"""Key tiles for each of one head's backward blocks, which follow each other over the keys."""


class Plan:
    """The query tiles of one pass of a call, which are made as they are iterated over."""

    def __init__(
        self,
        options: Options,
        form: Form,
        resources: Resources,
        mask: Mask | None = None,
    ) -> None:
        self.options, self.form, self.resources = options, form, resources
        self.most_kept = max(_KEPT_TILES, _KEPT_TILES_PER_WORKER * resources.workers)
        self.is_brief = False
        """Whether the whole call is too short to be worth sharing among workers."""
        self.mask = mask
        self._tiles: list[QueryTile] | None = None
        self.count_work()
        is_serial = resources.workers == 1 and options.tile is None and form is not Form.STAGED
        self.is_small = self.is_brief or is_serial
        """Whether it is quicker to run on the calling thread than to hand over."""

    def count_work(self) -> None:
        """Prepare to `cut` the call, and set `is_brief`."""
        options, form, resources, mask = self.options, self.form, self.resources, self.mask
        self.ragged = cut_ragged(options, form, resources, prunes=mask is not None)
        sequences = options.sequences
        others = sequences if self.ragged is None else sequences.at(self.ragged.left_out)
        table = mask if isinstance(mask, BlockTable) else None
        self.cutter = QueryCutter(options, form, resources, others, table)
        self.is_brief = self.ragged.seconds < SMALL_SECONDS if self.ragged else self.cutter.is_small
        is_all_ragged = self.ragged is not None and not self.ragged.left_out
        self._coverage = None if mask is None or is_all_ragged else coverage_of(mask)
        self.workers = self.cutter.workers

    def can_be_recorded(self) -> bool:
        """Whether its tasks can serve later calls: no mask prunes them, and they are few. Those
        that a block table prunes serve the calls that have the same table."""
        if (
            isinstance(self._coverage, MaskCoverage)
            or self.cutter.least_tasks() > 3 * self.most_kept
        ):
            return False
        return all(size <= self.most_kept for size in itertools.accumulate(map(_size, self)))

    @property
    def kept_bytes(self) -> int | None:
        """About how much memory it takes with its options, once it has been iterated over and has
        kept its tiles. None before that, and if it cannot serve later calls."""
        if self._tiles is None or self.mask is not None:
            return None
        tiles = 1 + sum(map(_size, self._tiles))
        return _BYTES_PER_TILE * tiles + self.options.sequences.nbytes

    def __iter__(self) -> Iterator[QueryTile]:
        if self._tiles is not None:
            yield from self._tiles
            return
        kept, size = [], 0
        for tile in with_first_marked(self.cut()):
            yield tile
            if (size := size + _size(tile)) <= self.most_kept:
                kept.append(tile)
        if size <= self.most_kept:
            self._tiles = kept

    def count_tasks(self) -> int:
        stages = 3 if self.form is Form.STAGED else 1
        return sum(t.merged + stages * sum(len(split.tiles) for split in t.splits) for t in self)

    def cut(self) -> Iterator[QueryTile]:
        """The query tiles, with those of long sequences first."""
        for block in self.cutter.blocks():
            yield self.query_tile(block, self.segments_of(block))
        if ragged := self.ragged:
            for part, is_narrow in zip(ragged.ranges, ragged.are_narrow, strict=True):
                yield from (self._ragged_tile(part, heads, is_narrow) for heads in ragged.heads)

    def segments_of(self, block: QueryBlock) -> Iterator[DilatedSegment]:
        return segments(block.sequence, self.options.dilation, block.heads.start, block.queries)

    def query_tile(self, block: QueryBlock, found: Iterable[DilatedSegment]) -> QueryTile:
        """The query tile of a block, with splits that cover the keys of the segments `found`."""
        options = self.options
        axes = {"batch": block.batch, "heads": block.heads, "queries": block.queries}
        where = {"grid": options.grid} | {name: ends_of(span) for name, span in axes.items()}
        splits: list[KVSplit] = []
        slots = 0
        for _, of_pattern in itertools.groupby(found, lambda segment: segment.pattern):
            first_slot = slots
            for segment in of_pattern:
                rows = as_slice(segment.queries, -block.queries.start)
                is_narrow = len(segment.queries) * min(len(block.heads), options.group) <= FEW_ROWS
                for slot, chain in enumerate(self._chains(block, segment), first_slot):
                    tiles = [self._key_tile(block, segment, *link, where) for link in chain]
                    if self.form is Form.STAGED:
                        tiles[0].args["first"] = True
                    queries = as_slice(segment.queries)
                    splits.append(KVSplit(slot, queries, rows, tuple(tiles), is_narrow))
                    slots = max(slots, slot + 1)

        whole = len(splits) == 1 and splits[0].queries == as_slice(block.queries)
        merged = self.form is Form.STAGED or options.has_sinks or not whole
        batch, heads, queries = map(as_slice, axes.values())
        kv_heads = slice(heads.start // options.group, _ceil(heads.stop, options.group))
        return QueryTile(
            block.sequence, batch, heads, kv_heads, queries,
            tuple(splits), slots, merged, json.dumps(where),
        )  # fmt: skip

    def _chains(
        self, block: QueryBlock, segment: DilatedSegment
    ) -> Iterator[list[tuple[range, float]]]:
        """The key tiles of each split. A tile is a range of the segment's keys, and the share of
        its rectangle that will be computed."""
        limits = self.cutter.limits
        fitting = limits.most_keys(len(block.batch), block.heads, block.queries, segment.keys.step)
        splits = max(block.splits, limits.least_splits(len(segment.keys), fitting))
        length, aligned = self._tile_length(block, segment, splits, fitting)
        before = segment.keys.start // segment.keys.step % length if aligned else 0
        starts: Any = range(-before, len(segment.keys), length)

        def keys(first: int, last: int) -> range:
            return range(max(0, first), min(last + length, len(segment.keys)))

        if self._coverage is not None:
            stripes = self._coverage.stripes(block.batch, block.heads, segment)
            seen = np.logical_or.reduceat(stripes.seen_keys(), np.maximum(starts, 0))
            starts = list(itertools.compress(starts, seen))

        count = min(splits, len(starts))
        for n in range(count):
            split = starts[len(starts) * n // count : len(starts) * (n + 1) // count]
            if self.form is not Form.FUSED:
                chains = [[keys(start, start) for start in split]]
            else:
                chains = [[keys(*ends)] for ends in _unbroken(split, length)]
            for chain in chains:
                yield [(k, 1.0) if self._coverage is None else stripes.trim(k) for k in chain]

    def _tile_length(
        self, block: QueryBlock, segment: DilatedSegment, splits: int, fitting: int
    ) -> tuple[int, bool]:
        """Return the keys in a tile, and whether tiles lie on a grid that starts at key 0. Such a
        grid lines up the tiles of different blocks."""
        keys = len(segment.keys)
        if tile := self.options.tile:
            return min(tile[1], segment.keys.stop), True
        if self.form is Form.BACKWARD:
            most = min(fitting, math.ceil(keys * LONGEST_SECONDS / block.seconds))
            if len(block.queries) == block.sequence.visible.queries or self.workers == 1:
                return _ceil(keys, _ceil(keys, most)), False
            abreast = max(1, round(min(block.abreast, self.workers)))
            even = _ceil(block.sequence.visible.keys, _PIPELINE_DEPTH * abreast)
            least = math.ceil(keys * SHORTEST_SECONDS / block.seconds)
            return min(fitting, max(min(even, most), least)), True
        if self.form is Form.STAGED:
            most = self.cutter.most_staged_keys(block, segment.visible)
        else:
            # Kernels skip what a block table hides, so breaks would spare only moving those keys.
            skips = isinstance(self.mask, BlockTable) and self.resources.takes_ragged
            most = keys if self._coverage is None or skips else _MASKED_KEYS
        return _ceil(keys, splits * _ceil(keys, splits * min(most, fitting))), False

    def _key_tile(
        self,
        block: QueryBlock,
        segment: DilatedSegment,
        keys: range,
        share: float,
        where: dict[str, Any],
    ) -> KeyTile:
        options, queries = self.options, segment.queries
        visible = segment.visible.tile(range(len(queries)), keys)
        keys = segment.keys[keys.start : keys.stop]
        args = visible._asdict() | {"step": keys.step}
        if options.needs_origin:  # Left out where it can be, so that like tiles have equal args.
            corner = block.batch.start, block.heads.start, queries.start, keys.start
            args |= Origin(*corner, keys.step, block.sequence.q_offset)._asdict()
        if options.late_band:
            args["pairs"] = len(block.batch) * visible.pairs
        if share < 1:
            eighths = math.ceil(8 * share * len(queries) * len(keys) / max(1, visible.pairs))
            args["density"] = min(eighths / 8, 1.0)
        tag = where | {"queries": ends_of(queries), "keys": ends_of(keys)}
        return KeyTile(
            as_slice(keys),
            self.all_args(args),
            json.dumps(tag | {"step": keys.step} if keys.step > 1 else tag),
        )

    def _ragged_tile(self, part: SequenceRange, heads: range, is_narrow: bool) -> QueryTile:
        options, batch = self.options, range(part.start, part.stop)
        _, _, most_queries, most_keys = grid = options.grid
        where = {
            "grid": grid,
            "batch": (part.start, min(part.stop, grid[0])),
            "heads": ends_of(heads),
        }
        where["queries"] = 0, most_queries
        # A recorded graph changes these args, so they stay even where they have their defaults.
        args = self.all_args({}) | {"pairs": part.pairs}
        if options.needs_origin:
            args |= {"batch": part.start, "head": heads.start}
        keys, queries = slice(part.key_start, part.key_stop, 1), slice(*part[2:4], 1)
        span = KeyTile(keys, args, json.dumps(where | {"keys": (0, most_keys)}))
        split = KVSplit(0, queries, slice(None), (span,), is_narrow)
        kv_heads = slice(heads.start // options.group, heads.stop // options.group)
        return QueryTile(
            Sequence(batch, Visibility()), as_slice(batch), as_slice(heads), kv_heads, queries,
            (split,), 1, options.has_sinks, json.dumps(where), is_ragged=True,
        )  # fmt: skip

    def all_args(self, own: dict[str, Any]) -> dict[str, Any]:
        """A tile's own args with those of the call, less any that have their default values."""
        args = own | self.options.scoring._asdict() | {"precision": self.options.precision}
        args["late"] = self.options.late_band is not None
        return {name: value for name, value in args.items() if value != TILE_ARGS[name]}


def with_first_marked(tiles: Iterator[QueryTile]) -> Iterator[QueryTile]:
    """Add "first" to the tag of the first key tile. A trace's report tells calls apart by that."""
    for tile in tiles:
        if tile.splits:
            split, *later_splits = tile.splits
            span, *later_spans = split.tiles
            span = replace(span, tag=json.dumps(json.loads(span.tag) | {"first": True}))
            yield replace(tile, splits=(replace(split, tiles=(span, *later_spans)), *later_splits))
            break
        yield tile
    yield from tiles


def _size(tile: QueryTile) -> int:
    return 1 + sum(len(split.tiles) for split in tile.splits)


def _unbroken(starts: range | list[int], length: int) -> Iterator[tuple[int, int]]:
    """The first and last start of each stretch of tiles with none missing between them."""
    first = starts[0]
    if not isinstance(starts, range):
        for before, after in itertools.pairwise(starts):
            if after - before > length:
                yield first, before
                first = after
    yield first, starts[-1]


def as_slice(span: range, shift: int = 0) -> slice:
    start, stop = ends_of(span) if span else (0, 0)
    return slice(start + shift, stop + shift, span.step)


def ends_of(span: range) -> tuple[int, int]:
    return span.start, span[-1] + 1


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)
