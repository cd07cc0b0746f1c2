"""The products as multiply-adds, on any chip and in any real type.

Operands pass through shared memory WIDTH columns at a time, so every head size fits in 48 KB. A
weight of -0.0 is passed over, so nothing of a hidden key reaches a sum.

Shared memory starts with *directories*: the offset of each of the block's rows in a tensor, worked
out once for all their columns. Three tiles follow. Each function begins with the barrier that
lets it overwrite a tile. A directory needs none, since a barrier follows each `_stage`.
"""

from typing import Any

from startile.kernels.cuda.parameters import Tensor, Tile
from startile.kernels.cuda.primitives import (
    atomic_add,
    barrier,
    fma,
    is_minus_zero,
    minimum,
    registers,
    shared_load,
    shared_load4,
    shared_load_index,
    shared_store,
    shared_store_index,
    thread,
    where,
)
from startile.kernels.cuda.source.rows import (
    Block,
    Keys,
    fill,
    key_offset,
    load_column,
    load_stored,
    own_column,
    own_row,
    row_at,
    row_offset,
)
from startile.kernels.cuda.variant import DIRECTORY_BYTES, WIDTH, V
from startile.kernels.tile import Number

Q_ROWS, DOUT_ROWS, K_ROWS, V_ROWS = 0, 512, 1024, 1280
"""The directories, of 64 rows or WIDTH keys."""
_LEFT, _WEIGHTS, _RIGHT = 0, 64, 128
"""The first row of each tile."""


def list_rows(q: Tensor, dout: Tensor, block: Block) -> None:
    row = row_at(block, thread() % 64)
    offset = where(thread() < 64, row_offset(q, row), row_offset(dout, row))
    shared_store_index(Q_ROWS + 8 * thread(), offset)


def list_keys(k: Tensor, v: Tensor, keys: Keys, block: Block, first: int, tile: Tile) -> int:
    """Returns how many there are. The last two warps write past the directories' end, unread."""
    key = first + thread() % WIDTH
    of_k, of_v = key_offset(k, keys, block, key, tile), key_offset(v, keys, block, key, tile)
    shared_store_index(K_ROWS + 8 * thread(), where(thread() < WIDTH, of_k, of_v))
    count: int = minimum(block.stop - first, WIDTH)
    return count


def score(
    scores: Any, left: Tensor, left_rows: int, rows: int, right: Tensor, right_rows: int, keys: int
) -> None:
    """left right^T, each summed in the order of its columns."""
    fill(scores, V.own_keys, 0.0)
    for first in range(0, left.shape[3], WIDTH):
        barrier()
        _stage(load_column, _LEFT, left, left_rows, rows, first + thread() % 32)
        _stage(load_stored, _RIGHT, right, right_rows, keys, first + thread() % 32)
        barrier()
        for d in range(0, minimum(left.shape[3] - first, WIDTH), 4):
            upper = shared_load4(_at(_LEFT + own_row(0), d))
            lower = shared_load4(_at(_LEFT + own_row(1), d))
            for c in range(V.own_keys):
                b = shared_load4(_at(_RIGHT + own_column(c), d))
                scores[0, c], scores[1, c] = (
                    _dot(upper, b, scores[0, c]),
                    _dot(lower, b, scores[1, c]),
                )


def share(weights: Any) -> None:
    """Put weights where `accumulate` and `add_transposed` take them from."""
    barrier()
    for r in range(2):
        for c in range(V.own_keys):
            shared_store(_at(_WEIGHTS + own_row(r), own_column(c)), weights[r, c])


def accumulate(sums: Any, size: int, right: Tensor, right_rows: int, keys: int) -> None:
    """Add the weights times `right`, whose padded size is the constant `size`."""
    part = registers((2, 8))
    for chunk in range(size // WIDTH):
        barrier()
        _stage(load_stored, _RIGHT, right, right_rows, keys, WIDTH * chunk + _interleaved())
        barrier()
        fill(part, 8, 0.0)
        for key in range(keys):
            low, high = _own_eight(_RIGHT + key)
            for r in range(2):
                _add_row(part, r, shared_load(_at(_WEIGHTS + own_row(r), key)), low, high)
        for r in range(2):
            for c in range(8):
                sums[r, 8 * chunk + c] = sums[r, 8 * chunk + c] + part[r, c]


def add_transposed(
    sums: Tensor, offset: Number, exists: Number, factor: Number, left: Tensor, left_rows: int,
    rows: int,
) -> None:  # fmt: skip
    """Add factor times weights^T left. A quad has one key, whose row of `sums` is at `offset`."""
    part = registers((2, 8))
    for first in range(0, left.shape[3], WIDTH):
        barrier()
        _stage(load_column, _LEFT, left, left_rows, rows, first + _interleaved())
        barrier()
        fill(part, 8, 0.0)
        for row in range(rows):
            low, high = _own_eight(_LEFT + row)
            _add_row(part, 0, shared_load(_at(_WEIGHTS + row, thread() // 4)), low, high)
        for c in range(8):
            column = first + own_column(c)
            is_there = exists & (column < sums.shape[3])
            atomic_add(sums, offset + column * sums.strides[3], part[0, c] * factor, is_there)


def _stage(
    read: Any, first_row: int, source: Tensor, directory: int, rows: int, column: Number
) -> None:
    """A warp copies a row, and has four loads in flight."""
    values = registers(4)
    for first in range(0, rows, 16):
        own = first + thread() // 32
        for i in range(4):
            offset = shared_load_index(directory + 8 * (own + 4 * i))
            values[i] = read(source, offset, column)
        for i in range(4):
            shared_store(_at(first_row + own + 4 * i, thread() % 32), values[i])


def _interleaved() -> Number:
    """The column for this lane to stage, so that the columns of one thread end up side by side."""
    lane = thread() % 32
    return lane // 16 * 16 + lane // 2 % 2 * 8 + lane // 4 % 4 * 2 + lane % 2


def _own_eight(row: int) -> Any:
    address = _at(row, thread() % 4 * 4)
    return shared_load4(address), shared_load4(address + 16 * V.real_bytes)


def _add_row(part: Any, r: int, weight: Number, low: Any, high: Any) -> None:
    is_hidden = is_minus_zero(weight)
    for c in range(4):
        part[r, c] = where(is_hidden, part[r, c], fma(weight, low[c], part[r, c]))
        part[r, c + 4] = where(is_hidden, part[r, c + 4], fma(weight, high[c], part[r, c + 4]))


def _dot(a: Any, b: Any, total: Number) -> Number:
    return fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], total))))


def _at(row: Number, column: Number) -> Number:
    return row * V.pitch + (column * V.real_bytes + DIRECTORY_BYTES)
