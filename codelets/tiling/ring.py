"""The plan for inputs that lie in chunks on a cluster: ring attention (Liu et al., 2023).

No tile crosses the edge of a chunk. Each query tile gets a worker, and meets the *shards* of keys
there one at a time, in *steps*. Each worker starts with its own shard and goes on round the ring,
so all read from different workers at any moment, and none needs more than a shard at once.

A query tile stays where it lies, unless that worker has more than its share of the work, as those
with the last queries do under a causal mask. The surplus moves, once, to workers that have less.
"""

import dataclasses
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from startile.codelets.options.attention import Options
from startile.codelets.options.layouts import as_bhld
from startile.codelets.tiling.costs import Form
from startile.codelets.tiling.coverage import Mask
from startile.codelets.tiling.dilation import DilatedSegment
from startile.codelets.tiling.plan import Plan
from startile.codelets.tiling.query_blocks import QueryBlock
from startile.codelets.tiling.resources import Resources
from startile.codelets.tiling.tiles import QueryTile, RingStep
from startile.runtime import Handle
from startile.runtime.dask_arrays import chunk_edges, holder_of
from startile.runtime.tasks.job import Near

_groups = itertools.count()


def is_sharded(q: Handle | np.ndarray, k: Handle | np.ndarray) -> bool:
    """Whether q or k lies in several chunks on a cluster."""
    return any(isinstance(x, Handle) and any(chunk_edges(x)) for x in (q, k))


class RingPlan(Plan):
    """A plan in which each query tile comes once for each of its ring steps."""

    def __init__(
        self,
        options: Options,
        form: Form,
        resources: Resources,
        mask: Mask | None,
        q: Handle,
        k: Handle,
        is_paged: bool,
    ) -> None:
        super().__init__(options, form, resources, mask)
        self.is_small, self._speeds = False, dict(resources.node_speeds)
        self._q, self._k = as_bhld(q, options.layout), as_bhld(k, options.layout)
        self._query_edges = chunk_edges(self._q)[:3]
        batch, heads, keys = ([], [], []) if is_paged else chunk_edges(self._k)[:3]
        self._query_edges[0] = sorted({*self._query_edges[0], *batch})
        self._query_edges[1] = sorted({*self._query_edges[1], *(h * options.group for h in heads)})
        self._shards = [*itertools.starmap(range, itertools.pairwise([0, *keys, 1 << 62]))]
        longest = max(np.diff([0, *keys, self._k.shape[2]]))
        self._queries_travel = bool(keys) and 4 * options.group * options.grid[2] <= longest
        """Whether the queries are so few, as in decoding, that they should go to the keys."""

    def cut(self) -> Iterator[QueryTile]:
        blocks = [*self.cutter.blocks_between(self._query_edges, len(self._shards))]
        holders = [holder_of(self._part(self._q, block)) for block in blocks]
        nodes = balance([block.seconds for block in blocks], holders, self._speeds)
        rings: dict[tuple[int, int, int], list[tuple[QueryBlock, str]]] = {}
        for block, node in zip(blocks, nodes, strict=True):
            ring = block.sequence.query_start, block.batch.start, block.heads.start
            rings.setdefault(ring, []).append((block, node))
        turns = itertools.count()
        for tiles in rings.values():
            shard_holders = [self._shard_holder(tiles[0][0], shard) for shard in self._shards]
            routes = [self._ring_steps(block, node, shard_holders) for block, node in tiles]
            for steps in itertools.zip_longest(*routes):
                priority = -next(turns)
                for tile in filter(None, steps):
                    assert tile.ring_step is not None
                    yield dataclasses.replace(
                        tile, ring_step=tile.ring_step._replace(priority=priority)
                    )

    def _ring_steps(
        self, block: QueryBlock, node: str, holders: list[str | None]
    ) -> Iterator[QueryTile]:
        count, group = len(self._shards), Near(node, f"query tile {next(_groups)}")
        # With `tile`, the order of the sums must not depend on where the data lies.
        if node in holders and not self.options.tile:
            first = count - 1 - holders[::-1].index(node)
        else:
            position = block.sequence.query_start + block.queries.start
            first = bisect_right([shard.start for shard in self._shards], position) - 1
        order = [(first - step) % count for step in range(count)]
        segments = [*self.segments_of(block)]
        found = [(i, self._ring_step(block, segments, self._shards[i])) for i in order]
        steps = [pair for pair in found if pair[1].splits] or found[:1]
        for n, (i, tile) in enumerate(steps):
            holder = holders[i] if self._queries_travel else None
            near = group if holder is None else Near(holder, f"{group.name}, shard {i}")
            ring_step = RingStep(group.name, n == 0, n == len(steps) - 1, near)
            yield dataclasses.replace(tile, ring_step=ring_step)

    def _ring_step(
        self, block: QueryBlock, segments: list[DilatedSegment], shard: range
    ) -> QueryTile:
        found, shift = [], block.sequence.key_start
        for segment in segments:
            ends = (bisect_left(segment.keys, edge - shift) for edge in (shard.start, shard.stop))
            if kept := range(*ends):
                visible = segment.visible.tile(range(len(segment.queries)), kept)
                found.append(
                    segment._replace(keys=segment.keys[kept.start : kept.stop], visible=visible)
                )
        share = sum(len(s.keys) for s in found) / max(1, sum(len(s.keys) for s in segments))
        return self.query_tile(dataclasses.replace(block, seconds=block.seconds * share), found)

    def _part(self, handle: Handle, block: QueryBlock) -> Handle:
        start = block.sequence.query_start
        rows = slice(start + block.queries.start, start + block.queries.stop)
        return handle[self._batch(block), block.heads.start : block.heads.stop, rows]

    def _shard_holder(self, block: QueryBlock, shard: range) -> str | None:
        if len(self._shards) == 1:
            return None
        head = block.heads.start // self.options.group
        return holder_of(self._k[self._batch(block), head, shard.start : shard.stop])

    def _batch(self, block: QueryBlock) -> slice:
        packed = self.options.layout == "thd"
        return slice(None) if packed else slice(block.batch.start, block.batch.stop)


def balance(
    seconds: Sequence[float], holders: Sequence[str | None], speeds: dict[str, float]
) -> list[str]:
    """Choose a node for each tile: the one that holds it, while that has no more than its share of
    the work. Neighbouring tiles move together, so that few keys have to follow them."""
    total = sum(seconds) / sum(speeds.values())
    spare = {node: total * speed for node, speed in speeds.items()}
    for holder, cost in zip(holders, seconds, strict=True):
        if holder is not None and holder in spare:
            spare[holder] -= cost
    nodes, taker = [], max(spare, key=spare.__getitem__)
    for holder, cost in zip(holders, seconds, strict=True):
        if spare[taker] < cost / 2:
            taker = max(spare, key=spare.__getitem__)
        if holder is not None and holder in spare:
            if spare[taker] - spare[holder] <= cost or spare[holder] > -cost / 2:
                nodes.append(holder)
                continue
            spare[holder] += cost
        spare[taker] -= cost
        nodes.append(taker)
    return nodes
