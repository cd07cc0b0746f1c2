"""The kernels of the forward pass. Each takes its codelet's operands, the alarms, and a `Tile`."""

from typing import Any

from startile.kernels.cuda.parameters import REPAIRED, Tensor, Tile
from startile.kernels.cuda.primitives import (
    barrier,
    barrier_any,
    fma,
    load,
    maximum,
    narrow,
    real,
    registers,
    store,
    wait_for_copies,
    where,
)
from startile.kernels.cuda.source import staged, tensor_cores
from startile.kernels.cuda.source.blocks import hides_keys
from startile.kernels.cuda.source.rows import (
    Block,
    Keys,
    fill,
    is_before,
    is_within,
    load_at,
    load_own,
    locate,
    own_column,
    own_offset,
    own_row,
    row_at,
    scale_by,
    span,
    store_at,
    store_own,
)
from startile.kernels.cuda.source.softmax import (
    HIDDEN,
    Changes,
    change,
    draws_of,
    drop,
    dropped,
    exp,
    finish,
    marked,
    needs_repair,
    origin_for,
    quad_maximum,
    quad_sum,
    start_rows,
    store_state,
    weigh,
)
from startile.kernels.cuda.source.staged import K_ROWS, Q_ROWS, V_ROWS
from startile.kernels.cuda.variant import V
from startile.kernels.tile import CARRY, MAX, RESCALE, SUM, Number


def tensor_flash(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, table: Tensor, mask: Tensor,
    bias: Tensor, seed: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """FlashAttention-2's forward pass (Dao, 2023). Warps split the rows, so they exchange nothing.
    V arrives while the scores are made, and the next K while the softmax and P V are."""
    block, keys = locate(q, k.shape[1], tile), Keys(table, alarms)
    scores, sums = registers((V.own_rows, V.own_keys)), registers((V.own_rows, V.own_columns))
    largest, totals = registers(V.own_rows), registers(V.own_rows)
    start_rows(sums, largest, totals)
    k_at, v_at = tensor_cores.cursor(k, block), tensor_cores.cursor(v, block)
    if block.start < block.stop:
        tensor_cores.fetch_rows(q, block, 0)
        k_at = tensor_cores.fetch_keys(k, k_at, keys, block, block.start, tile)

    first = block.start
    while first < block.stop:  # A `range` would count in 64 bits.
        following = narrow(first + V.keys)
        wait_for_copies()
        barrier()
        v_at = tensor_cores.fetch_values(v, v_at, keys, block, first, tile)
        is_hidden = hides_keys(block, first, tile)  # Its keys pass through even so.
        if not is_hidden:
            tensor_cores.score(scores, 0, V.k_tile)
            if V.may_overflow:
                for r in range(V.own_rows):
                    totals[r] = totals[r] + _overflow_in(scores, r)
            change(scores, Changes(mask, bias, alarms), block, first, tile)
        wait_for_copies()
        barrier()
        if following < block.stop:
            k_at = tensor_cores.fetch_keys(k, k_at, keys, block, following, tile)
        if not is_hidden:
            weigh(scores, sums, largest, totals, tile)
            drop(scores, seed, block, first, tile)
            if V.has_split_weights and V.has_seed:  # A lone weight must be 1, or its dS is not 0.
                scale_by(scores, V.own_keys, real(1.0) / tile.boost)
            tensor_cores.accumulate(sums, scores)
        first = following

    if V.has_split_weights and V.has_seed:
        scale_by(sums, V.own_columns, tile.boost)
    finish(out, stats, sums, largest, totals, block, tile)


def shared_flash(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, table: Tensor, mask: Tensor,
    bias: Tensor, seed: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    block, keys = locate(q, k.shape[1], tile), Keys(table, alarms)
    scores, sums = registers((V.own_rows, V.own_keys)), registers((V.own_rows, V.own_columns))
    largest, totals = registers(V.own_rows), registers(V.own_rows)
    if tile.repairs != 0 and not needs_repair(stats, block):
        return
    store(alarms, REPAIRED, 1, tile.repairs != 0)
    start_rows(sums, largest, totals)
    staged.list_rows(q, q, block)

    for first in range(block.start, block.stop, V.keys):
        if hides_keys(block, first, tile):
            continue
        count = staged.list_keys(k, v, keys, block, first, tile)
        staged.score(scores, q, Q_ROWS, block.rows, k, K_ROWS, count)
        change(scores, Changes(mask, bias, alarms), block, first, tile)
        weigh(scores, sums, largest, totals, tile)
        drop(scores, seed, block, first, tile)
        staged.share(scores)
        staged.accumulate(sums, V.value_size, v, V_ROWS, count)

    finish(out, stats, sums, largest, totals, block, tile)


def _overflow_in(products: Any, r: int) -> Number:
    """NaN if a product of the row is not finite, else 0. A -inf would pass for a hidden key."""
    check = real(0.0)
    for c in range(V.own_keys):
        check = fma(products[r, c], 0.0, check)
    return check


def qk(
    q: Tensor, k: Tensor, out: Tensor, table: Tensor, mask: Tensor, bias: Tensor,
    alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    block, keys = locate(q, k.shape[1], tile), Keys(table, alarms)
    scores, changes = registers((V.own_rows, V.own_keys)), Changes(mask, bias, alarms)
    if V.on_tensor_cores:
        k_at, check = tensor_cores.cursor(k, block), real(0.0)
        if block.start < block.stop:
            tensor_cores.fetch_rows(q, block, 0)
            k_at = tensor_cores.fetch_keys(k, k_at, keys, block, block.start, tile)
        for first in range(block.start, block.stop, V.keys):
            wait_for_copies()
            barrier()
            tensor_cores.score(scores, 0, V.k_tile)
            if V.may_overflow:
                check = check + _overflow_in(scores, 0) + _overflow_in(scores, 1)
            barrier()
            if first + V.keys < block.stop:
                k_at = tensor_cores.fetch_keys(k, k_at, keys, block, first + V.keys, tile)
            _store_scores(out, scores, changes, block, first, tile)
        if not V.may_overflow or not barrier_any(check != 0.0):
            return

    staged.list_rows(q, q, block)
    for first in range(block.start, block.stop, V.keys):
        count = staged.list_keys(k, k, keys, block, first, tile)
        staged.score(scores, q, Q_ROWS, block.rows, k, K_ROWS, count)
        _store_scores(out, scores, changes, block, first, tile)


def _store_scores(
    out: Tensor, scores: Any, changes: Changes, block: Block, first: int, tile: Tile
) -> None:
    change(scores, changes, block, first, tile)
    for r in range(V.own_rows):
        row = row_at(block, own_row(r))
        for c in range(V.own_keys):
            is_there = row.exists & is_before(first, c, block.stop)
            store(out, own_offset(out, row, first, c), scores[r, c], is_there)


def softmax(scores: Tensor, stats: Tensor, seed: Tensor, alarms: Tensor, tile: Tile) -> None:
    """Two passes over each row: one for its maximum, and one for the weights and their sum."""
    block = locate(scores, scores.shape[1], tile)
    for r in range(V.own_rows):
        row = row_at(block, own_row(r))
        start, stop = span(tile, block.boundary, row.query)
        stop = where(row.exists, stop, 0)
        goes_on = row.exists & (tile.first == 0)
        previous = where(goes_on, load_at(stats, row, MAX, goes_on), HIDDEN)
        before = load_at(stats, row, SUM, goes_on) + load_at(stats, row, CARRY, goes_on)

        top = previous
        for first in range(block.start, block.stop, V.keys):
            for c in range(V.own_keys):
                key = first + own_column(c)
                is_seen = (start <= key) & (key < stop)
                top = where(is_seen, maximum(top, load_at(scores, row, key, is_seen)), top)
        top = quad_maximum(top)
        origin, total = origin_for(top), real(0.0)

        draws = draws_of(seed, row, tile) if V.has_seed else (0, 0)
        for first in range(block.start, block.stop, V.keys):
            subtotal = real(0.0)
            for c in range(V.own_keys):
                key = first + own_column(c)
                is_seen = (start <= key) & (key < stop)
                score = where(is_seen, load_at(scores, row, key, is_seen), HIDDEN)
                weight = marked(exp(score - origin), score)
                subtotal = subtotal + weight
                weight = dropped(weight, draws, key, tile) if V.has_seed else weight
                store_at(scores, row, key, weight, is_seen)
            total = total + subtotal

        rescale = exp(previous - origin)
        state = top, before * rescale + quad_sum(total), real(0.0), rescale
        store_state(stats, row, state, own_column(0) == 0)


def pv(
    weights: Tensor, v: Tensor, stats: Tensor, partial: Tensor, table: Tensor, alarms: Tensor,
    tile: Tile,
) -> None:  # fmt: skip
    block, keys = locate(weights, v.shape[1], tile), Keys(table, alarms)
    own, sums = registers((V.own_rows, V.own_keys)), registers((V.own_rows, V.own_columns))
    is_owed = True
    if V.on_tensor_cores:
        fill(sums, V.own_columns, 0.0)
        v_at = tensor_cores.cursor(v, block)
        for first in range(block.start, block.stop, V.keys):
            v_at = tensor_cores.fetch_values(v, v_at, keys, block, first, tile)
            _load_weights(own, weights, block, first, tile)
            if V.has_split_weights:  # As in `tensor_flash`.
                scale_by(own, V.own_keys, real(1.0) / tile.boost)
            wait_for_copies()
            barrier()
            tensor_cores.accumulate(sums, own)
            barrier()
        if V.has_split_weights:
            scale_by(sums, V.own_columns, tile.boost)
        check = real(0.0)
        for c in range(V.own_columns):
            check = check + (sums[0, c] + sums[1, c]) * 0.0
        is_owed = barrier_any(check != 0.0)

    if is_owed:
        fill(sums, V.own_columns, 0.0)
        for first in range(block.start, block.stop, V.keys):
            count = staged.list_keys(v, v, keys, block, first, tile)
            _load_weights(own, weights, block, first, tile)
            staged.share(own)
            staged.accumulate(sums, V.value_size, v, V_ROWS, count)

    for r in range(V.own_rows):
        row = row_at(block, own_row(r))
        goes_on = row.exists & (tile.first == 0)
        rescale = load_at(stats, row, RESCALE, goes_on)
        for c in range(V.own_columns):
            sums[r, c] = load_own(partial, row, c, goes_on) * rescale + sums[r, c]
        for c in range(V.own_columns):
            store_own(partial, row, c, sums[r, c])


def _load_weights(own: Any, weights: Tensor, block: Block, first: int, tile: Tile) -> None:
    for r in range(V.own_rows):
        row = row_at(block, own_row(r))
        start, stop = span(tile, block.boundary, row.query)
        for c in range(V.own_keys):
            is_seen = is_within(first, c, start, stop)
            weight = load(weights, own_offset(weights, row, first, c), is_seen)
            own[r, c] = where(is_seen, weight, -0.0)
