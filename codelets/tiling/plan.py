"""Cutting an attention call into tiles.

A plan follows from the options, the mask and the device's nominal rates, never from timings, so a
repeated call gives the same bits. With `tile` given it does not depend on the workers either,
unless a task would not fit in their memory.

`pieces` cuts the batch, heads and queries. This module cuts each piece's keys.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from startile.codelets.contract import TILE_ARGS
from startile.codelets.options.attention import Options
from startile.codelets.options.sequences import Sequence
from startile.codelets.tiling.coverage import Coverage, trim
from startile.codelets.tiling.dilation import Strand, strands
from startile.codelets.tiling.query_blocks import (
    LONGEST_SECONDS,
    SHORTEST_SECONDS,
    Cutter,
    Form,
    Piece,
)
from startile.codelets.tiling.resources import Resources
from startile.kernels.tile import Origin

_CACHED_TILES = 512
"""A plan with more key tiles is made as it is submitted. That costs little beside running it."""
_TILES_AT_ONCE = 8
"""For each worker: so few are made before any is submitted."""
_CACHED_SEQUENCES = 4096
_MASKED_KEYS = 512
"""A fused run is broken where a mask hides this many keys together."""
_PIPELINE_DEPTH = 4
"""Key tiles for each worker, where one head's backward pieces follow each other over the keys."""


@dataclass(frozen=True, slots=True)
class KeyTile:
    keys: slice
    args: dict[str, Any]
    tag: str


@dataclass(frozen=True, slots=True)
class Run:
    """A chain of key tiles for some of a query tile's queries. Fused, it is one key tile.

    Its state is `rows` of the `slot` that `merge` reads.
    """

    slot: int
    queries: slice
    rows: slice
    tiles: tuple[KeyTile, ...]


class Leg(NamedTuple):
    """On a cluster, a query tile may meet its keys in several goes. See `ring.py`."""

    tile: str
    is_first: bool
    is_last: bool
    group: Hashable
    priority: int = 0

    def steering(self, submit: Callable[..., Any]) -> Callable[..., Any]:
        hints = {"group": self.group, "priority": self.priority}
        return lambda *arguments, **how: submit(*arguments, **how | hints)


@dataclass(frozen=True, slots=True)
class QueryTile:
    """Some queries of some heads, with the runs of keys that they see. Indices count within the
    sequence. With no run, the queries see nothing."""

    sequence: Sequence
    batch: slice
    heads: slice
    kv_heads: slice
    queries: slice
    runs: tuple[Run, ...]
    slots: int
    merged: bool
    """False if one fused task finishes the rows."""
    tag: str
    leg: Leg | None = None


class Plan:
    """An iterable of query tiles."""

    def __init__(
        self,
        options: Options,
        form: Form,
        resources: Resources,
        mask: np.ndarray | None = None,
    ) -> None:
        self._options, self.form = options, form
        self._cutter = Cutter(options, form, resources)
        self._coverage = None if mask is None else Coverage(mask)
        self._tiles: list[QueryTile] | None = None
        self.workers = self._cutter.workers
        is_serial = resources.workers == 1 and options.tile is None and form is not Form.STAGED
        self.is_small = self._cutter.is_small or is_serial
        """Whether it is quicker to run on the calling thread than to hand over."""
        self._is_cached = False

    @property
    def is_kept(self) -> bool:
        """Whether `plan` gives it to all calls with its options, and it has all its tiles. One of
        many tiles has them only after a first call, whose tasks start while it is being made."""
        if self._is_cached and self._tiles is None:
            for size in itertools.accumulate(map(_size, self)):
                if size > _TILES_AT_ONCE * self.workers:
                    break
        return self._is_cached and self._tiles is not None

    def __iter__(self) -> Iterator[QueryTile]:
        if self._tiles is not None:
            yield from self._tiles
            return
        kept, size = [], 0
        for tile in _with_first_marked(self._cut()):
            yield tile
            size += _size(tile)
            if size <= _CACHED_TILES:
                kept.append(tile)
        if size <= _CACHED_TILES:
            self._tiles = kept

    def count_tasks(self) -> int:
        stages = 3 if self.form is Form.STAGED else 1
        return sum(t.merged + stages * sum(len(run.tiles) for run in t.runs) for t in self)

    def _cut(self) -> Iterator[QueryTile]:
        return (self._query_tile(piece, self._strands(piece)) for piece in self._cutter.pieces())

    def _strands(self, piece: Piece) -> Iterator[Strand]:
        return strands(piece.sequence, self._options.dilation, piece.heads.start, piece.queries)

    def _query_tile(self, piece: Piece, found: Iterable[Strand]) -> QueryTile:
        options = self._options
        axes = {"batch": piece.batch, "heads": piece.heads, "queries": piece.queries}
        where = {"grid": options.grid} | {name: _ends(span) for name, span in axes.items()}
        runs: list[Run] = []
        slots = 0
        for _, of_pattern in itertools.groupby(found, lambda strand: strand.pattern):
            first_slot = slots
            for strand in of_pattern:
                rows = _slice(strand.queries, -piece.queries.start)
                for slot, chain in enumerate(self._chains(piece, strand), first_slot):
                    tiles = [self._key_tile(piece, strand, *link, where) for link in chain]
                    if self.form is Form.STAGED:
                        tiles[0].args["first"] = True
                    runs.append(Run(slot, _slice(strand.queries), rows, tuple(tiles)))
                    slots = max(slots, slot + 1)

        whole = len(runs) == 1 and runs[0].queries == _slice(piece.queries)
        merged = self.form is Form.STAGED or options.has_sinks or not whole
        batch, heads, queries = map(_slice, axes.values())
        kv_heads = slice(heads.start // options.group, _ceil(heads.stop, options.group))
        return QueryTile(
            piece.sequence, batch, heads, kv_heads, queries,
            tuple(runs), slots, merged, json.dumps(where),
        )  # fmt: skip

    def _chains(self, piece: Piece, strand: Strand) -> Iterator[list[tuple[range, float]]]:
        """For each run, its key tiles: (keys of the strand, share of that rectangle to compute)."""
        room = self._cutter.room
        fitting = room.most_keys(len(piece.batch), piece.heads, piece.queries, strand.keys.step)
        runs = max(piece.runs, room.least_runs(len(strand.keys), fitting))
        length, aligned = self._tile_length(piece, strand, runs, fitting)
        before = strand.keys.start // strand.keys.step % length if aligned else 0
        starts: Any = range(-before, len(strand.keys), length)

        def keys(first: int, last: int) -> range:
            return range(max(0, first), min(last + length, len(strand.keys)))

        if self._coverage is not None:
            stripes = self._coverage.stripes(piece.batch, piece.heads, strand)
            seen = np.logical_or.reduceat(stripes.any(0), np.maximum(starts, 0))
            starts = list(itertools.compress(starts, seen))

        count = min(runs, len(starts))
        for n in range(count):
            run = starts[len(starts) * n // count : len(starts) * (n + 1) // count]
            if self.form is not Form.FUSED:
                chains = [[keys(start, start) for start in run]]
            else:
                chains = [[keys(*ends)] for ends in _unbroken(run, length)]
            for chain in chains:
                yield [(k, 1.0) if self._coverage is None else trim(stripes, k) for k in chain]

    def _tile_length(
        self, piece: Piece, strand: Strand, runs: int, fitting: int
    ) -> tuple[int, bool]:
        """And whether tiles lie on a grid from key 0, which lines up those of different pieces."""
        keys = len(strand.keys)
        if tile := self._options.tile:
            return min(tile[1], strand.keys.stop), True
        if self.form is Form.BACKWARD:
            most = min(fitting, math.ceil(keys * LONGEST_SECONDS / piece.seconds))
            if len(piece.queries) == piece.sequence.visible.queries or self.workers == 1:
                return _ceil(keys, _ceil(keys, most)), False
            even = _ceil(piece.sequence.visible.keys, _PIPELINE_DEPTH * self.workers)
            least = math.ceil(keys * SHORTEST_SECONDS / piece.seconds)
            return min(fitting, max(min(even, most), least)), True
        if self.form is Form.STAGED:
            most = self._cutter.most_staged_keys(piece, strand.visible)
        else:
            most = keys if self._coverage is None else _MASKED_KEYS
        return _ceil(keys, runs * _ceil(keys, runs * min(most, fitting))), False

    def _key_tile(
        self, piece: Piece, strand: Strand, keys: range, share: float, where: dict[str, Any]
    ) -> KeyTile:
        options, queries = self._options, strand.queries
        visible = strand.visible.tile(range(len(queries)), keys)
        keys = strand.keys[keys.start : keys.stop]
        args = visible._asdict() | options.scoring._asdict()
        args |= {"step": keys.step, "precision": options.precision}
        if options.needs_origin:  # Left out where it can be, so that like tiles have equal args.
            corner = piece.batch.start, piece.heads.start, queries.start, keys.start
            args |= Origin(*corner, keys.step, piece.sequence.q_offset)._asdict()
        if share < 1:
            eighths = math.ceil(8 * share * len(queries) * len(keys) / visible.pairs)
            args["density"] = min(eighths / 8, 1.0)
        tag = where | {"queries": _ends(queries), "keys": _ends(keys)}
        return KeyTile(
            _slice(keys),
            {name: value for name, value in args.items() if value != TILE_ARGS[name]},
            json.dumps(tag | {"step": keys.step} if keys.step > 1 else tag),
        )


def plan(options: Options, form: Form, resources: Resources, mask: np.ndarray | None) -> Plan:
    """A small call is not pruned: looking at its mask would take longer than that could save."""
    if len(options.sequences) <= _CACHED_SEQUENCES:
        unpruned = _cached(options, form, resources)
        if mask is None or unpruned._cutter.is_small:
            return unpruned
    return Plan(options, form, resources, mask)


@functools.lru_cache(maxsize=128)
def _cached(options: Options, form: Form, resources: Resources) -> Plan:
    made = Plan(options, form, resources)
    made._is_cached = True
    return made


def _with_first_marked(tiles: Iterator[QueryTile]) -> Iterator[QueryTile]:
    """The tag of the first key tile gains "first", by which a trace's report tells calls apart."""
    for tile in tiles:
        if tile.runs:
            run, *later_runs = tile.runs
            span, *later_spans = run.tiles
            span = replace(span, tag=json.dumps(json.loads(span.tag) | {"first": True}))
            yield replace(tile, runs=(replace(run, tiles=(span, *later_spans)), *later_runs))
            break
        yield tile
    yield from tiles


def _size(tile: QueryTile) -> int:
    return 1 + sum(len(run.tiles) for run in tile.runs)


def _unbroken(starts: range | list[int], length: int) -> Iterator[tuple[int, int]]:
    """The first and last of each stretch of tiles with none missing between them."""
    first = starts[0]
    if not isinstance(starts, range):
        for before, after in itertools.pairwise(starts):
            if after - before > length:
                yield first, before
                first = after
    yield first, starts[-1]


def _slice(span: range, shift: int = 0) -> slice:
    start, stop = _ends(span)
    return slice(start + shift, stop + shift, span.step)


def _ends(span: range) -> tuple[int, int]:
    return span.start, span[-1] + 1


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)
