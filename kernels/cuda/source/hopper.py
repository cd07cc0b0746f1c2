"""The forward pass for sm_90, in the design of FlashAttention-3 (Shah and others, 2024).

A block has one head's rows. Its last warp group is the *producer*: one thread of it has TMA load Q,
and then K and V into rings of `STAGES` tiles. Each other group is a *consumer* of 64 rows, and
multiplies with `wgmma`. A stage has a "full" mbarrier that its load completes, and an "empty" one
that the consumers' warps arrive at.

The softmax is hidden twice. A consumer starts the next scores together with this step's P V, and
takes their softmax while P V runs. And the consumers take turns to start their products, so that
one's softmax lies under another's.

In shared memory a tile is panels of 64 columns, in TMA's and wgmma's 128-byte swizzle. TMA gives
zeros for what lies past an array's end, so ragged edges need only the usual mask.
"""

from typing import Any, NamedTuple

from startile.kernels.cuda.hopper_primitives import (
    arrive,
    commit_products,
    expect_bytes,
    fence_products,
    give_registers,
    init_mbarrier,
    is_elected,
    load_box,
    multiply_from_registers,
    multiply_from_shared,
    pin,
    shared_address,
    take_registers,
    wait_for_phase,
    wait_for_products,
)
from startile.kernels.cuda.parameters import TIMED_OUT, Tensor, Tile
from startile.kernels.cuda.primitives import (
    barrier,
    divide,
    narrow,
    pack,
    registers,
    rounded,
    thread,
    warp_any,
    warp_group,
    word_registers,
)
from startile.kernels.cuda.source.rows import Block, locate
from startile.kernels.cuda.source.softmax import (
    Changes,
    change,
    exponentiate,
    find_maxima,
    finish,
    raise_maxima,
    rescale,
    start_rows,
)
from startile.kernels.cuda.variant import PANEL_COLUMNS, STAGES, V
from startile.kernels.tile import Number

K_FULL, K_EMPTY, V_FULL, V_EMPTY, Q_FULL = range(0, 5 * STAGES, STAGES)
TURN = Q_FULL + 1
"""The number of the first mbarrier of each kind. There is one for each stage, or each consumer."""
_ROW_BYTES = 2 * PANEL_COLUMNS
_SWIZZLE_128_BYTES = 1 << 62


class _Watch(NamedTuple):
    """What bounds a wait."""

    patience: int
    alarms: Tensor


def flash(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, table: Tensor, mask: Tensor,
    bias: Tensor, seed: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    block, watch = locate(q, q.shape[1], tile), _Watch(tile.patience, alarms)
    if warp_group() == V.warp_groups and is_elected():
        _init_mbarriers()
    barrier()
    if warp_group() == V.warp_groups:
        give_registers(V.producer_registers)
        if is_elected() and block.start < block.stop:
            _produce(q, k, v, block, watch)
    else:
        take_registers(V.consumer_registers)
        sums = registers((2, V.own_columns))
        largest, totals = registers(2), registers(2)
        start_rows(sums, largest, totals)
        if block.start < block.stop:
            _consume(sums, largest, totals, Changes(mask, bias, alarms), block, watch, tile)
        finish(out, stats, sums, largest, totals, block, tile)


def _init_mbarriers() -> None:
    init_mbarrier(_mbarrier(Q_FULL), 1)
    for stage in range(STAGES):
        init_mbarrier(_mbarrier(K_FULL + stage), 1)
        init_mbarrier(_mbarrier(V_FULL + stage), 1)
        init_mbarrier(_mbarrier(K_EMPTY + stage), 4 * V.warp_groups)
        init_mbarrier(_mbarrier(V_EMPTY + stage), 4 * V.warp_groups)
    for group in range(V.warp_groups):
        init_mbarrier(_mbarrier(TURN + group), 4)


# The producer


def _produce(q: Tensor, k: Tensor, v: Tensor, block: Block, watch: _Watch) -> None:
    """V follows a step behind K, which is the order in which they are used."""
    head, steps = block.kv_head, _steps(block)
    _load(0, V.rows, V.size, q, block.first_row, head, block, Q_FULL)
    kv_head = divide(head, divide(q.shape[1], k.shape[1])[0])[0]
    step = narrow(0)
    while step <= steps:
        if step < steps:
            _wait(K_EMPTY + step % STAGES, step // STAGES + 1, watch)
            first, full = block.start + step * V.keys, K_FULL + step % STAGES
            _load(_k_stage(step), V.keys, V.size, k, first, kv_head, block, full)
        if step > 0:
            _wait(V_EMPTY + (step - 1) % STAGES, (step - 1) // STAGES + 1, watch)
            first, full = block.start + (step - 1) * V.keys, V_FULL + (step - 1) % STAGES
            _load(_v_stage(step - 1), V.keys, V.value_size, v, first, kv_head, block, full)
        step = narrow(step + 1)


def _load(
    start: int, rows: int, size: int, source: Tensor, first: int, head: int, block: Block, full: int
) -> None:
    expect_bytes(_mbarrier(full), 2 * rows * size)
    for column in range(0, size, PANEL_COLUMNS):
        corner = column, first, head, block.batch
        load_box(start + 2 * rows * column, source, corner, _mbarrier(full))


# The consumers


def _consume(
    sums: Any, largest: Any, totals: Any, changes: Changes, block: Block, watch: _Watch, tile: Tile
) -> None:
    scores, factors = registers((2, V.own_keys)), registers(2)
    weights, steps = word_registers(V.weight_words), _steps(block)
    _wait(Q_FULL, 0, watch)
    _take_turn(0, watch)
    _start_scores(scores, 0, watch)
    _pass_turn()
    wait_for_products(0)
    _softmax(scores, largest, totals, factors, changes, block, 0, watch, tile)
    _round(weights, scores)

    step = narrow(1)
    while step < steps:
        _take_turn(step, watch)
        _start_scores(scores, step, watch)
        _start_sums(sums, weights, step - 1)
        _pass_turn()
        wait_for_products(1)
        has_grown = _softmax(scores, largest, totals, factors, changes, block, step, watch, tile)
        wait_for_products(0)
        pin(sums, V.value_size // 2)
        _release(V_EMPTY + (step - 1) % STAGES)
        if warp_any(has_grown):
            rescale(sums, factors)
        _round(weights, scores)
        step = narrow(step + 1)

    _start_sums(sums, weights, steps - 1)
    wait_for_products(0)
    pin(sums, V.value_size // 2)


def _start_scores(scores: Any, step: int, watch: _Watch) -> None:
    """Q K^T. In both tiles the summed axis is contiguous, 64 columns of it in each panel."""
    q = _descriptor(warp_group() * 64 * _ROW_BYTES, 16)
    k = _descriptor(_k_stage(step), 16)
    _wait(K_FULL + step % STAGES, step // STAGES, watch)
    fence_products()
    multiply_from_shared(scores, V.keys, q, k, False)
    for column in range(16, V.size, 16):
        panel, within = column // PANEL_COLUMNS * _ROW_BYTES, column % PANEL_COLUMNS * 2
        a, b = q + (panel * V.rows + within) // 16, k + (panel * V.keys + within) // 16
        multiply_from_shared(scores, V.keys, a, b, True)
    commit_products()


def _start_sums(sums: Any, weights: Any, step: int) -> None:
    """P V. Here the summed axis runs down the rows of V's panels."""
    v = _descriptor(_v_stage(step), V.keys * _ROW_BYTES)
    pin(sums, V.value_size // 2)
    pin(weights, V.weight_words)
    fence_products()
    for n in range(0, V.weight_words, 4):
        multiply_from_registers(
            sums, V.value_size, weights, n, v + n % V.own_keys * _ROW_BYTES // 4
        )
    commit_products()


def _softmax(
    scores: Any, largest: Any, totals: Any, factors: Any, changes: Changes, block: Block, step: int,
    watch: _Watch, tile: Tile,
) -> Number:  # fmt: skip
    """Of scores that have just been waited for. Returns whether the sums need the `factors`.

    It ends by waiting for the step's V. The assembler moves nothing across that loop, and would
    otherwise wait for the last step's P V before it took the exponentials.
    """
    pin(scores, V.keys // 2)
    _release(K_EMPTY + step % STAGES)
    change(scores, changes, block, narrow(block.start + step * V.keys), tile)
    has_grown = find_maxima(scores, largest, factors)
    raise_maxima(factors, largest, totals, tile)
    exponentiate(scores, largest, totals, tile)
    pin(scores, V.keys // 2)  # Only for speed.
    _wait(V_FULL + step % STAGES, step // STAGES, watch)
    return has_grown


def _round(words: Any, weights: Any) -> None:
    """Weights leave one product in the layout in which they enter the next. For split weights,
    see `tensor_cores.accumulate`."""
    for n in range(V.own_keys):
        a, b = weights[n % 2, n // 2 * 2], weights[n % 2, n // 2 * 2 + 1]
        words[n] = pack(a, b)
        if V.has_split_weights:
            words[V.own_keys + n] = pack(a - rounded(a), b - rounded(b))


def _take_turn(step: int, watch: _Watch) -> None:
    """The first consumer's first turn is the phase before the first, which is over."""
    if V.takes_turns:
        _wait(TURN + warp_group(), step + (warp_group() == 0), watch)  # Only for speed.


def _pass_turn() -> None:
    if V.takes_turns:
        _release(TURN + (warp_group() + 1) % V.warp_groups)


def _descriptor(start: int, leading_bytes: int) -> Number:
    """How wgmma finds an operand: its address, the bytes from one panel to the next where that
    matters, and those from eight rows to the next eight. All count 16 bytes."""
    offsets = leading_bytes // 16 << 16 | 8 * _ROW_BYTES // 16 << 32
    return (offsets | _SWIZZLE_128_BYTES) + shared_address(start) // 16


# What both know


def _steps(block: Block) -> Number:
    return narrow((block.stop - block.start + V.keys - 1) // V.keys)


def _k_stage(step: int) -> int:
    return V.k_tile + step % STAGES * 2 * V.keys * V.size


def _v_stage(step: int) -> int:
    return V.v_tile + step % STAGES * 2 * V.keys * V.value_size


def _mbarrier(number: int) -> int:
    return V.mbarriers + 8 * number


def _wait(mbarrier: int, phase: int, watch: _Watch) -> None:
    """Only a phase's parity counts. So phase 1 is also the one before the first."""
    wait_for_phase(_mbarrier(mbarrier), phase % 2, watch.patience, watch.alarms, TIMED_OUT)


def _release(mbarrier: int) -> None:
    arrive(_mbarrier(mbarrier), thread() % 32 == 0)
