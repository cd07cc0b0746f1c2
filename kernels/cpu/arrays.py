"""Strided arrays in generated code, and copies between them.

`copy` absorbs a caller's strides, alignment, ragged edges and formats, so that the arithmetic sees
one layout.
"""

from dataclasses import dataclass, replace

from startile.kernels import storage
from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop, subroutine, when
from startile.kernels.codegen.ir import Index, Value, where
from startile.kernels.cpu.formats import Format, convert

_SMALL_SQUARE = 4
"""The side of the squares that transpose a matrix which is narrower than a vector."""


@dataclass(frozen=True, slots=True)
class Array:
    """An address with a shape, and strides in bytes. Indexes and slices as NumPy does."""

    data: Value
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    format: Format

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

    @property
    def given(self) -> Value:
        """Whether an optional operand is present. An absent one arrives as an empty array."""
        return ir.value(self.shape[0]) > 0

    def broadcast(self) -> "Array":
        """The array with a stride of 0 on every axis of length 1, so that any index is valid
        there."""
        axes = zip(self.shape, self.strides, strict=True)
        return replace(self, strides=tuple(where(ir.value(n).equals(1), 0, s) for n, s in axes))

    def contiguous(self, axis: int) -> Value:
        return ir.value(self.strides[axis]).equals(self.format.itemsize)

    def load(self, lanes: int | None = None) -> Value:
        """Load `lanes` adjacent elements, widened. By default that is one element, or one whole
        row."""
        if lanes is None:
            (length,) = self.shape or (1,)
            assert isinstance(length, int)
            lanes = length
        return self.format.widen(ir.load(self.data, ir.vector(self.format.stored, lanes)))

    def values(self, column: Index, lanes: int) -> Value:
        """Load adjacent values of the row of K or V that starts here, widened and scaled. They must
        lie in one group, if the format has scales."""
        format_ = self.format
        offset = storage.value_offset(column) if format_.largest else column * format_.itemsize
        values = replace(self, data=ir.advance(self.data, offset)).load(lanes)
        if not format_.largest:
            return values
        return values * ir.load(ir.advance(self.data, storage.scale_offset(column)), ir.F32)

    def with_size(self, size: Index) -> "Array":
        """K or V with the head size as its last axis, which leaves out any scales."""
        return replace(self, shape=(*self.shape[:-1], size))

    def store(self, x: Value) -> None:
        if self.format.stored != ir.element_of(x.type):
            x = self.format.narrow(convert(x, self.format.wide.stored))
        ir.store(self.data, x)

    def fill(self, number: float) -> None:
        """Set every element of a workspace row or block."""
        if len(self.shape) == 1:
            self.store(ir.constant(number, self.load().type))
        else:
            for row in loop(0, self.shape[0]):
                self[row].fill(number)


def copy(source: Array, destination: Array) -> None:
    """Copy a matrix into the top left corner of another, converting its format."""
    (_copy_scaled if source.format.largest else _copy)(_general(source), _general(destination))


def add(source: Array, destination: Array) -> None:
    """Add a matrix to the top left corner of another. Elements that share an address get all."""
    _add(_general(source), _general(destination))


def _general(array: Array) -> Array:
    """The array with its constant lengths and strides made into values, so that all callers share
    one subroutine."""
    shape, strides = (tuple(map(ir.value, numbers)) for numbers in (array.shape, array.strides))
    return replace(array, shape=shape, strides=strides)


def vector_lanes(array: Array) -> int:
    return ir.target().unit.vector_bytes // array.format.wide.itemsize


@subroutine
def _copy(source: Array, destination: Array) -> None:
    """Whole vectors move where the destination's rows are contiguous and the source's are so too,
    or repeat one element. Squares move where one side is the other's transpose, and the last ones
    overlap their neighbours. Whatever is left goes element by element."""
    rows, columns = source.shape
    lanes = vector_lanes(source)

    def whole(length: Index) -> Index:
        return length // lanes * lanes

    straight = source.contiguous(1) & destination.contiguous(1)
    repeating = ir.value(source.strides[1]).equals(0) & destination.contiguous(1)
    for case, load in (
        (straight, lambda element: element.load(lanes)),
        (repeating, lambda element: ir.broadcast(element.load(), lanes)),
    ):
        with when(case):
            for i in loop(0, rows):
                for j in loop(0, whole(columns), lanes):
                    destination[i, j].store(load(source[i, j]))

    done = where(straight | repeating, whole(columns), 0)
    is_left = ~(straight | repeating)
    for side in sorted({lanes, min(lanes, _SMALL_SQUARE)}, reverse=True):
        for src, dst in ((source, destination), (source.T, destination.T)):
            crossed = is_left & src.contiguous(1) & dst.contiguous(0)
            crossed &= ir.minimum(rows, columns) >= side
            with when(crossed):
                _copy_squares(src, dst, side)
            is_left, done = is_left & ~crossed, where(crossed, columns, done)

    with when(done < columns):
        for i in loop(0, rows):
            for j in loop(done, columns):
                destination[i, j].store(source[i, j].load())


@subroutine
def _copy_scaled(source: Array, destination: Array) -> None:
    """The rows of both matrices must be contiguous."""
    rows, columns = source.shape
    whole = columns // storage.HALF_GROUP * storage.HALF_GROUP
    for i in loop(0, rows):
        for start, stop, width in ((0, whole, storage.HALF_GROUP), (whole, columns, 1)):
            for j in loop(start, stop, width):
                destination[i, j].store(source[i].values(j, width))


def _copy_squares(source: Array, destination: Array, side: int) -> None:
    """For a source with contiguous rows, and a destination with contiguous columns."""
    rows, columns = source.shape
    for row in loop(0, rows, side):
        i = ir.minimum(row, rows - side)
        for column in loop(0, columns, side):
            j = ir.minimum(column, columns - side)
            square = _transpose([source[i + r, j].load(side) for r in range(side)])
            for c, vector in enumerate(square):
                destination[i, j + c].store(vector)


@subroutine
def _add(source: Array, destination: Array) -> None:
    rows, columns = source.shape
    lanes = vector_lanes(source)
    whole = where(source.contiguous(1) & destination.contiguous(1), columns // lanes * lanes, 0)
    for i in loop(0, rows):
        for start, stop, width in ((0, whole, lanes), (whole, columns, 1)):
            for j in loop(start, stop, width):
                destination[i, j].store(destination[i, j].load(width) + source[i, j].load(width))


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
