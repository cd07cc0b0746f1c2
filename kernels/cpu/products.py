"""Matrix products on blocks. One register-blocked micro-kernel serves them all."""

from collections.abc import Iterator

from startile.kernels.cpu import ir
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.control import loop, subroutine, unrolled
from startile.kernels.cpu.ir import Index, Operand, Value, Variable, fma, minimum, where
from startile.kernels.cpu.workspace import CACHE_LINE_BYTES


@subroutine
def multiply(
    scalars: Array, block: Array, out: Array, keep: "Operand | None" = None, ahead: bool = False
) -> None:
    """out[r] = keep * out[r] + the sum over k of scalars[r, k] * block[k].

    Each call sums from zero, so rounding error grows with the number of calls, not of terms.
    `ahead` says that the block lies in a large tile, with the next one beside it.
    """
    depth, prefetched = block.shape[0], Variable(ir.constant(0))
    for first, height in _row_panels(out.shape[0]):
        sums = [zeros_like(block) for _ in range(height)]
        panel = scalars[first:]
        for k, copy in unrolled(depth):
            if ahead and copy == 0:  # A row at a time: a burst would stall the arithmetic.
                prefetch_next_block(block, minimum(prefetched, depth - 1))
                prefetched.set(prefetched + 1)
            row = block[k].load()
            for r, total in enumerate(sums):
                total.set(fma(panel[r, k].load(), row, total))
        for r, total in enumerate(sums):
            result = out[first + r]
            result.store(total if keep is None else fma(result.load(), keep, total))


@subroutine
def multiply_visible(
    scalars: Array, block: Array, out: Array, keep: Operand, weights: Array, per_lane: bool
) -> None:
    """`multiply`, to the bit, less the terms of hidden keys: zero times NaN would be NaN. Slow.

    `weights` tell which those are. They are shaped like `block` if `per_lane`, else like `scalars`.
    """
    for r in loop(0, out.shape[0]):
        total = zeros_like(block)
        for k in loop(0, block.shape[0]):
            hidden = is_hidden((weights[k] if per_lane else weights[r, k]).load())
            total.set(where(hidden, total, fma(scalars[r, k].load(), block[k].load(), total)))
        out[r].store(fma(out[r].load(), keep, total))


def is_hidden(weight: Value) -> Value:
    return ir.is_negative(weight) & weight.equals(0.0)


def all_finite(matrix: Array, lanes: int) -> Value:
    """For a workspace matrix whose rows are padded with zeros to whole `lanes`."""
    poison = Variable(ir.constant(0, ir.vector(ir.I1, lanes)))
    for i in loop(0, matrix.shape[0]):
        total = Variable(ir.constant(0.0, ir.vector(matrix.format.stored, lanes)))
        for j in loop(0, matrix.shape[1], lanes):
            total.set(fma(matrix[i, j].load(lanes), 0.0, total))
        poison.set(poison | ir.is_nan(total))
    return ~ir.any_lane(poison)


def padded(length: Index, lanes: int) -> Index:
    return (length + lanes - 1) // lanes * lanes


def zeros_like(block: Array) -> Variable:
    return Variable(ir.constant(0.0, block[0].load().type))


def prefetch_next_block(block: Array, row: Value) -> None:
    lanes = block.shape[1]
    assert isinstance(lanes, int)
    for lane in range(lanes, 2 * lanes, CACHE_LINE_BYTES // block.format.itemsize):
        ir.prefetch(block[row, lane].data)


def _row_panels(rows: Index) -> Iterator[tuple[Value, int]]:
    """Cover `rows` with (first row, height): as tall as the registers allow, then four, then one.

    Four rows still hide the latency of a multiply-add, so 128 is cut as 20 x 6 + 2 x 4 rather than
    leaving two single rows.
    """
    tall = ir.target().unit.rows
    tall_rows = rows // tall * tall
    if tall % 4:
        spare_pair = ir.constant(2).equals((rows - tall_rows) & 2) & (tall_rows >= tall)
        tall_rows = where(spare_pair, tall_rows - tall, tall_rows)
    single_rows = rows - (rows - tall_rows) % 4
    fours = [(tall_rows, single_rows, 4)] if tall > 4 else []
    for start, stop, height in ((0, tall_rows, tall), *fours, (single_rows, rows, 1)):
        for first in loop(start, stop, height):
            yield first, height
