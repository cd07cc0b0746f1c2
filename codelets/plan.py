"""Cutting an attention call into tiles.

A plan follows from the options and the device's nominal rates, never from timings, so a repeated
call gives the same bits. Only the cuts along the keys affect rounding. With `tile` given, those do
not depend on the number of workers either.

`pieces` cuts the batch, heads and queries. This module cuts each piece's keys.
"""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from startile.codelets.options import Options
from startile.codelets.pieces import Cutter, Piece

_CACHED_TILES = 512
"""A plan with more key tiles is made as it is submitted. That costs little beside running it."""


@dataclass(frozen=True, slots=True)
class KeyTile:
    keys: slice
    diagonal: int
    tag: str


@dataclass(frozen=True, slots=True)
class QueryTile:
    """Some queries of some heads, and the keys that they see, in runs that `merge` joins.

    Fused, a run is one key tile. With no run, the queries see nothing.
    """

    batch: slice
    heads: slice
    kv_heads: slice
    queries: slice
    runs: tuple[tuple[KeyTile, ...], ...]
    tag: str


class Plan:
    """An iterable of query tiles."""

    def __init__(self, options: Options, workers: int, flops_per_second: float) -> None:
        self._options, self._cutter = options, Cutter(options, workers, flops_per_second)
        self._tiles: list[QueryTile] | None = None
        one_piece = len(list(itertools.islice(self._cutter.pieces(), 2))) == 1
        self.is_one_task = one_piece and self.count_tasks() == 1

    def __iter__(self) -> Iterator[QueryTile]:
        if self._tiles is not None:
            yield from self._tiles
            return
        kept, size = [], 0
        for piece in self._cutter.pieces():
            yield (tile := self._query_tile(piece))
            size += 1 + sum(map(len, tile.runs))
            if size <= _CACHED_TILES:
                kept.append(tile)
        if size <= _CACHED_TILES:
            self._tiles = kept

    def count_tasks(self) -> int:
        cuts = map(self._key_cuts, self._cutter.pieces())
        if self._options.fuse:
            return sum(runs + (runs != 1) for _, _, runs in cuts)
        return sum(3 * key_tiles + 1 for key_tiles, _, _ in cuts)

    def _key_cuts(self, piece: Piece) -> tuple[int, int, int]:
        """(key tiles, their length, runs)."""
        keys, splits = piece.visible.seen_keys, piece.runs
        if not keys:
            return 0, 1, 0
        if tile := self._options.tile:
            length = tile[1]
        else:
            longest = keys if self._options.fuse else self._cutter.most_staged_keys(piece)
            tiles_per_run = _ceil(keys, splits * longest)
            length = _ceil(keys, splits * tiles_per_run)
        key_tiles = _ceil(keys, length)
        return key_tiles, length, min(splits, key_tiles)

    def _query_tile(self, piece: Piece) -> QueryTile:
        options, keys = self._options, range(piece.visible.seen_keys)
        key_tiles, length, run_count = self._key_cuts(piece)
        axes = {"batch": piece.batch, "heads": piece.heads, "queries": piece.queries}
        where = {"grid": [options.batch, options.heads, options.queries, options.keys]}
        where |= {name: [span.start, span.stop] for name, span in axes.items()}

        def key_tile(first: int, last: int) -> KeyTile:
            span = keys[first * length : last * length]
            diagonal = piece.sequence.tile(piece.queries, span).diagonal
            tag = json.dumps(where | {"keys": [span.start, span.stop]})
            return KeyTile(slice(span.start, span.stop), diagonal, tag)

        edges = [key_tiles * run // max(1, run_count) for run in range(run_count + 1)]
        runs = tuple(
            (key_tile(a, b),) if options.fuse else tuple(key_tile(i, i + 1) for i in range(a, b))
            for a, b in itertools.pairwise(edges)
        )
        group = options.heads // options.kv_heads
        kv_heads = slice(piece.heads.start // group, _ceil(piece.heads.stop, group))
        batch, heads, queries = (slice(span.start, span.stop) for span in axes.values())
        return QueryTile(batch, heads, kv_heads, queries, runs, json.dumps(where))


plan = functools.lru_cache(maxsize=128)(Plan)


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)
