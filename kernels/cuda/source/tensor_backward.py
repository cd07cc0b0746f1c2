"""The backward pass on tensor cores, for 16-bit inputs. The formulas are `backward`'s.

As in FlashAttention-2 (Dao, 2023), a block owns some keys, keeps their dk and dv in registers, and
walks the rows that see them. It adds to dq atomically. Each warp group has `V.keys` of the keys.

P and dS pass through shared memory, rounded to 16 bits. Rounded rows of dS would not sum to zero,
and dq would gain the keys' mean. So dq has a second product, with what the rounding took off.

An addition cannot be taken back, and zero times a hidden NaN is NaN. So `survey` runs first. It
marks each key head that has anything not finite, and the float32 kernel does those instead.
"""

import math
from typing import Any

from startile.kernels.cuda.parameters import (
    INVERSE,
    LARGEST,
    PEAK_OF_DELTA,
    PEAK_OF_DOUT,
    PEAK_OF_V,
    TERMS,
    Tensor,
    Tile,
)
from startile.kernels.cuda.primitives import (
    atomic_add,
    atomic_maximum,
    barrier,
    block_index,
    divide,
    fma,
    load,
    load_matrices,
    load_transposed,
    maximum,
    minimum,
    narrow,
    pack,
    real,
    registers,
    rounded,
    shared_load_index,
    shared_store_index,
    shared_store_word,
    shuffle_xor,
    thread,
    wait_for_copies,
    warp_group,
    where,
)
from startile.kernels.cuda.source import tensor_cores
from startile.kernels.cuda.source.backward import (
    is_marked,
    peak,
    peak_offset,
    score_gradients,
    softmax_terms,
)
from startile.kernels.cuda.source.rows import (
    Block,
    Keys,
    boundary_of,
    key_offset,
    load_at,
    own_column,
    own_row,
    queries_seeing,
    row_at,
    row_offset,
    span,
    store_at,
)
from startile.kernels.cuda.source.softmax import Changes, quad_maximum, quad_sum
from startile.kernels.cuda.source.tensor_cores import add_product, along, crosswise
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.tile import Number

_TOP_OF_FLOAT16 = 32768.0
"""P and dS are scaled so that they could reach this. Most are far less, and would lose digits."""


def survey(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor,
    table: Tensor, terms: Tensor, peaks: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """Store each row's terms, and raise the peaks, which start as zeros. A block has 64 rows and
    64 keys of one key head, and a quad reads a row."""
    group, lane = divide(q.shape[1], k.shape[1])[0], thread() % 4
    all_rows, all_keys = group * q.shape[2], tile.visible.keys
    rest, place = divide(block_index(), (maximum(all_rows, all_keys) + V.rows - 1) // V.rows)
    batch, kv_head = divide(rest, k.shape[1])
    first = place * V.rows
    block = Block(batch, kv_head, group, 0, 0, all_rows, 0, all_keys, 0, 0, 0)
    for r in range(V.own_rows):
        row, key = row_at(block, first + own_row(r)), first + own_row(r)
        largest, inverse = softmax_terms(stats, row)
        of_k = key_offset(k, Keys(table, alarms), block, key, tile)
        of_v = key_offset(v, Keys(table, alarms), block, key, tile)
        check, delta, most, norm = inverse * 0.0, real(0.0), real(0.0), real(0.0)
        for start in range(0, maximum(q.shape[3], v.shape[3]), 4):
            column = start + lane
            has_row, has_key = row.exists & (column < q.shape[3]), key < all_keys
            check = fma(load_at(q, row, column, has_row), 0.0, check)
            in_k = load(k, of_k + column * k.strides[3], has_key & (column < k.shape[3]))
            in_v = load(v, of_v + column * v.strides[3], has_key & (column < v.shape[3]))
            has_row = row.exists & (column < v.shape[3])
            gradient = load_at(dout, row, column, has_row)
            delta = fma(load_at(out, row, column, has_row), gradient, delta)
            most, norm = maximum(most, _size(gradient)), fma(in_k, 0.0, norm + _size(in_v))
        delta = quad_sum(delta) - load_at(dlse, row, 0, V.has_dlse)
        own = where(lane == LARGEST, largest, where(lane == INVERSE, inverse, delta))
        store_at(terms, row, lane, own, lane < TERMS)
        _raise_peak(peaks, block, PEAK_OF_DOUT, most + check)
        _raise_peak(peaks, block, PEAK_OF_V, quad_sum(norm))
        _raise_peak(peaks, block, PEAK_OF_DELTA, _size(delta))


def _raise_peak(peaks: Tensor, block: Block, which: int, size: Number) -> None:
    size = quad_maximum(where(size == size, size, math.inf))
    for step in range(3):
        size = maximum(size, shuffle_xor(size, 4 << step))
    atomic_maximum(peaks, peak_offset(peaks, block, which), size, thread() % 32 == 0)


def _size(x: Number) -> Number:
    return where(x < 0.0, 0.0 - x, x + 0.0)


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor, dbias: Tensor, table: Tensor, mask: Tensor, bias: Tensor,
    slopes: Tensor, seed: Tensor, terms: Tensor, peaks: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """The next rows of q and dout arrive while dq, which needs neither, is made and added."""
    whole, keys = _locate(q, k.shape[1], tile), Keys(table, alarms)
    if whole.rows <= 0 or is_marked(peaks, whole):
        return
    p_scale, ds_scale = _scales(peaks, whole, tile)
    p, ds = registers((2, V.own_keys)), registers((2, V.own_keys))
    own_terms = registers((2, 3))
    dk_sums = registers((2 * V.key_tiles, V.warp_columns // 4))
    dv_sums = registers((2 * V.key_tiles, V.warp_columns // 4))
    for r in range(2 * V.key_tiles):
        for c in range(V.warp_columns // 4):
            dk_sums[r, c], dv_sums[r, c] = 0.0, 0.0
    tensor_cores.fetch_keys(k, tensor_cores.cursor(k, whole), keys, whole, whole.start, tile)
    tensor_cores.fetch_values(v, tensor_cores.cursor(v, whole), keys, whole, whole.start, tile)
    _fetch_rows(q, dout, _step(whole, 0, tile))

    done, own_keys = narrow(0), warp_group() * V.keys
    while done < whole.rows:
        block = _step(whole, done, tile)
        done = narrow(done + V.rows)
        for r in range(2):
            row = row_at(block, own_row(r))
            for n in range(TERMS):  # A row that is not there gets an inverse of 0, and no weight.
                own_terms[r, n] = load_at(terms, row, n, row.exists)
        wait_for_copies()
        barrier()
        shared_store_index(V.dq_rows + 8 * thread(), row_offset(dq, row_at(block, thread())))
        tensor_cores.score(p, 0, V.k_tile + own_keys * V.k_pitch)
        tensor_cores.score(ds, V.dout_tile, V.v_tile + own_keys * V.k_pitch)
        changes, first = Changes(mask, bias, slopes), block.start + own_keys
        score_gradients(p, ds, own_terms, changes, seed, dbias, block, first, tile)
        _share(p, ds, p_scale, ds_scale)
        barrier()
        _add_transposed(dv_sums, V.p_tile, V.dout_tile)
        _add_transposed(dk_sums, V.ds_tile, 0)
        barrier()
        if done < whole.rows:
            _fetch_rows(q, dout, _step(whole, done, tile))
        _add_to_dq(dq, tile.scale / ds_scale)

    _add_to_keys(dk, dk_sums, tile.scale / ds_scale, keys, whole, tile)
    _add_to_keys(dv, dv_sums, 1.0 / p_scale, keys, whole, tile)


def _locate(q: Tensor, kv_heads: int, tile: Tile) -> Block:
    """The block's keys, and all the rows that it takes. A head's first keys come first, since in a
    causal call they take longest."""
    group, all_keys = divide(q.shape[1], kv_heads)[0], tile.visible.keys
    rest, place = divide(block_index(), (all_keys + V.block_keys - 1) // V.block_keys)
    rest, part = divide(rest, tile.parts)
    batch, kv_head = divide(rest, kv_heads)
    start = place * V.block_keys
    stop = minimum(start + V.block_keys, all_keys)
    first_row = group * queries_seeing(tile, start)[0]
    rows = maximum(group * queries_seeing(tile, stop - 1)[1] - first_row, 0)
    each = divide((rows + V.rows - 1) // V.rows + tile.parts - 1, tile.parts)[0] * V.rows
    first_row, rows = first_row + part * each, minimum(rows - part * each, each)
    return Block(
        batch, kv_head, group, part, narrow(first_row), narrow(rows), narrow(start), narrow(stop),
        0, 0, boundary_of(tile),
    )  # fmt: skip


def _step(whole: Block, done: int, tile: Tile) -> Block:
    """The block with only its next rows."""
    first_row, rows = whole.first_row + done, minimum(whole.rows - done, V.rows)
    clear_stop = span(tile, whole.boundary, divide(first_row, whole.group)[0])[1]
    clear_start = span(tile, whole.boundary, divide(first_row + rows - 1, whole.group)[0])[0]
    return Block(
        whole.batch, whole.kv_head, whole.group, whole.part, narrow(first_row), narrow(rows),
        whole.start, whole.stop, clear_start, clear_stop, whole.boundary,
    )  # fmt: skip


def _scales(peaks: Tensor, block: Block, tile: Tile) -> tuple[Number, Number]:
    """What P and dS are multiplied by before they are rounded."""
    if not V.has_narrow_range:
        return real(1.0), real(1.0)
    most_dp = peak(peaks, block, PEAK_OF_DOUT) * peak(peaks, block, PEAK_OF_V) * tile.boost
    most_ds = maximum(most_dp + peak(peaks, block, PEAK_OF_DELTA), 1e-20)
    return _TOP_OF_FLOAT16 / tile.boost, _TOP_OF_FLOAT16 / most_ds


def _fetch_rows(q: Tensor, dout: Tensor, block: Block) -> None:
    tensor_cores.fetch_rows(q, block, 0)
    tensor_cores.fetch_rows(dout, block, V.dout_tile)


def _share(p: Any, ds: Any, p_scale: Number, ds_scale: Number) -> None:
    own = narrow(own_row(0) * V.p_pitch + 2 * (warp_group() * V.keys + own_column(0)))
    for r in range(2):
        for c in range(0, V.own_keys, 2):
            at = own + 8 * r * V.p_pitch + 8 * c
            shared_store_word(V.p_tile + at, pack(p[r, c] * p_scale, p[r, c + 1] * p_scale))
            a, b = ds[r, c] * ds_scale, ds[r, c + 1] * ds_scale
            shared_store_word(V.ds_tile + at, pack(a, b))
            shared_store_word(V.ds_rest_tile + at, pack(a - rounded(a), b - rounded(b)))


def _corner() -> tuple[Number, Number]:
    """The first key and the first column of this warp's part of the block's dk and dv."""
    warp = thread() % THREADS // 32
    key = warp_group() * V.keys + warp // V.column_warps * 16 * V.key_tiles
    return key, warp % V.column_warps * V.warp_columns


def _add_transposed(sums: Any, weights: int, right: int) -> None:
    """Add weights^T right, where both are tiles with the step's rows."""
    key, column = _corner()
    a = weights + narrow(crosswise(V.p_pitch) + 2 * key)
    b = right + narrow(along(V.k_pitch) + 2 * column)
    for step in range(0, V.rows, 16):
        upper = load_transposed(a + step * V.p_pitch)
        lower = load_transposed(a + step * V.p_pitch + 32) if V.key_tiles == 2 else upper
        for n in range(V.warp_columns // 16):
            words = load_transposed(b + step * V.k_pitch + 32 * n)
            for r in range(0, 2 * V.key_tiles, 2):
                add_product(sums, r, 4 * n, upper if r == 0 else lower, words)


def _add_to_dq(dq: Tensor, factor: Number) -> None:
    """Add dS K. It is made transposed, so that eight lanes add to adjacent elements. A warp has
    32 rows, and `V.dq_tiles` times 16 columns at a time."""
    warp, sums = thread() // 32, registers((2 * V.dq_tiles, 8))
    first_row, first = warp % 2 * 32, warp // 2 * (V.size // 2 // V.warp_groups)
    b = narrow(crosswise(V.p_pitch) + first_row * V.p_pitch)
    for chunk in range(0, V.size // 2 // V.warp_groups, 16 * V.dq_tiles):
        a = V.k_tile + narrow(crosswise(V.k_pitch) + 2 * first) + 2 * chunk
        for r in range(2 * V.dq_tiles):
            for c in range(8):
                sums[r, c] = 0.0
        for key in range(0, V.block_keys, 16):
            upper = load_transposed(a + key * V.k_pitch)
            lower = load_transposed(a + key * V.k_pitch + 32) if V.dq_tiles == 2 else upper
            for n in range(4):
                start = V.ds_tile if n < 2 else V.ds_rest_tile
                words = load_matrices(start + b + n % 2 * 16 * V.p_pitch + 2 * key)
                for r in range(0, 2 * V.dq_tiles, 2):
                    add_product(sums, r, n % 2 * 4, upper if r == 0 else lower, words)
        column = narrow(first + chunk + thread() % 32 // 4)
        for c in range(8):
            offset = shared_load_index(V.dq_rows + 8 * (first_row + own_column(c)))
            for r in range(2 * V.dq_tiles):
                at, is_there = (column + 8 * r) * dq.strides[3], column + 8 * r < dq.shape[3]
                atomic_add(dq, offset + at, sums[r, c] * factor, is_there)


def _add_to_keys(
    gradient: Tensor, sums: Any, factor: Number, keys: Keys, block: Block, tile: Tile
) -> None:
    """Atomically, since the rows may be split, and sequences may share a page."""
    first_key, first = _corner()
    for r in range(2 * V.key_tiles):
        key = block.start + first_key + 8 * r + thread() % 32 // 4
        offset = key_offset(gradient, keys, block, key, tile)
        for c in range(V.warp_columns // 4):
            column = first + own_column(c)
            is_there = (key < block.stop) & (column < gradient.shape[3])
            at = offset + column * gradient.strides[3]
            atomic_add(gradient, at, sums[r, c] * factor, is_there)
