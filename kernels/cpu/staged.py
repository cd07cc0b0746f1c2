"""The three stages of attention as kernels of their own.

The state between them is that of `startile.kernels.tile`. It moves fastest when its queries are
adjacent in memory.
"""

import math

from startile.kernels.cpu import stages
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import (
    Blocking,
    as_block,
    each_block,
    load_block,
    scale_block,
    store_block,
)
from startile.kernels.cpu.control import when
from startile.kernels.cpu.keys import Keys
from startile.kernels.cpu.rules import (
    Changes,
    drop,
    hide,
    key_blocks,
    length,
    seen_by_all,
    seen_by_any,
    within,
)
from startile.kernels.cpu.wide import KEY_BLOCK, Accumulator, Scorer
from startile.kernels.cpu.workspace import workspace
from startile.kernels.scoring import Scoring
from startile.kernels.tile import RESCALE, STATS, Link, Origin, Paging, Visibility


def qk(
    q: Array,
    k: Array,
    scores: Array,
    table: Array,
    mask: Array,
    bias: Array,
    slopes: Array,
    visible: Visibility,
    scoring: Scoring,
    origin: Origin,
    paging: Paging,
) -> None:
    """scores = scale * q . k, capped, biased and masked."""
    keys = Keys(k, table, visible, origin, paging)
    with workspace(q) as space:
        shape = KEY_BLOCK, space.lanes
        blocking = Blocking(q, k.shape[1], space.lanes, q.shape[3] * space.format.itemsize)
        scorer, spare = Scorer(space, blocking, keys, k), space.array(*shape)
        changes = Changes(space, shape, (mask, bias, slopes), (visible, scoring, origin))
        for panel in blocking.panels():
            for n, rows in panel:
                scorer.load(n, rows.of(q), space.number(scoring.scale))
            for span in key_blocks(visible, panel, KEY_BLOCK):
                scorer.fetch(panel, span)
                for n, rows in panel:
                    owed = seen_by_any(visible, rows, span)
                    with (
                        when(length(owed) > 0),
                        as_block(rows.of(scores)[:, owed], spare, "w") as block,
                    ):
                        seen = changes.narrow(rows, owed)
                        part = within(seen, owed)
                        block[: part.start].fill(-math.inf)
                        scorer.score(n, within(seen, span), block[part])
                        changes.apply(block[part], rows, seen)
                        block[part.stop :].fill(-math.inf)


def softmax(
    scores: Array,
    stats: Array,
    seed: Array,
    visible: Visibility,
    scoring: Scoring,
    origin: Origin,
    link: Link,
) -> None:
    """Turn scores into weights in place, with dropout, and move `stats` on."""
    with workspace(scores) as space:
        spare, statistics = space.array(visible.keys, space.lanes), space.array(STATS, space.lanes)
        for rows in each_block(scores, space.lanes):
            stages.clear(statistics)
            with when(link.first.equals(0)):
                load_block(rows.of(stats), statistics)
            seen = seen_by_any(visible, rows, slice(0, visible.keys))
            with as_block(rows.of(scores)[:, seen], spare, "rw") as block:
                hide(visible, block, rows, seen, -math.inf)
                stages.weigh(block, statistics, ahead=True)
                drop(block, rows, seen, seed, scoring.dropout, origin)
            store_block(statistics, rows.of(stats))


def pv(
    weights: Array,
    v: Array,
    stats: Array,
    partial: Array,
    table: Array,
    visible: Visibility,
    origin: Origin,
    paging: Paging,
    link: Link,
) -> None:
    """partial = RESCALE * partial + weights . v."""
    keys = Keys(v, table, visible, origin, paging)
    with workspace(weights) as space:
        blocking = Blocking(weights, v.shape[1], space.lanes, v.shape[3] * space.format.itemsize)
        sums, spare = Accumulator(space, blocking, keys, v), space.array(KEY_BLOCK, space.lanes)
        for panel in blocking.panels():
            for n, rows in panel:
                sums.clear(n)
                with when(link.first.equals(0)):
                    load_block(rows.of(partial), sums.block(n))
                    load_block(rows.of(stats)[:, RESCALE : RESCALE + 1], spare)
                    scale_block(sums.block(n), spare[0].load())

            for span in key_blocks(visible, panel, KEY_BLOCK):
                sums.fetch(panel, span)
                for n, rows in panel:
                    seen = seen_by_any(visible, rows, span)
                    on_edge = length(seen_by_all(visible, rows, seen)) < length(seen)
                    with (
                        when(length(seen) > 0),
                        as_block(rows.of(weights)[:, seen], spare, "r", apart=on_edge) as block,
                    ):
                        hide(visible, block, rows, seen, -0.0)
                        sums.add(n, within(seen, span), block, 1.0, ahead=True)

            for n, rows in panel:
                store_block(sums.block(n), rows.of(partial))
