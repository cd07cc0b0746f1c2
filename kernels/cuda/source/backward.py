"""The backward pass as multiply-adds, by the formulas in `kernels/cpu/gradients.py`.

A block keeps its rows' dq in registers, and adds to dk, dv and dbias atomically. So those three
are summed in an order that can change from run to run.
"""

from typing import Any

from startile.kernels.cuda.parameters import DELTA, INVERSE, LARGEST, REPAIRED, Tensor, Tile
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
    shared_load,
    shared_store,
    store,
    thread,
    warp_any,
    where,
)
from startile.kernels.cuda.programs import gradient_of
from startile.kernels.cuda.source import staged
from startile.kernels.cuda.source.blocks import hides_keys
from startile.kernels.cuda.source.rows import (
    Block,
    Keys,
    Row,
    fill,
    is_before,
    key_offset,
    load_at,
    load_own,
    locate,
    own_column,
    own_offset,
    own_row,
    row_at,
    store_own,
)
from startile.kernels.cuda.source.softmax import (
    HIDDEN,
    Changes,
    change_and_save,
    drop,
    exp,
    program_row,
)
from startile.kernels.cuda.source.staged import DOUT_ROWS, K_ROWS, Q_ROWS, V_ROWS
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.scoring import key_index
from startile.kernels.tile import FINAL_MAX, FINAL_SUM, Number


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor, dbias: Tensor, table: Tensor, mask: Tensor, bias: Tensor,
    seed: Tensor, terms: Tensor, marks: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """Of the `terms` and `marks` that `tensor_backward.survey` makes, it reads only the marks, and
    those only if it repairs."""
    block, keys = locate(q, k.shape[1], tile), Keys(table, alarms)
    if tile.repairs != 0 and not is_marked(marks, block):
        return
    store(alarms, REPAIRED, 1, tile.repairs != 0)
    p, ds = registers((2, V.own_keys)), registers((2, V.own_keys))
    sums, own_terms = registers((2, V.size // 4)), registers((2, 3))
    fill(sums, V.size // 4, 0.0)
    for r in range(2):
        found = row_terms(out, dout, stats, dlse, row_at(block, own_row(r)))
        own_terms[r, LARGEST], own_terms[r, INVERSE], own_terms[r, DELTA] = found
    staged.list_rows(q, dout, block)

    for first in range(block.start, block.stop, V.keys):
        if hides_keys(block, first, tile):
            continue
        count = staged.list_keys(k, v, keys, block, first, tile)
        staged.score(p, q, Q_ROWS, block.rows, k, K_ROWS, count)
        staged.score(ds, dout, DOUT_ROWS, block.rows, v, V_ROWS, count)
        changes = Changes(mask, bias, alarms)
        score_gradients(p, ds, own_terms, changes, seed, dbias, block, first, tile)
        for r in range(2):  # Leave -0.0 in dS where a key is hidden, and only there.
            for c in range(V.own_keys):
                ds[r, c] = where(is_minus_zero(p[r, c]), -0.0, ds[r, c] + 0.0)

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
    largest, inverse = softmax_terms(stats, row)
    return largest, inverse, delta


def softmax_terms(stats: Tensor, row: Row) -> tuple[Number, Number]:
    total = load_at(stats, row, FINAL_SUM, True)
    return load_at(stats, row, FINAL_MAX, True), where(total == 0.0, 0.0, 1.0 / total)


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


def score_gradients(
    p: Any, ds: Any, terms: Any, changes: Changes, seed: Tensor, dbias: Tensor, block: Block,
    first: int, tile: Tile,
) -> None:  # fmt: skip
    """Turn q . k into P, and dout . v into the gradient of the scaled q . k. Add to dbias, and to
    the gradients of learned arrays."""
    saved = registers((2, V.own_keys))
    change_and_save(p, saved, changes, block, first, tile)
    drop(ds, seed, block, first, tile)
    for r in range(2):
        row, own = (
            row_at(block, own_row(r)),
            (terms[r, LARGEST], terms[r, INVERSE], terms[r, DELTA]),
        )
        known = program_row(row, tile)
        for c in range(V.own_keys):
            p[r, c], ds[r, c] = through_softmax(p[r, c], ds[r, c], own)
            if V.has_dbias:
                is_there = row.exists & is_before(first, c, block.stop)
                atomic_add(dbias, own_offset(dbias, row, first, c), ds[r, c], is_there)
            if V.changes_scores:
                key, is_seen = (
                    key_index(tile.origin, first + own_column(c)),
                    is_minus_zero(p[r, c]) ^ True,
                )
                is_seen = is_seen & row.exists
                ds[r, c] = gradient_of(known, key, saved[r, c], ds[r, c], is_seen, tile)[0]
    drop(p, seed, block, first, tile)


def mark_offset(marks: Tensor, block: Block) -> int:
    return block.batch * marks.strides[0] + block.kv_head * marks.strides[1]


def is_marked(marks: Tensor, block: Block) -> bool:
    """Whether the survey found anything that is not finite in the block's key head."""
    return warp_any(load(marks, mark_offset(marks, block), True) != 0)
