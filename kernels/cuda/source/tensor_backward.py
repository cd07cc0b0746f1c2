"""The backward pass on tensor cores, for 16-bit inputs. The formulas are `backward`'s.

As in FlashAttention-2 (Dao, 2023), a block owns some keys, keeps their dk and dv in registers, and
walks the rows that see them. It adds to dq atomically. Each warp group has `V.keys` of the keys.

P and dS pass through shared memory, rounded to 16 bits. Rounded rows of dS would not sum to zero,
and dq would gain the keys' mean. So dq has a second product, with what the rounding took off.

An addition cannot be taken back, and zero times a hidden NaN is NaN. So `survey` runs first. It
marks each key head that has anything not finite, and the float32 kernel does those instead.
"""

from typing import Any

from startile.kernels.cuda.parameters import (
    INVERSE,
    LARGEST,
    TERMS,
    Tensor,
    Tile,
)
from startile.kernels.cuda.primitives import (
    atomic_add,
    barrier,
    barrier_any,
    block_index,
    divide,
    fma,
    load,
    load_matrices,
    load_transposed,
    maximum,
    minimum,
    narrow,
    opaque,
    pack,
    real,
    registers,
    rounded,
    shared_load,
    shared_load_index,
    shared_store,
    shared_store_index,
    shared_store_word,
    shuffle_xor,
    store,
    thread,
    wait_for_copies,
    warp_any,
    warp_group,
    where,
)
from startile.kernels.cuda.source import tensor_cores
from startile.kernels.cuda.source.backward import (
    is_marked,
    mark_offset,
    score_gradients,
    softmax_terms,
)
from startile.kernels.cuda.source.blocks import hides_keys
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
from startile.kernels.cuda.source.softmax import Changes, quad_sum
from startile.kernels.cuda.source.tensor_cores import add_product, along, crosswise
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.tile import Number

_TOP_OF_FLOAT16 = 32768.0
"""Most of P and dS would lose digits at the bottom of float16's range, so both are scaled up."""
_HEADROOM, _FIRST_SCALE = 8.0, 1e30
"""A block's scale for dS only falls. It then leaves room for later steps to be so much larger."""


def survey(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor,
    table: Tensor, terms: Tensor, marks: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """Store each row's terms, and set the marks, which start as zeros. A block has 64 rows and 64
    keys of one key head, and a quad reads a row."""
    group, lane = divide(q.shape[1], k.shape[1])[0], thread() % 4
    all_rows, all_keys = group * q.shape[2], tile.visible.keys
    rest, place = divide(block_index(), (maximum(all_rows, all_keys) + V.rows - 1) // V.rows)
    batch, kv_head = divide(rest, k.shape[1])
    first, check = place * V.rows, real(0.0)
    block = Block(batch, kv_head, group, 0, 0, all_rows, 0, all_keys, 0, 0, 0)
    for r in range(V.own_rows):
        row, key = row_at(block, first + own_row(r)), first + own_row(r)
        of_k = key_offset(k, Keys(table, alarms), block, key, tile)
        of_v = key_offset(v, Keys(table, alarms), block, key, tile)
        delta = real(0.0)
        for start in range(0, maximum(q.shape[3], v.shape[3]), 4):
            column, has_key = start + lane, key < all_keys
            in_q = load_at(q, row, column, row.exists & (column < q.shape[3]))
            in_k = load(k, of_k + column * k.strides[3], has_key & (column < k.shape[3]))
            in_v = load(v, of_v + column * v.strides[3], has_key & (column < v.shape[3]))
            check = fma(in_q, 0.0, fma(in_k, 0.0, fma(in_v, 0.0, check)))
            has_row = row.exists & (column < v.shape[3])
            gradient = load_at(dout, row, column, has_row)
            delta = fma(load_at(out, row, column, has_row), gradient, delta)
        delta = quad_sum(delta) - load_at(dlse, row, 0, V.has_dlse)
        largest, inverse = softmax_terms(stats, row)
        own = where(lane == LARGEST, largest, where(lane == INVERSE, inverse, delta))
        store_at(terms, row, lane, own, lane < TERMS)
        check = fma(delta, 0.0, fma(inverse, 0.0, check))
    store(marks, mark_offset(marks, block), 1, check != 0.0)


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, stats: Tensor, dlse: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor, dbias: Tensor, table: Tensor, mask: Tensor, bias: Tensor,
    seed: Tensor, terms: Tensor, marks: Tensor, alarms: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """The next rows of q and dout arrive while dq, which needs neither, is made and added."""
    whole, keys = _locate(q, k.shape[1], tile), Keys(table, alarms)
    if whole.rows <= 0 or is_marked(marks, whole):
        return
    p_scale = _TOP_OF_FLOAT16 / tile.boost if V.has_narrow_range else real(1.0)
    ds_scale = real(_FIRST_SCALE if V.has_narrow_range else 1.0)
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
        if hides_keys(block, block.start + own_keys, tile):
            if done < whole.rows:
                _fetch_rows(q, dout, _step(whole, done, tile))
            continue
        shared_store_index(V.dq_rows + 8 * thread(), row_offset(dq, row_at(block, thread())))
        tensor_cores.score(p, 0, V.k_tile + own_keys * V.k_pitch)
        tensor_cores.score(ds, V.dout_tile, V.v_tile + own_keys * V.k_pitch)
        changes, first = Changes(mask, bias, alarms), block.start + own_keys
        score_gradients(p, ds, own_terms, changes, seed, dbias, block, first, tile)
        _share(p, p_scale, V.p_tile, False)
        before, ds_scale = ds_scale, _lowered(ds_scale, ds) if V.has_narrow_range else ds_scale
        _share(ds, ds_scale, V.ds_tile, True)
        barrier()
        if V.has_narrow_range and warp_any(ds_scale < before):
            _rescale(dk_sums, ds_scale / before)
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


def _lowered(scale: Number, ds: Any) -> Number:
    """The block's scale for dS, lowered if this step's would overflow."""
    size = real(0.0)
    for r in range(2):
        for c in range(V.own_keys):
            size = maximum(size, maximum(ds[r, c], 0.0 - ds[r, c]))
    # The vote tells the assembler that no warp is divided. It would otherwise spill.
    if not warp_any(barrier_any(size * scale > _TOP_OF_FLOAT16)):
        return scale
    for step in range(5):
        size = maximum(size, shuffle_xor(size, 1 << step))
    spare = V.dq_rows + 8 * V.rows  # The offsets that lie there are of no row.
    shared_store(spare + 4 * thread(), size)
    barrier()
    for warp in range(V.threads // 32):
        size = maximum(size, shared_load(spare + 128 * warp))
    return _TOP_OF_FLOAT16 / (_HEADROOM * size)


def _rescale(sums: Any, factor: Number) -> None:
    for r in range(2 * V.key_tiles):
        for c in range(V.warp_columns // 4):
            sums[r, c] = sums[r, c] * factor


def _fetch_rows(q: Tensor, dout: Tensor, block: Block) -> None:
    tensor_cores.fetch_rows(q, block, 0)
    tensor_cores.fetch_rows(dout, block, V.dout_tile)


def _share(values: Any, scale: Number, start: int, has_rest: bool) -> None:
    """Round them into a tile, and if it `has_rest`, what that takes off into the next tile."""
    own = start + narrow(own_row(0) * V.p_pitch + 2 * (warp_group() * V.keys + own_column(0)))
    for r in range(2):
        for c in range(0, V.own_keys, 2):
            at, a, b = (
                own + 8 * r * V.p_pitch + 8 * c,
                values[r, c] * scale,
                values[r, c + 1] * scale,
            )
            shared_store_word(at, pack(a, b))
            if has_rest:
                shared_store_word(at + V.rows * V.p_pitch, pack(a - rounded(a), b - rounded(b)))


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
        # Past the last column the sums are zeros. Adding them to other columns spares a branch.
        column = narrow(first + chunk + thread() % 32 // 4)
        for r in range(2 * V.dq_tiles):
            at = divide(opaque(column + 8 * r), opaque(dq.shape[3]))[1] * dq.strides[3]
            for c in range(8):
                offset = shared_load_index(V.dq_rows + 8 * (first_row + own_column(c)))
                atomic_add(dq, offset + at, sums[r, c] * factor, True)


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
