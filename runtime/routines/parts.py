"""The views that a routine's tasks take, in a form that suits any array of the right shape.

A routine's data lies in numbered slots: first the caller's arrays, and then its temporaries.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View

_ALL = slice(None)


class Part(NamedTuple):
    slot: int
    where: tuple[int, tuple[int, ...], tuple[int, ...], Any]
    """Its `Region`, less the root."""
    key: tuple[slice | None, ...] | None
    order: tuple[int, ...] | None
    """It is `array[key].transpose(order)`, whatever the array's strides. A temporary has no key,
    and a view whose axes are in order has no order."""

    @classmethod
    def of(cls, slot: int, view: View) -> "Part":
        """Of a view that was made by slicing forwards, adding axes and transposing."""
        root, (offset, shape, strides) = view.root, view.layout
        if root.owned:
            return cls(slot, view.region[1:], None, None)
        if view.layout == Layout.whole(root.shape):
            return cls(slot, view.region[1:], (), None)
        units, added = Layout.whole(root.shape).strides, len(shape) - len(root.shape)
        starts = [offset // unit % n for unit, n in zip(units, root.shape, strict=True)]
        spans = [range(start, start + 1) for start in starts]
        sources: dict[int, int] = {}
        for axis, (n, stride) in enumerate(zip(shape, strides, strict=True)):
            if n > 1:  # No step along an axis is as long as one along the axis before it.
                a = next(a for a, unit in enumerate(units) if unit <= stride and root.shape[a] > 1)
                spans[a] = range(starts[a], root.shape[a], stride // units[a])[:n]
                sources[axis] = added + a
        in_order = range(len(shape))
        spare = (axis for axis in in_order if axis not in sources.values())
        order = tuple([sources[axis] if axis in sources else next(spare) for axis in in_order])
        key = [*[None] * added, *map(_slice, spans, root.shape)]
        while key and key[-1] is _ALL:  # NumPy takes its time over each.
            key.pop()
        return cls(slot, view.region[1:], (*key,), None if order == (*in_order,) else order)

    def stretched(self, axis: int, length: int, old_room: int, room: int) -> "Part":
        """Of a view that starts an axis and takes two or more in a row: the same with `length`, of
        an array that has `room` on that axis in place of `old_room`."""
        slot, (offset, shape, strides, repeats), key, order = self
        unit = strides[axis]
        outer, inner = divmod(offset, unit * old_room)
        shape = (*shape[:axis], length, *shape[axis + 1 :])
        strides = tuple([step // old_room * room if step > unit else step for step in strides])
        indices = [*(key or ()), *[_ALL] * len(shape)][: len(shape)]
        indices[order[axis] if order else axis] = slice(length)
        return Part(
            slot, (outer * unit * room + inner, shape, strides, repeats), (*indices,), order
        )


def bind(parts: Sequence[Part], data: Sequence[Any]) -> list[np.ndarray]:
    """Array objects of our own, which the caller cannot reshape under a running task."""
    return [
        _of_temporary(data[slot], where)
        if key is None
        else (data[slot][key] if order is None else data[slot][key].transpose(order))
        for slot, where, key, order in parts
    ]


def _of_temporary(root: Root, where: tuple[Any, ...]) -> np.ndarray:
    return Layout(*where[:3]).of(root.buffer(), root.dtype)


def _slice(span: range, length: int) -> slice:
    return _ALL if len(span) == length else slice(span.start, span.stop, span.step)
