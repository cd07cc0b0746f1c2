"""Matrix products on blocks. One register-blocked micro-kernel serves them all."""

from collections.abc import Iterator

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import UNROLL, loop, subroutine, unrolled
from startile.kernels.codegen.ir import Index, Operand, Value, Variable, fma, where
from startile.kernels.cpu.arrays import Array, vector_lanes
from startile.kernels.cpu.lookahead import Lookahead


@subroutine
def multiply(
    scalars: Array, block: Array, out: Array, keep: "Operand | None", ahead: Lookahead
) -> None:
    """out[r] = keep * out[r] + the sum over k of scalars[r, k] * block[k].

    Each call sums from zero, so rounding error grows with the number of calls, not of terms.
    """
    with ahead.fetching() as fetch_piece:
        for first, height in _row_panels(out.shape[0]):
            sums = [zeros_like(block) for _ in range(height)]
            panel = scalars[first:]
            for k, copy in unrolled(block.shape[0]):
                if copy == 0 and height > 1:  # Any later, LLVM would load early and spill.
                    fetch_piece()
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
    """A slow `multiply` with the same bits, which leaves out the terms of hidden keys, since zero
    times NaN would be NaN.

    `weights` tell which keys are hidden. They are shaped like `block` if `per_lane`, and else like
    `scalars`.
    """
    for r in loop(0, out.shape[0]):
        total = zeros_like(block)
        for k in loop(0, block.shape[0]):
            hidden = is_hidden((weights[k] if per_lane else weights[r, k]).load())
            total.set(where(hidden, total, fma(scalars[r, k].load(), block[k].load(), total)))
        out[r].store(fma(out[r].load(), keep, total))


def is_hidden(weight: Value) -> Value:
    """Whether a weight is -0.0, the mark of a hidden key."""
    return ir.is_negative(weight) & weight.equals(0.0)


def all_finite(matrix: Array) -> Value:
    """Whether a matrix with contiguous rows has no NaN or infinity. Only those do not give zero
    when multiplied by zero."""
    lanes, columns = vector_lanes(matrix), matrix.shape[1]
    whole, poisoned = columns // lanes * lanes, []
    for start, stop, width in ((0, whole, lanes), (whole, columns, 1)):
        totals = [Variable(ir.constant(0.0, matrix.load(width).type)) for _ in range(UNROLL)]
        for j in loop(start, stop, width):
            for i, copy in unrolled(matrix.shape[0]):
                totals[copy].set(fma(matrix[i, j].load(width), 0.0, totals[copy]))
        poisoned.append(ir.is_nan(sum(totals[1:], totals[0])))
    return ~(ir.any_lane(poisoned[0]) | poisoned[1])


def padded(length: Index, lanes: int) -> Index:
    return (length + lanes - 1) // lanes * lanes


def zeros_like(block: Array) -> Variable:
    return Variable(ir.constant(0.0, block[0].load().type))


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
