"""The kernels that run all the stages on a block while it is in cache.

`stats` with STATS columns asks for the state, and with fewer for the finished rows.
"""

from typing import Any

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import when
from startile.kernels.cpu import narrow, stages, wide
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Blocking, Panel, store_block
from startile.kernels.cpu.programs.hooks import Hooks
from startile.kernels.cpu.rules import Changes, drop
from startile.kernels.cpu.sequences import Sequences, packed
from startile.kernels.cpu.sweep import length, shared_keys, within
from startile.kernels.cpu.workspace import workspace
from startile.kernels.scoring import Scoring
from startile.kernels.tile import RESCALE, STATS, Origin, Paging, Purpose, Visibility


def flash(*operands: Any) -> None:
    """Attention for a tile of queries over a split of keys, or for each of a range of sequences."""
    _attend(wide.Products, *operands)


def decode(*operands: Any) -> None:
    """`flash` for a few queries to a key head."""
    _attend(narrow.Products, *operands)


def _attend(
    kind: type[wide.Products | narrow.Products],
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    stats: Array,
    table: Array,
    mask: Array,
    bias: Array,
    seed: Array,
    sequence_rows: Array,
    visible: Visibility,
    scoring: Scoring,
    origin: Origin,
    paging: Paging,
    purpose: Purpose,
    hooks: Hooks,
) -> None:
    sequences = Sequences(sequence_rows, table, visible, origin, paging)
    sequences.check(q, k, (mask, bias))
    k, v = k.with_size(q.shape[3]), v.with_size(out.shape[3])
    visible, origin = sequences.visible, sequences.origin
    with workspace(q) as space:
        most_keys, lanes = shape = kind.block_shape(space, k)
        blocking = Blocking(q, k.shape[1], lanes, (q.shape[3] + v.shape[3]) * space.format.itemsize)
        products = kind(space, blocking, sequences.keys, packed(k), packed(v), scoring, purpose)
        changes = Changes(space, shape, (mask, bias), (visible, origin, hooks))
        statistics = space.array(blocking.most_blocks, STATS, lanes)
        spare = space.array(most_keys + stages.SPARE_ROWS, lanes)

        def attend(panel: Panel, q: Array, out: Array, stats: Array) -> None:
            for span in (sweep := changes.sweep(panel, most_keys)):
                with when(changes.has_keys(panel, span)):
                    products.fetch(sweep, span)
                for n, rows in panel:
                    begins, ends = sweep.begins(rows, span), sweep.ends(rows, span)
                    with when(ends):
                        products.expect(rows.of(out))
                    with when(begins):
                        products.start(n, rows.of(q))
                        stages.clear(statistics[n])
                        products.expect(panel.after(n).of(q))

                    seen = changes.narrow(rows, span)
                    with when(length(seen) > 0):
                        scores, fetched = spare[: length(seen)], within(seen, span)
                        shared = shared_keys(visible, rows, seen)
                        products.score(n, rows.count, fetched, shared, scores)
                        changes.apply(scores, rows, seen)
                        stages.weigh(scores, statistics[n], products.needs_marks)
                        drop(scores, rows, seen, seed, scoring.dropout, origin)
                        products.add(n, rows.count, fetched, shared, scores, statistics[n, RESCALE])

                    with when(ends):
                        with when(ir.value(stats.shape[3]) < STATS):
                            products.finish(n, rows.count, statistics[n])
                        products.store(n, rows.of(out))
                        store_block(statistics[n], rows.of(stats))

        for panel, own in sequences.panels(blocking, q, out, stats):
            attend(panel, *own)
    changes.finish()
