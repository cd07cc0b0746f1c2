"""Reading a block table, as `kernels/cpu/programs/tables.py` does."""

from startile.kernels.cuda.parameters import Tile
from startile.kernels.cuda.primitives import barrier_any, divide, load, minimum, warp_any
from startile.kernels.cuda.source.rows import Block, Row, own_column, own_row, row_at
from startile.kernels.cuda.variant import V
from startile.kernels.expressions.sparsity import FULL, HIDDEN, PARTIAL
from startile.kernels.scoring import key_index, query_index
from startile.kernels.tile import Number


def state_at(row: Row, key: Number, tile: Tile) -> Number:
    if not V.has_blocks:
        return PARTIAL
    table, origin = tile.arrays[V.captured_arrays], tile.origin
    i = divide(query_index(origin, row.query), tile.block_size.block_queries)[0]
    last = minimum(key, tile.visible.keys - 1)
    j = divide(key_index(origin, last), tile.block_size.block_keys)[0]
    shape, strides = table.shape, table.strides
    offset = minimum(origin.batch + row.batch, shape[0] - 1) * strides[0]
    offset += minimum(origin.head + row.head, shape[1] - 1) * strides[1]
    offset += minimum(i, shape[2] - 1) * strides[2] + minimum(j, shape[3] - 1) * strides[3]
    return load(table, offset, True)


def needs_mask(block: Block, first: int, tile: Tile) -> bool:
    """Whether the table leaves any of the warp's scores, for the keys from `first`, not shown."""
    return not V.has_blocks or warp_any(_has_other_state(FULL, block, first, tile))


def hides_keys(block: Block, first: int, tile: Tile) -> bool:
    """Whether the table hides all the block's scores, for the keys from `first`. With a table, it
    is a barrier."""
    return V.has_blocks and not barrier_any(_has_other_state(HIDDEN, block, first, tile))


def _has_other_state(state: int, block: Block, first: int, tile: Tile) -> Number:
    found = False
    for r in range(V.own_rows):
        row = row_at(block, own_row(r))
        for c in range(V.own_keys):
            found = found | (state_at(row, first + own_column(c), tile) != state)
    return found
