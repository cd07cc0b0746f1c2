"""Recording tasks on arrays that each run will replace with others, of any strides.

While the tasks are recorded, each array is a *placeholder* with no memory behind it. No two of a
placeholder's axes have the same stride, so the strides of any view of it tell which axes it took.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.graphs.graph import Operand, TaskGraph

_BYTE = np.empty(1, np.uint8)


def placeholder(slot: int, like: np.ndarray) -> Root:
    """A root for recording on. Its views may be made by slicing forwards and by transposing."""
    padded = Layout.whole(tuple([length + 1 for length in like.shape]))
    return Root(slot, like.shape, like.dtype, as_strided(_BYTE, like.shape, padded.strides))


def with_axes(graph: TaskGraph, views: Sequence[View], arrays: Sequence[np.ndarray]) -> TaskGraph:
    """The graph, with `starts` and `axes` for each view of the placeholders in its first slots."""
    operands = [
        _traced(operand, view, arrays[operand.slot]) if operand.slot < len(arrays) else operand
        for operand, view in zip(graph.operands, views, strict=True)
    ]
    return graph._replace(operands=operands)


def _traced(operand: Operand, view: View, array: np.ndarray) -> Operand:
    assert view.array is not None
    assert view.root.array is not None
    offset, shape, units = view.layout.offset, array.shape, view.root.array.strides
    plain = Layout.whole(shape).strides
    starts = tuple([offset // unit % length for unit, length in zip(plain, shape, strict=True)])
    axes = tuple([_axis_and_step(stride, units) for stride in view.array.strides])
    strides = array.strides
    broadcast = tuple([step and strides[axis] for axis, step in axes]) if 0 in strides else None
    return Operand(operand.slot, operand.layout, broadcast, starts, axes)


def _axis_and_step(stride: int, units: tuple[int, ...]) -> tuple[int, int]:
    """No step along an axis is as long as one along the axis before it."""
    for axis, unit in enumerate(units):
        if unit <= stride:
            return axis, stride // unit
    return 0, 0
