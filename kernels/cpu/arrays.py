"""Strided arrays in generated code: NumPy's, a kernel's own workspace, and copies between them.

`copy` is the only code that touches a caller's array. It absorbs strides, alignment, ragged edges
and 16-bit formats, so that the arithmetic sees one layout.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from startile.kernels.cpu import ir
from startile.kernels.cpu.formats import Format
from startile.kernels.cpu.ir import Index, Value, loop, when, where

CACHE_LINE_BYTES = 64
OUT_OF_MEMORY = 1

# Where NumPy's C API keeps an array's fields. Every compiled extension has these built in.
DATA_FIELD, SHAPE_FIELD, STRIDES_FIELD = (object.__basicsize__ + 8 * slot for slot in (0, 2, 3))


@dataclass(frozen=True, slots=True)
class Array:
    """An address with a shape, and strides in bytes. Indexes and slices as NumPy does."""

    data: Value
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    format: Format

    @classmethod
    def from_ndarray(cls, ndarray: Value, ndim: int, format_: Format) -> "Array":
        """Read the fields of an `np.ndarray` object. That needs no interpreter lock."""

        def field(offset: int) -> Value:
            return ir.load(ir.advance(ndarray, offset), ir.POINTER)

        def integers(pointer: Value) -> tuple[Value, ...]:
            return tuple(ir.load(ir.advance(pointer, 8 * axis), ir.I64) for axis in range(ndim))

        shape, strides = integers(field(SHAPE_FIELD)), integers(field(STRIDES_FIELD))
        return cls(field(DATA_FIELD), shape, strides, format_)

    def __getitem__(self, key: "Index | slice | tuple[Index | slice, ...]") -> "Array":
        keys = key if isinstance(key, tuple) else (key,)
        data, shape, strides = self.data, [], []
        for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            index = keys[axis] if axis < len(keys) else slice(None)
            if isinstance(index, slice):
                start = 0 if index.start is None else index.start
                shape.append((length if index.stop is None else index.stop) - start)
                strides.append(stride)
                index = start
            data = ir.advance(data, index * stride)
        return Array(data, tuple(shape), tuple(strides), self.format)

    @property
    def T(self) -> "Array":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def load(self, lanes: int | None = None) -> Value:
        """`lanes` adjacent elements, widened. By default one element, or one whole row."""
        if lanes is None:
            (length,) = self.shape or (1,)
            assert isinstance(length, int)
            lanes = length
        return self.format.widen(ir.load(self.data, ir.vector(self.format.stored, lanes)))

    def store(self, x: Value) -> None:
        ir.store(self.data, self.format.narrow(x))

    def fill(self, number: float) -> None:
        """Set every element of a workspace row or block."""
        if len(self.shape) == 1:
            self.store(ir.constant(number, self.load().type))
        else:
            for row in loop(0, self.shape[0]):
                self[row].fill(number)


@contextmanager
def workspace(format_: Format, *shapes: Sequence[Index]) -> Iterator[list[Array]]:
    """Uninitialised arrays from one allocation, with every row on a cache line of its own.

    A kernel does all its work inside this block, so subnormals are flushed here and nowhere else.
    """
    layouts, total = [], ir.constant(0)
    for shape in shapes:
        lines = (shape[-1] * format_.itemsize + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES
        if isinstance(lines, Value):
            lines |= 1  # An odd number of lines spreads a column over all the cache's sets.
        strides: list[Index] = [lines * CACHE_LINE_BYTES, format_.itemsize]
        for length in shape[-2::-1]:
            strides.insert(0, length * strides[0])
        layouts.append((total, tuple(shape), tuple(strides[1:])))
        total += strides[0]

    memory = ir.call("malloc", ir.POINTER, total + CACHE_LINE_BYTES)
    address = ir.cast("ptrtoint", memory, ir.I64)
    with when(address.equals(0)):
        ir.leave(OUT_OF_MEMORY)
    start = ir.advance(memory, (0 - address) & (CACHE_LINE_BYTES - 1))
    with ir.flushing_subnormals():
        yield [Array(ir.advance(start, at), shape, steps, format_) for at, shape, steps in layouts]
    ir.call("free", ir.VOID, memory)


def copy(source: Array, destination: Array) -> None:
    """Copy a matrix into the top left corner of another, converting its format.

    Whole vectors move where rows are contiguous on both sides, and whole squares where one side
    is the other's transpose. What those leave goes element by element.
    """
    rows, columns = source.shape
    lanes = ir.target().unit.vector_bytes // source.format.wide.itemsize

    def contiguous(array: Array, axis: int) -> Value:
        return ir.constant(array.format.itemsize).equals(array.strides[axis])

    def whole(length: Index) -> Index:
        return length // lanes * lanes

    straight = contiguous(source, 1) & contiguous(destination, 1)
    with when(straight):
        for i in loop(0, rows):
            for j in loop(0, whole(columns), lanes):
                destination[i, j].store(source[i, j].load(lanes))

    vectorised, done_rows = straight, where(straight, rows, 0)
    for src, dst in ((source, destination), (source.T, destination.T)):
        crossed = contiguous(src, 1) & contiguous(dst, 0) & vectorised.equals(0)
        with when(crossed):
            for i in loop(0, whole(src.shape[0]), lanes):
                for j in loop(0, whole(src.shape[1]), lanes):
                    square = _transpose([src[i + r, j].load(lanes) for r in range(lanes)])
                    for c, column in enumerate(square):
                        dst[i, j + c].store(column)
        vectorised, done_rows = vectorised | crossed, where(crossed, whole(rows), done_rows)

    for i in loop(where(ir.constant(0) < columns % lanes, 0, done_rows), rows):
        for j in loop(where(i < done_rows, whole(columns), 0), columns):
            destination[i, j].store(source[i, j].load())


def _transpose(rows: list[Value]) -> list[Value]:
    """Swap each bit of the row number with the same bit of the lane number, one bit a round."""
    n = len(rows)
    for bit in (1 << b for b in range(n.bit_length() - 1)):
        low = [n + (lane ^ bit) if lane & bit else lane for lane in range(n)]
        high = [pick + bit for pick in low]
        rows = [
            ir.shuffle(rows[r & ~bit], rows[r | bit], high if r & bit else low) for r in range(n)
        ]
    return rows
