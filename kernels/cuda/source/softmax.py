"""What is done to a block's scores between the two products: `scoring`, then the online softmax."""

import math
from typing import Any, NamedTuple

from startile.kernels.cuda import primitives as xp
from startile.kernels.cuda.parameters import BAD_MASK, BAD_SCORE, Tensor, Tile
from startile.kernels.cuda.primitives import (
    barrier_any,
    exact_fma,
    exp2,
    fma,
    load,
    log,
    maximum,
    narrow,
    real,
    registers,
    rounded_product,
    shuffle_xor,
    store,
    thread,
    warp_any,
    where,
)
from startile.kernels.cuda.programs import mask_of, of_row, score_of
from startile.kernels.cuda.source.blocks import needs_mask, state_at
from startile.kernels.cuda.source.rows import (
    Block,
    Row,
    fill,
    is_within,
    load_at,
    own_column,
    own_row,
    row_at,
    span,
    store_at,
    store_own,
)
from startile.kernels.cuda.variant import V
from startile.kernels.expressions.sparsity import FULL, PARTIAL
from startile.kernels.scoring import keeps, key_index, position, query_index, stream
from startile.kernels.tile import (
    CARRY,
    FINAL_MAX,
    FINAL_STATS,
    FINAL_SUM,
    LSE,
    MAX,
    RESCALE,
    STATS,
    SUM,
    Number,
)

HIDDEN = -math.inf
LOG2_E = math.log2(math.e)
_WORD = 0xFFFFFFFF


class Changes(NamedTuple):
    mask: Tensor
    bias: Tensor
    alarms: Tensor


def change(scores: Any, changes: Changes, block: Block, first: int, tile: Tile) -> None:
    """Turn q . k into scores, for the keys from `first`. What a row does not see becomes -inf."""
    change_and_save(scores, scores, changes, block, first, tile)


def change_and_save(
    scores: Any, saved: Any, changes: Changes, block: Block, first: int, tile: Tile
) -> None:
    """`saved` gets what the program's backward pass needs. It may be `scores`, which come after."""
    if V.scales_first:
        is_masked = V.has_mask_mod and needs_mask(block, first, tile)
        for r in range(V.own_rows):
            row = row_at(block, own_row(r))
            known, keys = program_row(row, tile), span(tile, block.boundary, row.query)
            for c in range(V.own_keys):
                key, score = first + own_column(c), rounded_product(scores[r, c], tile.scale)
                term, is_kept = _bias_and_mask(changes, row, key, tile)
                counts = V.can_fail and row.exists & is_within(first, c, keys[0], keys[1])
                if V.has_mask_mod and is_masked:
                    state = state_at(row, key, tile)
                    is_shown, is_valid = mask_of(known, key_index(tile.origin, key), tile)
                    _check(is_valid, counts & is_kept & (state == PARTIAL), changes, BAD_MASK)
                    is_kept = is_kept & ((state == FULL) | ((state == PARTIAL) & is_shown))
                if V.changes_scores:
                    score, saved[r, c], is_valid = score_of(
                        known, key_index(tile.origin, key), score, tile
                    )
                    score = rounded_product(score, 1.0)
                    _check(is_valid, counts & is_kept, changes, BAD_SCORE)
                scores[r, c] = where(is_kept, score + term if V.has_bias else score, HIDDEN)
    if first < block.clear_start or narrow(first + V.keys) > block.clear_stop:
        hide(scores, block, first, HIDDEN, tile)


def program_row(row: Row, tile: Tile) -> Any:
    if not V.changes_scores and not V.has_mask_mod:
        return 0
    origin = tile.origin
    return of_row(
        origin.batch + row.batch, origin.head + row.head, position(origin, row.query), tile
    )


def _bias_and_mask(changes: Changes, row: Row, key: Number, tile: Tile) -> tuple[Number, Number]:
    """The bias, and whether neither it nor the mask hides the key."""
    term, is_kept, exists = real(0.0), True, key < tile.visible.keys
    if V.has_bias:
        term = load_at(changes.bias, row, key, exists)
        is_kept = term != HIDDEN
    if V.has_mask:
        is_kept = is_kept & (load_at(changes.mask, row, key, exists) != 0)
    return term, is_kept


def _check(is_valid: Number, counts: Number, changes: Changes, alarm: int) -> None:
    if V.can_fail:
        store(changes.alarms, alarm, 1, counts & (is_valid ^ True))


def hide(values: Any, block: Block, first: int, mark: float, tile: Tile) -> None:
    for r in range(V.own_rows):
        start, stop = span(tile, block.boundary, row_at(block, own_row(r)).query)
        for c in range(V.own_keys):
            values[r, c] = where(is_within(first, c, start, stop), values[r, c], mark)


def start_rows(sums: Any, largest: Any, totals: Any) -> None:
    fill(sums, V.own_columns, 0.0)
    for r in range(V.own_rows):
        largest[r], totals[r] = HIDDEN, 0.0


def weigh(scores: Any, sums: Any, largest: Any, totals: Any, tile: Tile) -> None:
    """One step of the online softmax: scores become weights, and the sums so far are rescaled."""
    tops = registers(V.own_rows)
    if warp_any(find_maxima(scores, largest, tops)):  # Late in a long row, that is rare.
        raise_maxima(tops, largest, totals, tile)
        rescale(sums, tops)
    exponentiate(scores, largest, totals, tile)


def find_maxima(scores: Any, largest: Any, tops: Any) -> Number:
    """Set `tops` to each row's largest score with these. Returns whether any is a new one."""
    has_grown = False
    for r in range(V.own_rows):
        top = largest[r]
        for c in range(V.own_keys):
            top = maximum(top, scores[r, c])
        tops[r] = quad_maximum(top)
        has_grown = has_grown | (tops[r] > largest[r])
    return has_grown


def raise_maxima(tops: Any, largest: Any, totals: Any, tile: Tile) -> None:
    """Make `tops` the `largest`, and leave in them the factors that the sums so far need."""
    for r in range(V.own_rows):
        largest[r], tops[r] = tops[r], _factor(largest[r], origin_for(tops[r]), tile)
        totals[r] = totals[r] * tops[r]


def rescale(sums: Any, factors: Any) -> None:
    for r in range(V.own_rows):
        for c in range(V.own_columns):
            sums[r, c] = sums[r, c] * factors[r]


def exponentiate(scores: Any, largest: Any, totals: Any, tile: Tile) -> None:
    """Each thread totals only its own weights, until `finish`."""
    for r in range(V.own_rows):
        origin, total = origin_for(largest[r]), real(-0.0)
        for c in range(V.own_keys):
            weight = _weight(scores[r, c], origin, tile)
            total = total + weight
            scores[r, c] = weight if V.on_tensor_cores else marked(weight, scores[r, c])
        totals[r] = totals[r] + total


def _weight(score: Number, origin: Number, tile: Tile) -> Number:
    """Unless the scores are scaled already, one instruction scales a score and subtracts the
    origin. That is rounded, so all a row's weights are off by one factor, until `finish`."""
    if V.scales_first:
        return exp(score - origin)
    return exp2(exact_fma(score, LOG2_E * tile.scale, -_in_bits(origin, tile)))


def _factor(old: Number, new: Number, tile: Tile) -> Number:
    return exp(old - new) if V.scales_first else exp2(_in_bits(old, tile) - _in_bits(new, tile))


def _in_bits(product: Number, tile: Tile) -> Number:
    return rounded_product(product, LOG2_E * tile.scale)


def drop(values: Any, seed: Tensor, block: Block, first: int, tile: Tile) -> None:
    """Dropout on weights, or on their gradients."""
    if V.has_seed:
        for r in range(V.own_rows):
            draws = draws_of(seed, row_at(block, own_row(r)), tile)
            for c in range(V.own_keys):
                values[r, c] = dropped(values[r, c], draws, first + own_column(c), tile)


def draws_of(seed: Tensor, row: Row, tile: Tile) -> Any:
    words, origin = load(seed, 0, True), tile.origin
    return stream(
        (words & _WORD, (words >> 32) & _WORD),
        (origin.batch + row.batch) & _WORD,
        (origin.head + row.head) & _WORD,
        query_index(origin, row.query) & _WORD,
    )


def dropped(value: Number, draws: Any, key: Number, tile: Tile) -> Number:
    is_kept = keeps(draws, key_index(tile.origin, key) & _WORD, tile.threshold)
    return value * where(is_kept, tile.boost, real(0.0))


def finish(
    out: Tensor, stats: Tensor, sums: Any, largest: Any, totals: Any, block: Block, tile: Tile
) -> None:
    """Store the block's rows. On tensor cores a row's total is made NaN, for `needs_repair`, if a
    sum is not finite or its scores are so large that `_weight` may have left float16's range."""
    for r in range(V.own_rows):  # Once `log` has branched, a shuffle would need a subroutine.
        if V.on_tensor_cores:
            for c in range(V.own_columns):
                totals[r] = fma(sums[r, c], 0.0, totals[r])
        totals[r] = quad_sum(totals[r])
    for r in range(V.own_rows):
        top, correction = largest[r], real(1.0)
        if not V.scales_first:
            correction = 1.0 / _weight(origin_for(top), origin_for(top), tile)
            correction = where((correction >= 0.5) & (correction <= 2.0), correction, math.nan)
            top = rounded_product(top, tile.scale)
        row = _result_row(out, block, r, tile)
        divisor = store_stats(stats, row, top, totals[r] * correction, own_column(0) == 0)
        totals[r] = correction / divisor if V.on_tensor_cores else divisor
    for r in range(V.own_rows):
        row = _result_row(out, block, r, tile)
        for c in range(V.own_columns):
            value = sums[r, c] * totals[r] if V.on_tensor_cores else sums[r, c] / totals[r]
            store_own(out, row, c, value)


def _result_row(out: Tensor, block: Block, r: int, tile: Tile) -> Row:
    """Each part of the keys has a batch of results."""
    batch, head, query, exists = row_at(block, own_row(r))
    return Row(block.part * xp.divide(out.shape[0], tile.parts)[0] + batch, head, query, exists)


def needs_repair(stats: Tensor, block: Block) -> bool:
    """Whether any of the block's rows has been stored with a total of NaN. It is a barrier."""
    found = load_at(stats, row_at(block, thread()), SUM if stats.shape[3] == STATS else LSE, True)
    return barrier_any(found != found)


def store_stats(stats: Tensor, row: Row, largest: Number, total: Number, when: Number) -> Number:
    """Those of an open state, or with fewer columns those of a finished row. Returns what to
    divide the row's sums by."""
    if stats.shape[3] == STATS:
        store_state(stats, row, (largest, total, real(0.0), real(0.0)), when)
        return real(1.0)
    store_at(stats, row, LSE, largest + log(total), when)
    if stats.shape[3] == FINAL_STATS:
        store_at(stats, row, FINAL_MAX, largest, when)
        store_at(stats, row, FINAL_SUM, total, when)
    return where(total == 0.0, 1.0, total)


def store_state(stats: Tensor, row: Row, values: Any, when: Number) -> None:
    store_at(stats, row, MAX, values[0], when)
    store_at(stats, row, SUM, values[1], when)
    store_at(stats, row, CARRY, values[2], when)
    store_at(stats, row, RESCALE, values[3], when)


def exp(x: Number) -> Number:
    return exp2(x * LOG2_E)


def marked(weight: Number, score: Number) -> Number:
    """A hidden key's weight is -0.0."""
    return where(score == HIDDEN, -0.0, weight)


def origin_for(largest: Number) -> Number:
    """What to subtract from scores: their maximum, unless -inf - -inf would make a NaN."""
    return where(largest == HIDDEN, 0.0, largest)


def quad_maximum(x: Number) -> Number:
    x = maximum(x, shuffle_xor(x, 1))
    return maximum(x, shuffle_xor(x, 2))


def quad_sum(x: Number) -> Number:
    x = x + shuffle_xor(x, 1)
    return x + shuffle_xor(x, 2)
