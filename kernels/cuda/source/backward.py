"""The backward pass, by the formulas in `kernels/cpu/gradients.py`.

A block keeps its rows' dq in registers, and adds to dk, dv and dbias atomically. So those three
are summed in an order that can change from run to run.
"""

from typing import Any

from startile.kernels.cuda import primitives as xp
from startile.kernels.cuda.parameters import Tensor, Tile
from startile.kernels.cuda.primitives import (
    atomic_add,
    barrier,
    block_index,
    divide,
    fma,
    is_minus_zero,
    load,
    minimum,
    real,
    registers,
    rounded_product,
    shared_load,
    shared_store,
    store,
    thread,
    where,
)
from startile.kernels.cuda.source import staged
from startile.kernels.cuda.source.rows import (
    Block,
    Keys,
    Row,
    fill,
    key_offset,
    load_at,
    load_own,
    locate,
    own_column,
    own_row,
    row_at,
    row_offset,
    store_own,
)
from startile.kernels.cuda.source.softmax import HIDDEN, Changes, change, drop, exp
from startile.kernels.cuda.source.staged import DOUT_ROWS, K_ROWS, Q_ROWS, V_ROWS
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.scoring import capped
from startile.kernels.tile import FINAL_MAX, FINAL_SUM, Number


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor, dbias: Tensor, table: Tensor, mask: Tensor, bias: Tensor,
    slopes: Tensor, seed: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    block, keys = locate(q, k.shape[1], tile), Keys(table, alarms)
    p, ds, cap = registers((2, V.own_keys)), registers((2, V.own_keys)), registers((2, V.own_keys))
    sums, terms = registers((2, V.size // 4)), registers((2, 3))
    fill(sums, V.size // 4, 0.0)
    for r in range(2):
        row = row_at(block, own_row(r))
        terms[r, 0], terms[r, 1], terms[r, 2] = row_terms(out, dout, stats, dlse, row)
    staged.list_rows(q, dout, block)

    for first in range(block.start, block.stop, V.keys):
        count = staged.list_keys(k, v, keys, block, first, tile)
        staged.score(p, q, Q_ROWS, block.rows, k, K_ROWS, count)
        staged.score(ds, dout, DOUT_ROWS, block.rows, v, V_ROWS, count)
        if V.has_softcap:
            for r in range(2):
                for c in range(V.own_keys):
                    cap[r, c] = capped(rounded_product(p[r, c], tile.scale), tile.softcap, xp)[1]
        change(p, Changes(mask, bias, slopes), block, first, tile)
        drop(ds, seed, block, first, tile)
        for r in range(2):
            own_terms = terms[r, 0], terms[r, 1], terms[r, 2]
            for c in range(V.own_keys):
                p[r, c], ds[r, c] = through_softmax(p[r, c], ds[r, c], own_terms)
        drop(p, seed, block, first, tile)
        _through_changes(ds, p, cap, dbias, block, first)

        key = first + thread() // 4
        staged.share(p)
        offset, exists = key_offset(dv, keys, block, key, tile), key < block.stop
        staged.add_transposed(dv, offset, exists, 1.0, dout, DOUT_ROWS, block.rows)
        staged.share(ds)
        offset = key_offset(dk, keys, block, key, tile)
        staged.add_transposed(dk, offset, exists, tile.scale, q, Q_ROWS, block.rows)
        staged.accumulate(sums, V.size, k, K_ROWS, count)

    for r in range(2):
        row = row_at(block, own_row(r))
        for c in range(V.size // 4):
            sums[r, c] = load_own(dq, row, c, row.exists) + sums[r, c] * tile.scale
        for c in range(V.size // 4):
            store_own(dq, row, c, sums[r, c])


def sink_gradient(
    out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor, sinks: Tensor, dsinks: Tensor,
    alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """A block has one head. A sink has no value, so its dP is zero."""
    head, rows, total = block_index(), out.shape[0] * out.shape[2], real(0.0)
    sink = load(sinks, head * sinks.strides[1], True)
    for first in range(0, rows, THREADS):
        batch, query = divide(minimum(first + thread(), rows - 1), out.shape[2])
        row = Row(batch, head, query, first + thread() < rows)
        ds = through_softmax(sink, real(0.0), row_terms(out, dout, stats, dlse, row))[1]
        total = total + where(row.exists, ds, 0.0)
    shared_store(thread() * V.real_bytes, total)
    barrier()
    total = real(0.0)
    for other in range(THREADS):
        total = total + shared_load(other * V.real_bytes)
    store(dsinks, head * dsinks.strides[1], total, thread() == 0)


def row_terms(
    out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor, row: Row
) -> tuple[Number, Number, Number]:
    """A row's maximum, 1 / its sum, and its delta."""
    delta = row_dot(out, dout, row)
    if V.has_dlse:
        delta = delta - load_at(dlse, row, 0, True)
    total = load_at(stats, row, FINAL_SUM, True)
    return load_at(stats, row, FINAL_MAX, True), where(total == 0.0, 0.0, 1.0 / total), delta


def row_dot(out: Tensor, dout: Tensor, row: Row) -> Number:
    """rowsum(dout * out), summed in the order that dP is, so that a row with one key gets a dS of
    zero. A row with no key gets zero, whatever its dout."""
    total = real(0.0)
    for column in range(out.shape[3]):
        part = load_at(out, row, column, True)
        total = where(part == 0.0, total, fma(part, load_at(dout, row, column, True), total))
    return total


def through_softmax(score: Number, dp: Number, terms: Any) -> tuple[Number, Number]:
    """P and dS. Another kernel made the saved maximum, so a score may exceed it by a rounding."""
    largest, inverse, delta = terms
    is_hidden = (score == HIDDEN) | (inverse == 0.0)
    weight = exp(where(score > largest, 0.0, score - largest)) * inverse
    return where(is_hidden, -0.0, weight), where(is_hidden, 0.0, weight * (dp - delta))


def _through_changes(ds: Any, p: Any, cap: Any, dbias: Tensor, block: Block, first: int) -> None:
    """Give dbias its part, pass the softcap, and leave -0.0 in dS only where a key is hidden."""
    for r in range(2):
        row = row_at(block, own_row(r))
        for c in range(V.own_keys):
            is_hidden = is_minus_zero(p[r, c])
            if V.has_dbias:
                key = first + own_column(c)
                offset = row_offset(dbias, row) + key * dbias.strides[3]
                atomic_add(dbias, offset, ds[r, c], row.exists & (key < block.stop))
            value = ds[r, c] * cap[r, c] if V.has_softcap else ds[r, c]
            ds[r, c] = where(is_hidden, -0.0, where(value == 0.0, 0.0, value))
