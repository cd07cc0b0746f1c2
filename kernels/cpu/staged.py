"""The three stages of attention as kernels of their own.

The state between them is that of `startile.kernels.tile`. It moves fastest when its queries are
adjacent in memory.
"""

import math
from dataclasses import replace

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import when
from startile.kernels.codegen.ir import Value
from startile.kernels.cpu import stages
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import (
    Blocking,
    Panel,
    as_block,
    keyless_blocking,
    load_block,
    scale_block,
    store_block,
)
from startile.kernels.cpu.keys import no_table
from startile.kernels.cpu.lookahead import Lookahead
from startile.kernels.cpu.programs.hooks import Hooks
from startile.kernels.cpu.rules import Changes, drop, hide
from startile.kernels.cpu.sequences import Sequences, packed
from startile.kernels.cpu.sweep import Sweep, length, seen_by_all, seen_by_any, shared_keys, within
from startile.kernels.cpu.wide import KEY_BLOCK, Accumulator, Fetched, Scorer
from startile.kernels.cpu.workspace import workspace
from startile.kernels.scoring import Scoring
from startile.kernels.tile import RESCALE, STATS, Chain, Origin, Paging, Purpose, Visibility


def qk(
    q: Array,
    k: Array,
    scores: Array,
    table: Array,
    mask: Array,
    bias: Array,
    sequence_rows: Array,
    visible: Visibility,
    scoring: Scoring,
    origin: Origin,
    paging: Paging,
    hooks: Hooks,
) -> None:
    """scores = scale * q . k, changed by any program, biased and masked."""
    sequences = Sequences(sequence_rows, table, visible, origin, paging)
    sequences.check(q, k, (mask, bias), scores.shape[3])
    visible, origin, k = sequences.visible, sequences.origin, k.with_size(q.shape[3])
    with workspace(q) as space:
        shape = KEY_BLOCK, space.lanes
        blocking = Blocking(q, k.shape[1], space.lanes, q.shape[3] * space.format.itemsize)
        fetched = Fetched(space, sequences.keys, packed(k), ahead := Lookahead.of(space))
        scorer = Scorer(space, blocking.most_blocks, fetched, space.number(scoring.scale))
        spare = space.array(*shape)
        changes = Changes(space, shape, (mask, bias), (visible, origin, hooks))
        for panel, (own_q, own_scores) in sequences.panels(blocking, q, scores):
            for span in (sweep := Sweep(visible, panel, KEY_BLOCK)):
                ahead.clear()
                fetched.fetch(sweep, span)
                for n, rows in panel:
                    with when(sweep.begins(rows, span)):
                        scorer.load(n, rows.of(own_q))
                        ahead.expect(panel.after(n).of(own_q))
                    _expect_next(ahead, own_scores, visible, panel, n, span)
                    owed = seen_by_any(visible, rows, span)
                    with (
                        when(length(owed) > 0),
                        as_block(rows.of(own_scores)[:, owed], spare, "w") as block,
                    ):
                        seen = changes.narrow(rows, owed)
                        part = within(seen, owed)
                        block[: part.start].fill(-math.inf)
                        scorer.score(
                            n, within(seen, span), block[part], shared_keys(visible, rows, seen)
                        )
                        changes.apply(block[part], rows, seen)
                        block[part.stop :].fill(-math.inf)
    changes.finish()


def softmax(
    scores: Array,
    stats: Array,
    seed: Array,
    sequence_rows: Array,
    visible: Visibility,
    scoring: Scoring,
    origin: Origin,
    chain: Chain,
) -> None:
    """Turn scores into weights in place, with dropout, and move `stats` on."""
    sequences = Sequences(sequence_rows, no_table(scores), visible, origin, Paging())
    sequences.check(scores, replace(scores, shape=(1, 1, scores.shape[3], 1)), ())
    visible, origin = sequences.visible, sequences.origin
    with workspace(scores) as space:
        spare = space.array(scores.shape[3], space.lanes)
        statistics, ahead = space.array(STATS, space.lanes), Lookahead.of(space)
        blocking = keyless_blocking(scores, space.lanes)
        for panel, (own_scores, own_stats) in sequences.panels(blocking, scores, stats):
            span = slice(0, visible.keys)
            for n, rows in panel:
                stages.clear(statistics)
                with when(chain.first.equals(0)):
                    load_block(rows.of(own_stats), statistics)
                ahead.clear()
                _expect_next(ahead, own_scores, visible, panel, n, span)
                seen = seen_by_any(visible, rows, span)
                with as_block(rows.of(own_scores)[:, seen], spare, "rw") as block:
                    hide(visible, block, rows, seen, -math.inf)
                    with ahead.fetching() as fetch_piece:
                        stages.weigh(block, statistics, ir.TRUE, fetch_piece)
                    drop(block, rows, seen, seed, scoring.dropout, origin)
                store_block(statistics, rows.of(own_stats))


def pv(
    weights: Array,
    v: Array,
    stats: Array,
    partial: Array,
    table: Array,
    sequence_rows: Array,
    visible: Visibility,
    scoring: Scoring,
    origin: Origin,
    paging: Paging,
    chain: Chain,
    purpose: Purpose,
) -> None:
    """partial = RESCALE * partial + weights . v."""
    sequences = Sequences(sequence_rows, table, visible, origin, paging)
    sequences.check(weights, v, (), weights.shape[3])
    visible, v = sequences.visible, v.with_size(partial.shape[3])
    with workspace(weights) as space:
        blocking = Blocking(weights, v.shape[1], space.lanes, v.shape[3] * space.format.itemsize)
        fetched = Fetched(space, sequences.keys, packed(v), ahead := Lookahead.of(space))
        sums = Accumulator(space, blocking, fetched, purpose.for_backward > 0, scoring.dropout)
        spare = space.array(KEY_BLOCK, space.lanes)
        for panel, own in sequences.panels(blocking, weights, stats, partial):
            weights, stats, partial = own
            for span in (sweep := Sweep(visible, panel, KEY_BLOCK)):
                ahead.clear()
                fetched.fetch(sweep, span)
                sums.prepare(span)
                for n, rows in panel:
                    begins, ends = sweep.begins(rows, span), sweep.ends(rows, span)
                    with when(begins):
                        sums.blocks[n].fill(0.0)
                    with when(begins & chain.first.equals(0)):
                        load_block(rows.of(partial), sums.blocks[n])
                        load_block(rows.of(stats)[:, RESCALE : RESCALE + 1], spare)
                        scale_block(sums.blocks[n], spare[0].load())
                        ahead.expect(panel.after(n).of(partial))
                    _expect_next(ahead, weights, visible, panel, n, span)
                    with when(ends):
                        ahead.expect(rows.of(partial))

                    seen = seen_by_any(visible, rows, span)
                    on_edge = length(seen_by_all(visible, rows, seen)) < length(seen)
                    with (
                        when(length(seen) > 0),
                        as_block(rows.of(weights)[:, seen], spare, "r", apart=on_edge) as block,
                    ):
                        hide(visible, block, rows, seen, -0.0)
                        sums.add(
                            n, within(seen, span), block, 1.0, shared_keys(visible, rows, seen)
                        )
                    with when(ends):
                        store_block(sums.blocks[n], rows.of(partial))


def _expect_next(
    ahead: Lookahead, scores: Array, visible: Visibility, panel: Panel, n: Value, span: slice
) -> None:
    """List the scores of block `n + 1` for prefetching. The processor cannot foresee them, since
    each key's scores lie in another memory page."""
    rows = panel.after(n)
    ahead.expect(rows.of(scores)[:, seen_by_any(visible, rows, span)])
