"""Ring attention in which each worker submits its own tasks, so that the client's work is linear.

The client gives each worker a few blocks of queries, and tells all where the shards of keys lie. A
worker cuts its blocks into tiles, and visits the shards in turn. In the backward pass it leaves a
sum of gradients with each.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from startile.codelets.operands import Operands
from startile.codelets.options.attention import Options
from startile.codelets.tiling.costs import LONGEST_SECONDS, SHORTEST_SECONDS, Form
from startile.codelets.tiling.plan import Plan, with_first_marked
from startile.codelets.tiling.query_blocks import QueryBlock
from startile.codelets.tiling.resources import Resources
from startile.codelets.tiling.ring import RingPlan, ring_steps, rows_of
from startile.codelets.tiling.tiles import QueryTile
from startile.runtime import Handle, is_capturing
from startile.runtime.base.modes import READ, READ_WRITE, Mode

if TYPE_CHECKING:
    from startile.runtime.unrolling.site import Site, Visit

SubmitTiles = Callable[[Iterable[QueryTile], Callable[..., Any]], None]
"""Submits the tasks of some tiles, with the `submit` that it is given. It must be picklable."""

_TASKS_FOR_EACH_THREAD = 4
"""In each step, on a worker that has several threads."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2
"""The fractional parts of its multiples are spread evenly, for any run of them."""


def unroll_on_workers(
    plan: Plan,
    given: Operands,
    submit_tiles: SubmitTiles,
    by_rows: Sequence[tuple[Handle, Mode]],
    sums: Sequence[Handle] = (),
) -> bool:
    """Have the workers submit a pass's tiles, and wait for them. Returns False, with nothing done,
    if the client must. `by_rows` is laid out like q, and `sums` like k."""
    if not isinstance(plan, RingPlan) or not _suits_workers(plan, given):
        return False
    from startile.runtime.unrolling.client import Share, unroll  # Dask is slow to import.

    options, shards, placed = plan.options, plan.shards(), plan.shares()
    blocks: dict[str, list[QueryBlock]] = {}
    for block, host in placed:
        blocks.setdefault(host, []).append(block)
    spare = itertools.cycle(blocks)
    owners = [shard.holder or next(spare) for shard in shards]
    ranks = {host: rank for rank, host in enumerate(dict.fromkeys([*owners, *blocks]))}
    whole = given.sinks, given.seed, given.sequences, given.blocks, *given.captured
    uses = {host: [(x, READ) for x in whole if x is not None] for host in ranks}
    for shard, host in zip(shards, owners, strict=True):
        box = [slice(axis.start, axis.stop) for axis in shard[:3]]
        uses[host] += [(given.k[*box], READ), (given.v[*box], READ)]
        uses[host] += [(x[*box], READ_WRITE) for x in sums]
    for block, host in placed:
        rows = rows_of(options, block)
        uses[host] += [(x[rows], mode) for x, mode in ((given.q, READ), *by_rows)]
        uses[host] += [(_scores_of(x, block), READ) for x in (given.mask, given.bias) if x]

    reaches = [_hull([_reach(options, x) for x in blocks.get(host, ())]) for host in ranks]
    ring = _Ring(
        options, plan.form, plan.mask, plan.on, given, submit_tiles, sums,
        np.array([_ends(shard[:3]) for shard in shards], np.int64),
        np.array([ranks[host] for host in owners], np.int32),
        np.array(reaches, np.int64),
    )  # fmt: skip
    shares = [Share(x, uses[x], (blocks.get(x, []), plan.resources_of(x))) for x in ranks]
    return unroll(given.q.runtime, ring.submit_share, shares)


def _suits_workers(plan: RingPlan, given: Operands) -> bool:
    """The client keeps calls that have few tasks, and those whose tasks it must see or order."""
    options = plan.options
    is_plain = not (options.is_paged or options.late_band or options.tile or plan.queries_travel)
    has_work = all(given.q.shape) and all(given.k.shape) and all(given.v.shape)
    is_pruned_by_values = isinstance(plan.mask, np.ndarray)
    return is_plain and has_work and not is_pruned_by_values and not is_capturing(given.q.runtime)


class _Ring(NamedTuple):
    """The description that every worker gets. Boxes are arrays of (boxes, 3 axes, 2 ends) in k."""

    options: Options
    form: Form
    mask: Any
    on: str | None
    given: Operands
    submit_tiles: SubmitTiles
    sums: Sequence[Handle]
    shards: np.ndarray
    owners: np.ndarray
    """The rank that holds each shard."""
    reaches: np.ndarray
    """For each rank, the box around the keys that its queries may see."""

    def submit_share(self, site: "Site", args: tuple[list[QueryBlock], Resources]) -> None:
        (blocks, resources), me, ranks = args, site.rank, len(self.reaches)
        order = self._route(me)
        plan = Plan(self.options, self.form, resources, self.mask)
        steps: dict[int, list[QueryTile]] = {n: [] for n in (-1, *order.tolist())}
        for number, block in enumerate(self._cut(plan, blocks, len(order))):
            seen = order[_meet(self.shards[order], _reach(self.options, block))].tolist()
            keys = [range(*self.shards[n, 2].tolist()) for n in seen]
            for n, tile in ring_steps(plan, block, f"query tile {number}", keys).items():
                steps[seen[n] if tile.splits else -1].append(tile)
        visits = [(self._visit(me, n, tiles), tiles) for n, tiles in steps.items() if tiles]

        own = self.shards[self.owners == me]
        after_me = [(me + n) % ranks for n in range(1, ranks)]
        visitors = [rank for rank in after_me if _meet(own, self.reaches[rank]).any()]
        if self.sums:  # Added in the order in which they should come, few have to wait.
            visitors.sort(key=lambda rank: self._when_it_comes(rank, me))
        owners = {*self.owners[order].tolist()} - {me}
        tiles: Iterator[QueryTile] = itertools.chain.from_iterable(
            site.visit(visits, owners, visitors)
        )
        submit = site.submit if self.on is None else partial(site.submit, on=self.on)
        self.submit_tiles(tiles if me else with_first_marked(tiles), submit)

    def _route(self, rank: int) -> np.ndarray:
        """The shards that a rank may need: its own, and then the others backwards round the ring.

        If ranks need different shards, as under a causal mask, all would reach the first one last
        and queue for it. So each then starts at another point of its route.
        """
        distances = (rank - self.owners) % len(self.reaches)
        order = np.lexsort((-np.arange(len(distances)), distances))
        order = order[_meet(self.shards[order], self.reaches[rank])]
        own, others = order[distances[order] == 0], order[distances[order] > 0]
        share = rank * _GOLDEN_RATIO % 1 if np.ptp(self.reaches, axis=0).any() else 0
        return np.concatenate([own, np.roll(others, int(share * len(others)))])

    def _when_it_comes(self, visitor: int, owner: int) -> float:
        """How far along its route."""
        is_there = self.owners[self._route(visitor)] == owner
        return float(is_there.argmax() / len(is_there))

    @staticmethod
    def _cut(plan: Plan, blocks: list[QueryBlock], shards: int) -> Iterator[QueryBlock]:
        """Into parts that keep all the worker's threads busy in each step."""
        threads, steps = plan.resources.workers, max(1, shards)
        seconds = sum([block.seconds for block in blocks])
        seconds /= 1 if threads == 1 else threads * _TASKS_FOR_EACH_THREAD
        most = min(max(seconds, steps * SHORTEST_SECONDS), steps * LONGEST_SECONDS)
        for block in blocks:
            yield from plan.cutter.halves(block, 1.001 * most)

    def _visit(self, me: int, shard: int, tiles: list[QueryTile]) -> "Visit":
        from startile.runtime.unrolling.site import Visit

        spans = [(tile, span) for tile in tiles for split in tile.splits for span in split.tiles]
        if not spans:
            return Visit(me, (), ())
        wanted = [self.given.index_of_keys(*pair) for pair in spans]
        lengths = self.given.k.shape
        boxes = [[x.indices(n)[:2] for x, n in zip(one, lengths, strict=False)] for one in wanted]
        box = [slice(*ends) for ends in _hull(boxes)]
        k, v, *sums = (x[*box] for x in (self.given.k, self.given.v, *self.sums))
        return Visit(int(self.owners[shard]), (k, v), sums)


def _reach(options: Options, block: QueryBlock) -> list[tuple[int, int]]:
    """The box of k in which a block's queries may see keys."""
    batch, heads, _ = rows_of(options, block)
    seen, shift = block.sequence.visible.rows(block.queries).seen_keys, block.sequence.key_start
    kv_heads = heads.start // options.group, -(-heads.stop // options.group)
    return [
        (batch.start, batch.stop),
        kv_heads,
        (shift + seen.start, shift + max(seen.start, seen.stop)),
    ]


def _scores_of(handle: Handle, block: QueryBlock) -> Handle:
    """A block's rows of a mask or a bias."""
    axes = zip((block.batch, block.heads, block.queries), handle.shape, strict=False)
    return handle[*[slice(x.start, x.stop) if length > 1 else slice(None) for x, length in axes]]


def _ends(axes: Sequence[range]) -> list[tuple[int, int]]:
    return [(axis.start, axis.stop) for axis in axes]


def _hull(boxes: Sequence[Sequence[tuple[int, int]]]) -> list[tuple[int, int]]:
    filled = [box for box in boxes if all(low < high for low, high in box)] or [[(0, 0)] * 3]
    return [
        (min(x[0] for x in ends), max(x[1] for x in ends)) for ends in zip(*filled, strict=True)
    ]


def _meet(boxes: np.ndarray, box: Any) -> np.ndarray:
    """For each of the boxes, whether it has an element in common with one."""
    low, high = np.asarray(box).T
    found: np.ndarray = (np.maximum(boxes[..., 0], low) < np.minimum(boxes[..., 1], high)).all(
        axis=1
    )
    return found
