"""The block table of a call with a mask function: from PyTorch's `BlockMask`, or worked out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from startile._io.arrays import as_host
from startile.codelets.options.attention import Options
from startile.kernels.expressions.evaluation import Evaluator
from startile.kernels.expressions.program import Varies
from startile.kernels.expressions.sparsity import (
    FULL,
    PARTIAL,
    BlockSize,
    BlockTable,
    table_of,
)
from startile.kernels.tile import state_dtype
from startile.runtime import ArgumentError, ArgumentTypeError

_SIDE = 128
_LEAST_KEYS = 512
"""With fewer, it is quicker to evaluate the mask everywhere."""
_ENTRIES_PER_TOKEN, _ENTRIES_IN_ANY_CASE = 2, 1 << 16
"""Blocks grow with the length until a head's table has no more, so its memory is linear."""


class BlockLists(NamedTuple):
    """What a `BlockMask` holds. For each row of blocks, a count and that many columns."""

    size: Sequence[int]
    arrays: Sequence[Any]
    """The counts and the columns of the partial blocks, and then perhaps of the full ones."""


def listed_table(lists: BlockLists, grid: tuple[int, int, int, int]) -> BlockTable:
    size, arrays = BlockSize(*lists.size), [as_host("block_mask", x) for x in lists.arrays]
    if min(size) < 1:
        raise ArgumentError(f"block_mask has blocks of {tuple(size)}")
    rows, columns = (-(-length // side) for length, side in zip(grid[2:], size, strict=True))
    leading = (1, 1, *arrays[0].shape)[-3:]
    if any(1 != n < m for n, m in zip(leading[:2], grid, strict=False)) or leading[2] < rows:
        raise ArgumentError(
            f"block_mask has {leading} rows of blocks, for (batch, heads, rows) = "
            f"{(*grid[:2], rows)}: its batch and heads must be at least those, or 1"
        )
    states = np.zeros((math.prod(leading), columns), np.uint8)
    for state, counts, listed in zip((PARTIAL, FULL), arrays[::2], arrays[1::2], strict=False):
        if {counts.dtype.kind, listed.dtype.kind} - {"i", "u"}:
            raise ArgumentTypeError("block_mask must list its blocks in integers")
        if not counts.shape == listed.shape[:-1] == arrays[0].shape:
            raise ArgumentError(f"block_mask has {counts.shape} counts for {listed.shape} indices")
        row, place = np.nonzero(np.arange(listed.shape[-1]) < counts.reshape(-1, 1))
        column = listed.reshape(len(states), listed.shape[-1])[row, place]
        if len(column) and not 0 <= column.min() <= column.max() < columns:
            raise ArgumentError(
                f"block_mask lists a block outside the {columns} that the keys fill"
            )
        states[row, column] = state
    return BlockTable(
        states.reshape(*leading, columns)[: grid[0] or 1, : grid[1] or 1, :rows], size
    )


def derived_table(options: Options, captured: Sequence[Any]) -> BlockTable | None:
    """None if it is not worth having, or the queries' positions are not known yet."""
    (batch, heads, queries, keys), program = options.grid, options.program
    if program is None or "mask" not in program.outputs or options.late_band:
        return None
    if keys < _LEAST_KEYS or not batch * heads * queries:
        return None
    offsets = np.atleast_1d(options.sequences.columns.q_offset).astype(np.int64)
    varies = {program.varies[n] for n in program.outputs.values()}
    by_batch = len(offsets) > 1 or any(Varies.BATCH in x for x in varies)
    tokens = options.shapes.batch * (options.shapes.queries + keys)
    most = max(_ENTRIES_IN_ANY_CASE, _ENTRIES_PER_TOKEN * tokens) / (batch if by_batch else 1)
    side = _SIDE
    while side < max(queries, keys) and math.ceil(queries / side) * math.ceil(keys / side) > most:
        side *= 2
    evaluator = Evaluator(program, options.numbers, captured, state_dtype(options.dtype))
    return table_of(evaluator, options.grid, offsets, side)
