"""Matrix products on blocks. One register-blocked micro-kernel serves them all."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from startile.kernels.codegen import ir, pairs
from startile.kernels.codegen.control import UNROLL, loop, subroutine, unrolled
from startile.kernels.codegen.ir import Index, Operand, Value, Variable, fma, where
from startile.kernels.codegen.target import AMX
from startile.kernels.cpu.arrays import Array, vector_lanes
from startile.kernels.cpu.formats import FORMATS
from startile.kernels.cpu.lookahead import Lookahead


@dataclass(frozen=True, slots=True)
class SharedKeys:
    """The keys that both halves of a block's lanes need. Only the low half needs those before
    `start`, and only the high half those from `stop` on. So a product skips half of the hidden
    triangle at each edge of the visible keys, and half of a block that has few queries."""

    start: Value
    stop: Value
    keys_are_rows: bool = False
    """Whether keys are the rows of the result. Otherwise they are the terms of its sums."""

    def terms(self, first: Value, height: int, count: Index) -> tuple[Index, Index]:
        """`start` and `stop` for the `count` terms of some rows."""
        if not self.keys_are_rows:
            return self.start, self.stop
        return where(first + height <= self.start, count, 0), where(first >= self.stop, 0, count)


@subroutine
def multiply(
    scalars: Array,
    block: Array,
    out: Array,
    keep: "Operand | None",
    ahead: Lookahead,
    gain: Value | None = None,
    shared: SharedKeys | None = None,
) -> None:
    """out[r] = keep * out[r] + gain * the sum over k of scalars[r, k] * block[k].

    The operands are floats, or both are pairs of bfloat16. Each call sums from zero, so rounding
    error grows with the number of calls, not of terms. Outside the `shared` keys, half of the lanes
    may get no terms.
    """

    def finish(r: Index, total: Value) -> None:
        total = total if gain is None else total * gain
        out[r].store(total if keep is None else fma(out[r].load(), keep, total))

    def add_terms(panel: Array, k: Value, sums: list[list[Variable]], halves: list[int]) -> None:
        row = {half: block[k, half * width].load(width) for half in halves}
        for r, totals in enumerate(sums):
            scalar = panel[r, k].load()
            for half in halves:
                totals[half].set(add_term(scalar, row[half], totals[half]))

    is_paired, count = block.format == FORMATS["pairs"], block.shape[0]
    add_term, zero = pairs.dot if is_paired else fma, ir.constant(0.0, out[0].load().type)
    width = zero.type.count // 2
    with ahead.fetching() as fetch_piece:
        if is_paired and ir.target().pairs == AMX:
            _multiply_tiles(scalars, block, out.shape[0], finish, fetch_piece)
            return
        for first, height in _row_panels(out.shape[0]):
            sums = [[*map(Variable, ir.split(zero, width))] for _ in range(height)]
            panel = scalars[first:]
            start, stop = shared.terms(first, height, count) if shared else (0, count)
            for k in loop(0, start) if shared else ():
                add_terms(panel, k, sums, [0])
            for k, copy in unrolled(stop - start):
                if copy == 0 and height > 1:  # Any later, LLVM would load early and spill.
                    fetch_piece()
                add_terms(panel, start + k, sums, [0, 1])
            for k in loop(stop, count) if shared else ():
                add_terms(panel, k, sums, [1])
            for r, totals in enumerate(sums):
                finish(first + r, ir.join(totals))


def _multiply_tiles(
    scalars: Array,
    block: Array,
    rows: Index,
    finish: Callable[[Index, Value], None],
    fetch_piece: Callable[[], None],
) -> None:
    """On AMX, with two by two tiles of sums. The rows of `scalars` must be contiguous."""
    side, tiles = pairs.TILE_ROWS, [*map(pairs.Tile, range(8))]
    left, right, corners = tiles[4:6], tiles[6:], [*itertools.product(range(2), repeat=2)]
    assert block.shape[1] == 2 * side
    memory = ir.stack_slot(ir.vector(ir.F32, 4 * side * side))
    sums = Array(memory, (2 * side, 2 * side), (8 * side, 4), FORMATS["float32"])
    for first in loop(0, rows, 2 * side):
        for tile in tiles[:4]:
            tile.clear()
        for k in loop(0, block.shape[0], side):
            for n in range(2):
                left[n].load(scalars[first + n * side, k].data, scalars.strides[0])
                right[n].load(block[k, n * side].data, block.strides[0])
            for tile, (i, j) in zip(tiles, corners, strict=False):
                tile.add_product(left[i], right[j])
        for tile, (i, j) in zip(tiles, corners, strict=False):
            tile.store(sums[i * side, j * side].data, sums.strides[0])
        for r in loop(0, ir.minimum(rows - first, 2 * side)):
            finish(first + r, sums[r].load())
            fetch_piece()


@subroutine
def multiply_visible(
    scalars: Array,
    block: Array,
    out: Array,
    keep: Operand,
    weights: Array,
    per_lane: bool,
    gain: Value | None = None,
) -> None:
    """A slow `multiply` with the same bits, which leaves out the terms of hidden keys, since zero
    times NaN would be NaN.

    `weights` tell which keys are hidden. They are shaped like `block` if `per_lane`, and else like
    `scalars`. With a pair unit it adds only the terms in which the other operand is not finite,
    since a paired product has added the rest.
    """
    for r in loop(0, out.shape[0]):
        total = zeros_like(out)
        for k in loop(0, block.shape[0]):
            scalar, row = scalars[r, k].load(), block[k].load()
            is_left_out = is_hidden((weights[k] if per_lane else weights[r, k]).load())
            if ir.target().pairs:
                is_left_out |= abs(scalar if per_lane else row) < math.inf
            total.set(where(is_left_out, total, fma(scalar, row, total)))
        out[r].store(fma(out[r].load(), keep, total if gain is None else total * gain))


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
