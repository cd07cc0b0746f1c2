"""A kernel's own memory, and the floating-point mode in which it works."""

from collections.abc import Iterator
from contextlib import contextmanager

from startile.kernels.abi import OUT_OF_MEMORY
from startile.kernels.codegen import ir, pairs
from startile.kernels.codegen.control import leave, when
from startile.kernels.codegen.ir import Index, Value
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.formats import FORMATS, Format

CACHE_LINE_BYTES = 64
_FLUSH_TO_ZERO = 0x8000


class Workspace:
    """Hands out uninitialised arrays. Take them all before the kernel's first loop or branch."""

    def __init__(self, format_: Format) -> None:
        self.format = format_
        self.lanes = ir.target().unit.lanes(format_.itemsize)
        """How many queries a block holds."""
        self.pairs = ir.target().pairs
        self.factors = FORMATS["bfloat16"] if self.pairs else format_
        """The format in which products take their operands."""
        self._allocations: list[Value] = []
        self._saved_mode = ir.stack_slot(ir.I32)

    def array(self, *shape: Index, format_: Format | None = None) -> Array:
        """Allocate an array. Each row starts a cache line, unless rows have a constant length that
        is shorter than one."""
        format_ = format_ or self.format
        row_bytes = shape[-1] * format_.itemsize
        lines = (row_bytes + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES
        if isinstance(lines, Value) or lines > 2:
            lines |= 1  # An odd number of lines spreads a column over all the cache's sets.
        is_short = isinstance(row_bytes, int) and row_bytes < CACHE_LINE_BYTES
        strides: list[Index] = [
            row_bytes if is_short else lines * CACHE_LINE_BYTES,
            format_.itemsize,
        ]
        for length in shape[-2::-1]:
            strides.insert(0, length * strides[0])

        memory = ir.call("malloc", ir.POINTER, ir.value(strides[0] + CACHE_LINE_BYTES))
        address = ir.to_address(memory)
        with when(address.equals(0)):
            self._close()
            leave(OUT_OF_MEMORY)
        self._allocations.append(memory)
        start = ir.advance(memory, (0 - address) & (CACHE_LINE_BYTES - 1))
        return Array(start, shape, tuple(strides[1:]), format_)

    def number(self, x: Value) -> Value:
        """A float64 scalar in the workspace's format."""
        return ir.cast("fptrunc", x, self.format.stored)

    def _open(self) -> None:
        pairs.open_tiles()
        if ir.target().is_x86:
            flushing = ir.stack_slot(ir.I32)
            ir.call("llvm.x86.sse.stmxcsr", ir.VOID, self._saved_mode)
            ir.store(flushing, ir.load(self._saved_mode, ir.I32) | _FLUSH_TO_ZERO)
            ir.call("llvm.x86.sse.ldmxcsr", ir.VOID, flushing)

    def _close(self) -> None:
        pairs.close_tiles()
        if ir.target().is_x86:
            ir.call("llvm.x86.sse.ldmxcsr", ir.VOID, self._saved_mode)
        for memory in self._allocations:
            ir.call("free", ir.VOID, memory)


@contextmanager
def workspace(like: Array) -> Iterator[Workspace]:
    """A kernel does all its work in this block, in the format that arithmetic on `like` uses.
    Subnormal results round to zero there, and nowhere else: many x86 chips crawl through them."""
    space = Workspace(like.format.wide)
    space._open()
    yield space
    space._close()
