"""The plan for inputs that lie in chunks on a cluster: ring attention (Liu et al., 2023).

No tile crosses the edge of a chunk. Each block of queries gets a worker, and meets the *shards* of
keys there one at a time, in *steps*. Each worker starts with its own shard and goes on round the
ring, so all read from different workers at any moment, and none needs more than a shard at once.

Few queries, as in decoding, go to the keys instead. So do all those of a cache.
"""

import dataclasses
import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from startile.codelets.options.attention import Options
from startile.codelets.options.layouts import as_bhld
from startile.codelets.tiling.balance import balance
from startile.codelets.tiling.costs import Form
from startile.codelets.tiling.coverage import Mask
from startile.codelets.tiling.dilation import DilatedSegment
from startile.codelets.tiling.plan import Plan
from startile.codelets.tiling.query_blocks import QueryBlock
from startile.codelets.tiling.resources import Resources
from startile.codelets.tiling.tiles import QueryTile, RingStep
from startile.runtime import Handle
from startile.runtime.dask_arrays import chunk_edges, holders_of, homes_of, host_of
from startile.runtime.tasks.job import Near

_groups = itertools.count()


class Shard(NamedTuple):
    """A chunk of k, by its axes as codelets see them."""

    batch: range
    heads: range
    keys: range
    holder: str | None


def is_sharded(q: Handle | np.ndarray, k: Handle | np.ndarray) -> bool:
    """Whether q or k lies in several chunks on a cluster, or k is the pages of a cache there."""
    is_cache = isinstance(k, Handle) and homes_of(k) is not None
    return is_cache or any(isinstance(x, Handle) and any(chunk_edges(x)) for x in (q, k))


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
        on: str | None,
    ) -> None:
        super().__init__(options, form, resources, mask)
        self.is_small, self.speeds, self.on = False, dict[str, float](), on
        hosts = host_of(q.runtime)
        self._threads = Counter[str]()
        for device in q.runtime.devices:
            self._threads[hosts[device.node]] += device.workers
        for node, speed in resources.node_speeds:
            host = hosts.get(node, node)  # It may have just left.
            self.speeds[host] = self.speeds.get(host, 0.0) + speed
        self._q, self._k = as_bhld(q, options.layout), as_bhld(k, options.layout)
        self._homes = homes_of(k)
        self._key_edges = [[], [], []] if options.is_paged else chunk_edges(self._k)[:3]
        batch, heads, keys = self._key_edges
        batch = [*range(options.grid[0])] if self._homes is not None else batch
        self._query_edges = chunk_edges(self._q)[:3]
        self._query_edges[0] = sorted({*self._query_edges[0], *batch})
        self._query_edges[1] = sorted({*self._query_edges[1], *(h * options.group for h in heads)})
        longest = max(np.diff([0, *keys, self._k.shape[2]]))
        are_few = bool(keys) and 4 * options.group * options.grid[2] <= longest
        self.queries_travel = are_few or self._homes is not None

    def cut(self) -> Iterator[QueryTile]:
        blocks = self.cutter.blocks_between(self._query_edges, 1 + len(self._key_edges[2]))
        rings: dict[tuple[int, int, int], list[tuple[QueryBlock, str]]] = {}
        for block, host in self._balanced([*blocks], may_cut=False):
            ring = block.sequence.query_start, block.batch.start, block.heads.start
            rings.setdefault(ring, []).append((block, host))
        turns = itertools.count()
        for tiles in rings.values():
            shards = self._shards_of(tiles[0][0])
            routes = [self._route(block, host, shards) for block, host in tiles]
            for steps in itertools.zip_longest(*routes):
                priority = -next(turns)
                for tile in filter(None, steps):
                    assert tile.ring_step is not None
                    yield dataclasses.replace(
                        tile, ring_step=tile.ring_step._replace(priority=priority)
                    )

    def shares(self) -> list[tuple[QueryBlock, str]]:
        """A few large blocks for each worker, for it to cut into tiles itself."""
        return self._balanced([*self.cutter.boxes_between(self._query_edges)], may_cut=True)

    def resources_of(self, host: str) -> Resources:
        """What one worker is to plan its share for."""
        return self.resources._replace(workers=self._threads[host], node_speeds=())

    def shards(self) -> list[Shard]:
        lengths = self._k.shape[:3]
        axes = [_spans([0, *edges, n]) for edges, n in zip(self._key_edges, lengths, strict=True)]
        boxes = [*itertools.product(*axes)]
        holders = holders_of([self._k[*[slice(x.start, x.stop) for x in box]] for box in boxes])
        return [Shard._make([*box, holder]) for box, holder in zip(boxes, holders, strict=True)]

    def _balanced(self, blocks: list[QueryBlock], may_cut: bool) -> list[tuple[QueryBlock, str]]:
        holders = holders_of([self._q[rows_of(self.options, block)] for block in blocks])
        return balance(blocks, holders, self.speeds, self.cutter.cut_off if may_cut else None)

    def _shards_of(self, block: QueryBlock) -> list[tuple[range, str | None]]:
        """The keys of each of a block's shards, and the worker that holds it."""
        if self._homes is not None:
            table, size = self.options.sequences.page_table, self.options.shapes.keys
            assert table is not None
            pages = table[block.batch.start : block.batch.start + 1].ravel().tolist() or [-1]
            runs = [(home, len([*run])) for home, run in itertools.groupby(pages, self._homes.get)]
            ends = [*itertools.accumulate([size * count for _, count in runs], initial=0)]
            return [*zip(_spans(ends), [home for home, _ in runs], strict=True)]
        spans = _spans([0, *self._key_edges[2], 1 << 62])
        if len(spans) == 1:
            return [(spans[0], None)]
        head = self._k[rows_of(self.options, block)[0], block.heads.start // self.options.group]
        return [*zip(spans, holders_of([head[:, x.start : x.stop] for x in spans]), strict=True)]

    def _route(
        self, block: QueryBlock, host: str, shards: list[tuple[range, str | None]]
    ) -> Iterator[QueryTile]:
        count, name, holders = len(shards), f"query tile {next(_groups)}", [x for _, x in shards]
        # With `tile`, the order of the sums must not depend on where the data lies.
        if self._homes is not None:
            first = count - 1
        elif host in holders and not self.options.tile:
            first = count - 1 - holders[::-1].index(host)
        else:
            position = block.sequence.query_start + block.queries.start
            first = bisect_right([keys.start for keys, _ in shards], position) - 1
        order = [(first - step) % count for step in range(count)]
        steps = [*ring_steps(self, block, name, [shards[n][0] for n in order]).items()]
        home = Near((self._homes is not None and holders[order[steps[0][0]]]) or host, name)
        for n, tile in steps:
            assert tile.ring_step is not None
            holder = holders[order[n]] if self.queries_travel else None
            near = home if holder is None else Near(holder, f"{name}, shard {order[n]}")
            yield dataclasses.replace(
                tile, ring_step=tile.ring_step._replace(group=near, home=home)
            )


def ring_steps(
    plan: Plan, block: QueryBlock, name: str, shards: Sequence[range]
) -> dict[int, QueryTile]:
    """A block's tile for each of these shards in which it sees a key, by the shard's index. A block
    that sees none has one tile, for the first."""
    segments = [*plan.segments_of(block)]
    found = {n: _within(plan, block, segments, keys) for n, keys in enumerate(shards or [range(0)])}
    steps = [pair for pair in found.items() if pair[1].splits] or [(0, found[0])]
    return {
        n: dataclasses.replace(tile, ring_step=RingStep(name, step == 0, step == len(steps) - 1))
        for step, (n, tile) in enumerate(steps)
    }


def rows_of(options: Options, block: QueryBlock) -> tuple[slice, slice, slice]:
    """The index of a block in q, or in anything laid out like it, as codelets see that."""
    is_packed, start = options.layout == "thd", block.sequence.query_start
    batch = slice(0, 1) if is_packed else slice(block.batch.start, block.batch.stop)
    queries = slice(start + block.queries.start, start + block.queries.stop)
    return batch, slice(block.heads.start, block.heads.stop), queries


def _within(
    plan: Plan, block: QueryBlock, segments: list[DilatedSegment], shard: range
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
    return plan.query_tile(dataclasses.replace(block, seconds=block.seconds * share), found)


def _spans(edges: Sequence[int]) -> list[range]:
    return [*itertools.starmap(range, itertools.pairwise(edges))]
