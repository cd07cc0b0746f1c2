"""The backward pass. With P the softmax of the scores S, which are computed again:

    delta = rowsum(dout * out) - dlse     dv += P^T dout
    dP    = dout v^T                      dk += scale * dS^T q
    dS    = P * (dP - delta)              dq += scale * dS k          dbias += dS

Dropout scales dP, and the P in dv, as it scaled the weights. dS goes back through a program
after dbias has taken it. S comes from the forward pass's own routines, so it has the same bits and
never exceeds the saved maximum.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import either, loop, spans, when
from startile.kernels.codegen.ir import Index, Value, Variable, fma, maximum, minimum, where
from startile.kernels.cpu.arrays import Array, add, copy
from startile.kernels.cpu.blocks import (
    Blocking,
    Panel,
    Rows,
    each_block,
    load_block,
    scale_block,
    store_block,
)
from startile.kernels.cpu.exponential import exp
from startile.kernels.cpu.lookahead import Lookahead
from startile.kernels.cpu.paired import PAIRS, along_rows, pair_rows
from startile.kernels.cpu.products import (
    all_finite,
    is_hidden,
    multiply,
    multiply_visible,
    padded,
    zeros_like,
)
from startile.kernels.cpu.programs.hooks import Hooks
from startile.kernels.cpu.rules import Changes, drop
from startile.kernels.cpu.sequences import Sequences, packed
from startile.kernels.cpu.sweep import Sweep, length, shared_keys, within
from startile.kernels.cpu.wide import Accumulator, Fetched, Scorer, factor_rows
from startile.kernels.cpu.workspace import Workspace, workspace
from startile.kernels.scoring import Scoring
from startile.kernels.tile import FINAL_MAX, FINAL_STATS, FINAL_SUM, LSE, Origin, Paging, Visibility

KEY_BLOCK = 96
GROUP_QUERIES = 64
"""dk and dv sum over queries, so the blocks that hold this many are multiplied together."""

_DELTA = LSE
"""The row of a block's statistics that holds delta. It replaces the lse, which is not needed."""


def backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    dout: Array,
    stats: Array,
    dlse: Array,
    dq: Array,
    dk: Array,
    dv: Array,
    dbias: Array,
    table: Array,
    mask: Array,
    bias: Array,
    seed: Array,
    sequence_rows: Array,
    visible: Visibility,
    scoring: Scoring,
    origin: Origin,
    paging: Paging,
    hooks: Hooks,
) -> None:
    """Add one tile's part of each gradient."""
    sequences = Sequences(sequence_rows, table, visible, origin, paging)
    sequences.check(q, k, (mask, bias, dbias))
    visible, origin, keys = sequences.visible, sequences.origin, sequences.keys
    k, v, dk, dv = map(packed, (k, v, dk, dv))
    with workspace(q) as space:
        lanes, scale, size = space.lanes, space.number(scoring.scale), q.shape[3]
        per_query = (3 * size + 2 * v.shape[3]) * space.format.itemsize
        blocking, shape = Blocking(q, k.shape[1], lanes, per_query), (KEY_BLOCK, lanes)
        ahead = Lookahead.of(space)
        k_rows, v_rows = Fetched(space, keys, k, ahead), Fetched(space, keys, v, ahead)
        scorer = Scorer(space, blocking.most_blocks, k_rows, scale)
        douts = Scorer(space, blocking.most_blocks, v_rows, None)
        dqs = Accumulator(space, blocking, k_rows, takes_rest=ir.TRUE)
        dks, dvs = (_KeySums(space, blocking, x, ahead) for x in (scorer, douts))
        changes = Changes(space, shape, (mask, bias), (visible, origin, hooks))
        statistics = space.array(blocking.most_blocks, FINAL_STATS, lanes)
        all_p, all_ds = (space.array(KEY_BLOCK, GROUP_QUERIES) for _ in range(2))
        outs, wide_douts = (space.array(v.shape[3], lanes) for _ in range(2))
        spare = space.array(lanes, maximum(size, KEY_BLOCK))

        def add_block(block: Array, matrix: Array) -> None:
            copy(block[:, : matrix.shape[0]].T, spare)
            add(spare[: matrix.shape[0], : matrix.shape[1]], matrix)

        def differentiate(
            n: Value, rows: Rows, span: slice, seen: slice, p: Array, ds: Array
        ) -> None:
            fetched, shared = within(seen, span), shared_keys(visible, rows, seen)
            scorer.score(n, fetched, p, shared)
            changes.apply(p, rows, seen)
            douts.score(n, fetched, ds, shared)
            drop(ds, rows, seen, seed, scoring.dropout, origin)
            _through_softmax(p, ds, statistics[n])
            drop(p, rows, seen, seed, scoring.dropout, origin)
            with when(dbias.given):
                add_block(ds, rows.of(dbias.broadcast())[:, seen])
            changes.differentiate(ds, p, rows, seen)
            dqs.add(n, fetched, ds, 1.0, shared, marks=p)

        def sweep_keys(panel: Panel, q: Array, dq: Array, *saved: Array) -> None:
            for n, rows in panel:
                scorer.load(n, rows.of(q))
                if space.pairs:
                    douts.load(n, rows.of(saved[1]))
                block = wide_douts if space.pairs else douts.blocks[n]
                _load_row_terms(rows, saved, outs, block, statistics[n])
                dqs.blocks[n].fill(0.0)
            dks.load(panel)
            dvs.load(panel)

            for span in _spans_with_keys(sweep := changes.sweep(panel, KEY_BLOCK), changes):
                ahead.clear()
                for fetched_rows, sums, gradient in ((k_rows, dks, dk), (v_rows, dvs, dv)):
                    fetched_rows.fetch(sweep, span)
                    sums.clear(span)
                    keys.expect(gradient, panel, span, ahead)
                dqs.prepare(span)
                for group in spans(0, panel.count, GROUP_QUERIES // lanes):
                    start, stop = Variable(length(span)), Variable(ir.constant(0))
                    for n in loop(group.start, group.stop):
                        rows, lane = panel[n], (n - group.start) * lanes
                        with when(sweep.ends(rows, span)):
                            ahead.expect(rows.of(dq))
                            for operand in (q, *saved[:2]):
                                ahead.expect(panel.following(1)[n].of(operand))
                        p, ds = (_columns(x[: length(span)], lane, lanes) for x in (all_p, all_ds))
                        seen = changes.narrow(rows, span)
                        fetched = within(seen, span)
                        for block in (p, ds):
                            block[: fetched.start].fill(-0.0)
                            block[fetched.stop :].fill(-0.0)
                        with when(length(seen) > 0):
                            differentiate(n, rows, span, seen, p[fetched], ds[fetched])
                            start.set(minimum(start, fetched.start))
                            stop.set(maximum(stop, fetched.stop))
                    with when(start < stop):
                        used = slice(Value(start.llvm), Value(stop.llvm))
                        dks.add(group, used, all_ds, all_p)
                        dvs.add(group, used, all_p, all_p)
                keys.add(dks.sums, panel, span, dk)
                keys.add(dvs.sums, panel, span, dv)

            for n, rows in panel:
                scale_block(dqs.blocks[n], scale)
                add_block(dqs.blocks[n], rows.of(dq))

        for panel, own in sequences.panels(blocking, q, dq, out, dout, stats, dlse):
            sweep_keys(panel, *own)
    changes.finish()


def _spans_with_keys(sweep: Sweep, changes: Changes) -> Iterator[slice]:
    for span in sweep:
        with when(changes.has_keys(sweep.panel, span)):
            yield span


def sink_gradient(
    out: Array, dout: Array, stats: Array, dlse: Array, sinks: Array, dsinks: Array
) -> None:
    """A sink has no value, so its dS is -P * delta. Sum that over each head's rows."""
    with workspace(stats) as space:
        lanes = space.lanes
        outs, douts = (space.array(out.shape[3], lanes) for _ in range(2))
        statistics, terms = space.array(FINAL_STATS, lanes), space.array(2, lanes)
        for h in loop(0, out.shape[1]):
            total = Variable(ir.constant(0.0, ir.F64))
            operands = [x[:, h : h + 1] for x in (out, dout, stats, dlse)]
            for rows in each_block(operands[0], lanes):
                _load_row_terms(rows, operands, outs, douts, statistics)
                load_block(rows.of(sinks[:, h : h + 1].broadcast()), terms)
                terms[1].fill(0.0)
                _through_softmax(terms[:1], terms[1:], statistics)
                for lane in loop(0, rows.count):
                    total.set(total + ir.cast("fpext", terms[1, lane].load(), ir.F64))
            dsinks[0, h, 0, 0].store(total)


def merge_gradient(
    out: Array,
    dout: Array,
    stats: Array,
    dlse: Array,
    part: Array,
    part_lse: Array,
    dpart: Array,
    dpart_lse: Array,
) -> None:
    """The gradients of one of the parts that were merged into `out`.

    A part counts as one key, whose score is its lse and whose value is its output.
    """
    with workspace(stats) as space:
        lanes = space.lanes
        outs, douts = (space.array(out.shape[3], lanes) for _ in range(2))
        statistics, terms = space.array(FINAL_STATS, lanes), space.array(2, lanes)
        for rows in each_block(out, lanes):
            _load_row_terms(rows, (out, dout, stats, dlse), outs, douts, statistics)
            load_block(rows.of(part), outs)
            load_block(rows.of(part_lse), terms)
            terms[1].store(_dot(outs, douts))
            _through_softmax(terms[:1], terms[1:], statistics)
            weight = terms[0].load()
            for d in loop(0, douts.shape[0]):
                douts[d].store(where(is_hidden(weight), 0.0, weight * douts[d].load()))
            store_block(douts, rows.of(dpart))
            store_block(terms[1:], rows.of(dpart_lse))


class _KeySums:
    """dk or dv for a block of keys: a product that runs over queries, with the head size along
    the lanes. So it keeps a second, transposed, copy of the panel's q or dout."""

    def __init__(
        self, space: Workspace, blocking: Blocking, scorer: Scorer, ahead: Lookahead
    ) -> None:
        self._ahead, self._scorer, self._is_paired = ahead, scorer, space.pairs is not None
        self._lanes, self._size = blocking.lanes, padded(scorer.size, blocking.lanes)
        rows = blocking.most_blocks * blocking.lanes
        if self._is_paired:
            self._rows = replace(scorer.rows, shape=(rows, self._size))
            self._pairs = space.array(rows // 2, self._size, format_=PAIRS)
            self._factors = factor_rows(space, KEY_BLOCK, GROUP_QUERIES)
        else:
            self._rows = space.array(rows, self._size)
        self.sums = space.array(KEY_BLOCK, self._size)
        self._finite = Variable(ir.TRUE)

    def load(self, panel: Panel) -> None:
        rows, blocks = self._rows[: panel.count * self._lanes], self._scorer.blocks
        if self._is_paired:
            pair_rows(rows, self._pairs[: panel.count * self._lanes // 2])
        else:
            with when(ir.value(blocks.shape[1]) < self._size):
                _columns(rows, self._size - self._lanes, self._lanes).fill(0.0)
            for n in loop(0, panel.count):
                copy(blocks[n].T, rows[n * self._lanes :])
        self._finite.set(all_finite(rows))

    def clear(self, span: slice) -> None:
        for d in loop(0, self._size, self._lanes):
            _columns(self.sums[: length(span)], d, self._lanes).fill(0.0)

    def add(self, group: slice, keys: slice, factors: Array, weights: Array) -> None:
        start, stop = group.start * self._lanes, group.stop * self._lanes
        if self._is_paired:
            for j in loop(0, length(keys)):
                self._factors[j].store(factors[keys.start + j].load())
        for d in loop(0, self._size, self._lanes):
            block, sums = (
                _columns(x, d, self._lanes) for x in (self._rows[start:stop], self.sums[keys])
            )
            if self._is_paired:
                pairs = _columns(self._pairs[start // 2 : stop // 2], d, self._lanes)
                multiply(
                    along_rows(self._factors), pairs, sums, 1.0, self._ahead, self._scorer.gain
                )
            for finite in either(self._finite):
                if not finite:
                    multiply_visible(
                        factors[keys], block, sums, 1.0, weights[keys], False, self._scorer.gain
                    )
                elif not self._is_paired:
                    multiply(factors[keys], block, sums, 1.0, self._ahead)


def _load_row_terms(
    rows: Rows, saved: Sequence[Array], outs: Array, douts: Array, statistics: Array
) -> None:
    """Load some rows of `saved`, which is (out, dout, stats, dlse), and work out their delta."""
    out, dout, stats, dlse = saved
    for array, block in ((out, outs), (dout, douts), (stats, statistics)):
        load_block(rows.of(array), block)
    statistics[_DELTA].fill(0.0)
    with when(dlse.given):
        load_block(rows.of(dlse), statistics[_DELTA:])
    statistics[_DELTA].store(_dot(outs, douts) - statistics[_DELTA].load())


def _dot(outs: Array, douts: Array) -> Value:
    """rowsum(dout * out), summed in the order that dP is, so that a row with one key gets a dS of
    exactly zero. A row with no key gets zero, whatever its dout."""
    total = zeros_like(outs)
    for d in loop(0, outs.shape[0]):
        part = outs[d].load()
        total.set(where(part.equals(0.0), total, fma(part, douts[d].load(), total)))
    return total


def _through_softmax(p: Array, ds: Array, statistics: Array) -> None:
    """S becomes P, and dP becomes dS."""
    largest, total, delta = (statistics[row].load() for row in (FINAL_MAX, FINAL_SUM, _DELTA))
    empty, inverse = total.equals(0.0), ir.constant(1.0, total.type) / total
    for j in loop(0, p.shape[0]):
        score = p[j].load()
        hidden, weight = score.equals(-math.inf) | empty, exp(score - largest) * inverse
        p[j].store(where(hidden, -0.0, weight))
        ds[j].store(where(hidden, 0.0, weight * (ds[j].load() - delta)))


def _columns(matrix: Array, first: Index, lanes: int) -> Array:
    """Some columns of a wider workspace matrix, as a block."""
    return replace(matrix[:, first:], shape=(matrix.shape[0], lanes))
