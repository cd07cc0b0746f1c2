"""Prefetching what a kernel will need next, in the shadow of its arithmetic.

A burst of prefetches stalls as the loads themselves would. So a kernel only lists the memory that
it expects to use, and its inner loops ask for a little at each trip, the latest listed first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop, subroutine, when
from startile.kernels.codegen.ir import Value, Variable, maximum, minimum, where
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.formats import FORMATS
from startile.kernels.cpu.workspace import CACHE_LINE_BYTES, Workspace
from startile.kernels.storage import scaled_row_bytes

PIECE_BYTES = 2 * CACHE_LINE_BYTES
_MOST_PIECES = 4096
_ABREAST = 8
"""Pieces that are listed with one store."""


@dataclass(frozen=True, slots=True)
class Lookahead:
    """A stack of addresses to prefetch, each of `PIECE_BYTES`. Element 0 is the stack's height."""

    _stack: Array

    @staticmethod
    def of(space: Workspace) -> "Lookahead":
        ahead = Lookahead(space.array(1 + _MOST_PIECES + _ABREAST, format_=FORMATS["int64"]))
        ahead.clear()
        return ahead

    def clear(self) -> None:
        self._stack[0].store(ir.constant(0))

    def expect(self, matrix: Array) -> None:
        """Put a matrix on the stack, or as much of it as fits."""
        (rows, columns), by_rows = matrix.shape, matrix.contiguous(1)
        columns = scaled_row_bytes(columns) if matrix.format.largest else columns
        runs, stride = where(by_rows, rows, columns), where(by_rows, *matrix.strides)
        run_bytes = where(by_rows, columns, rows) * matrix.format.itemsize
        _push(self._stack, ir.to_address(matrix.data), runs, stride, run_bytes)

    @contextmanager
    def fetching(self) -> Iterator[Callable[[], None]]:
        """Yield a function that prefetches the top address. Do not call `expect` inside this
        block."""
        height = Variable(self._stack[0].load())

        def fetch_piece() -> None:
            with when(height > 0):
                piece = ir.to_pointer(self._stack[height].load())
                for line in range(0, PIECE_BYTES, CACHE_LINE_BYTES):
                    ir.prefetch(ir.advance(piece, line))
                height.set(height - 1)

        yield fetch_piece
        self._stack[0].store(height)


@subroutine
def _push(stack: Array, address: Value, runs: Value, stride: Value, run_bytes: Value) -> None:
    """Push the pieces of some runs of bytes: the first piece of each run, then the second, and so
    on. Runs that adjoin are treated as one."""
    adjoining = stride.equals(run_bytes)
    runs = where(adjoining, (runs * stride + PIECE_BYTES - 1) // PIECE_BYTES, runs)
    stride, run_bytes = (where(adjoining, PIECE_BYTES, x) for x in (stride, run_bytes))
    for offset in loop(0, minimum(run_bytes, _MOST_PIECES * PIECE_BYTES), PIECE_BYTES):
        height = stack[0].load()
        count = maximum(0, minimum(runs, _MOST_PIECES - height))
        pieces = Variable(address + offset + (count - 1 - ir.lane_numbers(_ABREAST)) * stride)
        for place in loop(height + 1, height + 1 + count, _ABREAST):
            stack[place].store(pieces)
            pieces.set(pieces - _ABREAST * stride)
        stack[0].store(height + count)
