"""How a compiled kernel is called: `int32 kernel(const int64 *frame)`.

A *frame* is a row of 64-bit words. For each operand in turn it has the address, the length of each
axis, and the stride of each axis in bytes. An absent operand is all zeros. The scalars follow, as
int64 or float64. The kernel returns 0, or one of the statuses below.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

OUT_OF_MEMORY, NO_SUCH_PAGE, BAD_SEQUENCE, BAD_LENGTH, BAD_OFFSET, BAD_SCORE, BAD_MASK = range(1, 8)

ROW_ALIGNMENT_BYTES = 16


def operand_words(rank: int) -> int:
    """How many words of a frame an operand with this many axes takes."""
    return 1 + 2 * rank


@runtime_checkable
class FrameKernel(Protocol):
    """What a caller must know of a compiled kernel to build its frames and call it by address."""

    address: int
    ranks: Sequence[int]
    """The number of axes of each operand."""
    scalars: Mapping[str, int | float]
    """The default of each scalar, in the frame's order. Its type is the scalar's type."""

    def check(self, status: int) -> None:
        """Raise the exception that a status stands for."""


class DeviceArray(NamedTuple):
    """An operand in a GPU's memory. Its strides count bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    is_aligned: bool
    """Whether it passes `has_aligned_rows`, so that a kernel can copy 16 bytes at a time."""

    @classmethod
    def at(cls, address: int, shape: Any, strides: Any, dtype: np.dtype[Any]) -> "DeviceArray":
        used = [stride if n > 1 else 0 for n, stride in zip(shape[:-1], strides, strict=False)]
        is_aligned = bool(shape) and has_aligned_rows(address, shape, (*used, strides[-1]), dtype)
        return cls(address, (*shape,), (*strides,), dtype, is_aligned)

    @classmethod
    def of(cls, array: Any) -> "DeviceArray":
        """From a CuPy array. One of this class is returned as it is."""
        if isinstance(array, DeviceArray):
            return array
        return cls.at(array.data.ptr, array.shape, array.strides, array.dtype)

    @classmethod
    def compact(cls, address: int, shape: Any, dtype: np.dtype[Any]) -> "DeviceArray":
        strides = [math.prod(shape[n + 1 :]) * dtype.itemsize for n in range(len(shape))]
        return cls.at(address, shape, strides, dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_axes(self, count: int) -> "DeviceArray":
        """With axes of length 1 put in front, until it has so many."""
        more = count - len(self.shape)
        return self._replace(shape=(1,) * more + self.shape, strides=(0,) * more + self.strides)


def has_aligned_rows(address: int, shape: Any, strides: Any, dtype: np.dtype[Any]) -> bool:
    """Whether each row is dense, and starts and ends at a multiple of 16 bytes, with no negative
    stride between rows."""
    *outer, last = strides
    starts = math.gcd(address, shape[-1] * last, ROW_ALIGNMENT_BYTES, *outer)
    return bool(last == dtype.itemsize and starts == ROW_ALIGNMENT_BYTES and min(strides) >= 0)
