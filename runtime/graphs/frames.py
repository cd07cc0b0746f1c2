"""Building each task's frame: the words that its compiled function takes (see `kernels/abi.py`).

Words that are known when the graph is compiled are stored as they are. The others, such as the
address of an array that each run binds, have *relocations*, which the executor applies to a copy.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.abi import FrameKernel, operand_words
from startile.runtime.data.layout import Layout
from startile.runtime.graphs.graph import Operand
from startile.runtime.graphs.parameters import Parameters
from startile.runtime.graphs.tables import FIRST_PARAMETER, ONE, SCRATCH, ZERO

Relocations = list[tuple[int, int, int, int]]
"""Each has the fields of `tables.Relocation`."""

_FLOAT, _WORD = struct.Struct("d"), struct.Struct("q")


class NotCompilable(Exception):
    """Says why a graph must go through the core."""


class Relocatable(NamedTuple):
    """An operand whose place in memory is known only when its task runs."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    words: list[int]
    relocations: Relocations
    """Their positions count from the operand's first word."""


Array = np.ndarray | Relocatable


class Frame:
    __slots__ = ("function", "relocations", "words")

    def __init__(self, function: int) -> None:
        """`function` is the address of what is to be called with the frame."""
        self.function = function
        self.words: list[int] = []
        self.relocations: Relocations = []

    def add_array(self, array: Array) -> None:
        """The caller keeps the memory of an `np.ndarray` alive."""
        if isinstance(array, np.ndarray):
            self.words += array.ctypes.data, *array.shape, *array.strides
        else:
            first = len(self.words)
            self.relocations += [(first + at, k, a, b) for at, k, a, b in array.relocations]
            self.words += array.words

    def add_bytes(self, data: bytes) -> None:
        self.words += memoryview(data.ljust(-(-len(data) // 8) * 8, b"\0")).cast("q")


def kernel_frame(
    kernel: FrameKernel,
    arrays: Iterable[Array | list[Array]],
    args: Mapping[str, Any],
    task: int,
    parameters: Parameters,
) -> Frame:
    """An optional array comes as a list of one or none."""
    frame = Frame(kernel.address)
    for array, rank in zip(arrays, kernel.ranks, strict=True):
        if not isinstance(array, list):
            frame.add_array(array)
        elif array:
            frame.add_array(array[0])
        else:
            frame.words += [0] * operand_words(rank)
    for name, default in kernel.scalars.items():
        word = args.get(name, default)
        if type(default) is float:
            (word,) = _WORD.unpack(_FLOAT.pack(word))
        elif (parameter := parameters.args.get((task, name))) is not None:
            word -= parameters.recorded[parameter]
            frame.relocations.append((len(frame.words), 1, FIRST_PARAMETER + parameter, ONE))
        frame.words.append(word)
    return frame


def in_scratch(shape: tuple[int, ...], dtype: np.dtype[Any], offset_bytes: int) -> Relocatable:
    """An array in the scratch memory of whichever thread runs the task."""
    return in_buffer(Layout.whole(shape), dtype, offset_bytes, SCRATCH)


def in_buffer(layout: Layout, dtype: np.dtype[Any], offset_bytes: int, address: int) -> Relocatable:
    """A view of an array that lies in order in a buffer. `address` is the index of the value that
    has the buffer's address."""
    first, shape, strides = layout
    words = [offset_bytes + first * dtype.itemsize, *shape, *[n * dtype.itemsize for n in strides]]
    return Relocatable(shape, dtype, words, [(0, 1, address, ONE)])


def in_argument(
    operand: Operand,
    dtype: np.dtype[Any],
    address: int,
    task: int,
    parameters: Parameters,
    elsewhere: int | None = None,
) -> tuple[Relocatable, list[int]]:
    """A view of an array that each run binds, and the `tables.Bound`s on its parameters.

    `address` is the index of the value that has the array's address. Its strides follow that.
    With `elsewhere`, the address is taken from the value of that index instead.
    """
    slot, shape, rank = operand.slot, operand.layout.shape, len(operand.axes)
    words, relocations = [0, *shape, *[0] * rank], [(0, 1, elsewhere or address, ONE)]
    bounds: list[int] = []
    along = {axis: n for n, (axis, step) in enumerate(operand.axes) if step}
    for axis, start in enumerate(operand.starts):
        stride, n = address + 1 + axis, along.get(axis)
        start, start_value = _split(start, parameters.starts.get((task, slot, axis)), parameters)
        length, length_value = 1, ZERO
        if n is not None:
            parameter = parameters.lengths.get((task, slot, axis))
            length, length_value = _split(shape[n], parameter, parameters)
            words[1 + n] = length
            relocations.append((1 + rank + n, operand.axes[n][1], stride, ONE))
            if length_value != ZERO:
                relocations.append((1 + n, 1, length_value, ONE))
        if start:
            relocations.append((0, start, stride, ONE))
        if start_value != ZERO:
            relocations.append((0, 1, stride, start_value))
        if start_value != ZERO or length_value != ZERO or (slot, axis) in parameters.shapes:
            bounds += slot, axis, start, start_value, length, length_value
    return Relocatable(shape, dtype, words, relocations), bounds


def fill_frame(function: int, array: Array, element: bytes) -> Frame:
    """For the executor's `fill`. What is filled is always contiguous."""
    assert isinstance(array, np.ndarray)
    frame = Frame(function)
    frame.words += array.ctypes.data, array.nbytes, len(element)
    frame.add_bytes(element)
    return frame


def _split(number: int, parameter: int | None, parameters: Parameters) -> tuple[int, int]:
    """A recorded number as a constant, and the index of the value to add to it."""
    if parameter is None:
        return number, ZERO
    return number - parameters.recorded[parameter], FIRST_PARAMETER + parameter
