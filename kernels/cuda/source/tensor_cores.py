"""The two products on tensor cores, from tiles of Q, K and V in shared memory.

A hidden key's weight is zero here, and zero times NaN is NaN. So a kernel that multiplies by V
this way checks that its sums are finite, and if they are not they are made again by `staged`.

A thread's addresses in shared memory are one `narrow` register plus constants, which the
instructions add for nothing.
"""

from typing import Any

from startile.kernels.cuda.parameters import Tensor, Tile
from startile.kernels.cuda.primitives import (
    copy_async,
    load,
    load_matrices,
    load_transposed,
    mma,
    narrow,
    opaque,
    pack,
    rounded,
    shared_load,
    shared_store_word,
    thread,
    to_tf32,
)
from startile.kernels.cuda.source.rows import Block, Keys, fill, key_offset, row_at, row_offset
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.tile import Number


def fetch_rows(source: Tensor, block: Block, start: int) -> None:
    """The block's rows of q or dout, into the tile at `start`."""
    own, address = thread() // V.copy_lanes, start + _own_address(V.k_pitch)
    for step in range(0, V.rows, V.threads // V.copy_lanes):
        offset = row_offset(source, row_at(block, own + step)) + _own_column(source)
        _fetch_row(address + step * V.k_pitch, source, offset, True, V.size)


def cursor(source: Tensor, block: Block) -> Number:
    """The offset of this thread's share of the block's first keys. A fetch takes it and returns the
    next, which is cheaper than multiplying each time. With a page table it goes unused."""
    key, strides = block.start + thread() // V.copy_lanes, source.strides
    head = block.batch * strides[0] + block.kv_head * strides[1]
    return head + key * strides[2] + _own_column(source)


def fetch_keys(k: Tensor, at: Number, keys: Keys, block: Block, first: int, tile: Tile) -> Number:
    return _fetch(V.k_tile, V.k_pitch, V.size, k, at, keys, block, first, tile)


def fetch_values(v: Tensor, at: Number, keys: Keys, block: Block, first: int, tile: Tile) -> Number:
    return _fetch(V.v_tile, V.v_pitch, V.value_size, v, at, keys, block, first, tile)


def _fetch(
    start: int, pitch: int, size: int, source: Tensor, at: Number, keys: Keys, block: Block,
    first: int, tile: Tile,
) -> Number:  # fmt: skip
    own, address = thread() // V.copy_lanes, start + _own_address(pitch)
    left = narrow(block.stop - first - own)
    for step in range(0, V.block_keys, V.threads // V.copy_lanes):
        if V.has_table:
            at = key_offset(source, keys, block, first + own + step, tile) + _own_column(source)
        _fetch_row(address + step * pitch, source, opaque(at), step < left, size)
        at = at + V.threads // V.copy_lanes * source.strides[2]
    return at


def _own_address(pitch: int) -> Number:
    lane = thread() % V.copy_lanes
    return narrow(thread() // V.copy_lanes * pitch + lane * V.piece * V.item_bytes)


def _own_column(source: Tensor) -> Number:
    return thread() % V.copy_lanes * V.piece * (1 if V.aligned else source.strides[3])


def _fetch_row(address: Number, source: Tensor, offset: Number, exists: Number, size: int) -> None:
    """This thread's share of a row, with zeros for what it lacks."""
    left = narrow(source.shape[3] - thread() % V.copy_lanes * V.piece)
    for column in range(0, size, V.copy_lanes * V.piece):
        place = address + column * V.item_bytes
        if V.aligned:
            copy_async(place, source, offset + column, exists & (column < left))
        else:
            shared_store_word(place, _word(source, offset, column, exists, left))


def _word(source: Tensor, offset: Number, column: int, exists: Number, left: Number) -> Number:
    stride = source.strides[3]
    element = load(source, offset + column * stride, exists & (column < left))
    if V.tf32:
        return to_tf32(element)
    return pack(element, load(source, offset + (column + 1) * stride, exists & (column + 1 < left)))


def along(pitch: int) -> Number:
    """This lane's address for loading a 16 x 16 tile: its halves of rows, and then of columns."""
    return thread() % 16 * pitch + thread() % 32 // 16 * 16


def crosswise(pitch: int) -> Number:
    """Likewise, but the halves of its columns come first."""
    return (thread() % 32 // 16 * 8 + thread() % 8) * pitch + thread() // 8 % 2 * 16


def score(scores: Any, left: int, right: int) -> None:
    """left right^T, of the tiles at those addresses, 32 bytes of the head size at a time."""
    first_row = thread() % THREADS // 32 * 16 * V.warp_tiles
    q = left + narrow(first_row * V.k_pitch + along(V.k_pitch))
    k = right + narrow(crosswise(V.k_pitch))
    fill(scores, V.own_keys, 0.0)
    for step in range(0, V.size * V.item_bytes, 32):
        upper = _operands(q + step)
        lower = _operands(q + step + 16 * V.k_pitch) if V.warp_tiles == 2 else upper
        for n in range(V.keys // 16):
            _multiply(scores, 4 * n, upper, lower, _operands(k + step + 16 * n * V.k_pitch))


def accumulate(sums: Any, weights: Any) -> None:
    """Add weights times V, and use the weights up.

    The backward pass does not round them. Unless the output agrees with it, the rows of dS do not
    sum to zero, and dq gains the keys' mean. So for its sake a second product adds what was lost.
    """
    _add_rounded(sums, weights)
    if V.has_split_weights:
        for r in range(V.own_rows):
            for c in range(V.own_keys):
                weights[r, c] = weights[r, c] - rounded(weights[r, c])
        _add_rounded(sums, weights)


def _add_rounded(sums: Any, weights: Any) -> None:
    """The weights leave `mma` in the layout in which they go back in."""
    if V.tf32:
        # A thread has keys 2t and 2t + 1 where `mma` wants t and t + 4, so V is read to match.
        v = V.v_tile + narrow(thread() % 4 * 2 * V.v_pitch + thread() % 32 // 4 * 4)
        for step in range(V.keys // 8):
            a = _tf32_weights(weights, 2 * step)
            for n in range(V.value_size // 16):
                _multiply(sums, 4 * n, a, a, _tf32_values(v + 8 * step * V.v_pitch + 64 * n))
    else:
        v = V.v_tile + narrow(along(V.v_pitch))
        for step in range(V.keys // 16):
            upper = _packed_weights(weights, 0, 4 * step)
            lower = _packed_weights(weights, 2, 4 * step) if V.warp_tiles == 2 else upper
            for n in range(V.value_size // 16):
                b = load_transposed(v + 16 * step * V.v_pitch + 32 * n)
                _multiply(sums, 4 * n, upper, lower, b)


def _multiply(x: Any, c: int, upper: Any, lower: Any, b: Any) -> None:
    for r in range(0, V.own_rows, 2):
        add_product(x, r, c, upper if r == 0 else lower, b)


def add_product(x: Any, r: int, c: int, a: Any, b: Any) -> None:
    """Add to the 16 x 16 sums of which this thread's first is x[r, c]."""
    _add_half(x, r, c, a, (b[0], b[1]))
    _add_half(x, r, c + 2, a, (b[2], b[3]))


def _add_half(x: Any, r: int, c: int, a: Any, b: Any) -> None:
    old = x[r, c], x[r, c + 1], x[r + 1, c], x[r + 1, c + 1]
    x[r, c], x[r, c + 1], x[r + 1, c], x[r + 1, c + 1] = mma(a, b, old)


def _operands(address: Number) -> Any:
    words = load_matrices(address)
    if V.tf32:  # Left to itself, `mma` would truncate them.
        return to_tf32(words[0]), to_tf32(words[1]), to_tf32(words[2]), to_tf32(words[3])
    return words


def _packed_weights(p: Any, r: int, c: int) -> Any:
    return (
        pack(p[r, c], p[r, c + 1]),
        pack(p[r + 1, c], p[r + 1, c + 1]),
        pack(p[r, c + 2], p[r, c + 3]),
        pack(p[r + 1, c + 2], p[r + 1, c + 3]),
    )


def _tf32_weights(p: Any, c: int) -> Any:
    return to_tf32(p[0, c]), to_tf32(p[1, c]), to_tf32(p[0, c + 1]), to_tf32(p[1, c + 1])


def _tf32_values(address: Number) -> Any:
    return (
        to_tf32(shared_load(address)),
        to_tf32(shared_load(address + V.v_pitch)),
        to_tf32(shared_load(address + 32)),
        to_tf32(shared_load(address + 32 + V.v_pitch)),
    )
