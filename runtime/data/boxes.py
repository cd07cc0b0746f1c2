"""Boxes: the unit in which dependencies are found and data is moved.

A root is regarded in a *frame*: its own shape, or that shape with some axes split. A view counts as
its bounding box in the frame. That is exact for slices. For a stepped or reshaped view the box may
be larger than the view.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from startile.runtime.data.layout import Layout

Box = tuple[tuple[int, int], ...]
"""A range on each axis of a frame."""


def whole(frame: tuple[int, ...]) -> Box:
    return tuple([(0, length) for length in frame])


def lengths(box: Box) -> tuple[int, ...]:
    return tuple([high - low for low, high in box])


def volume(box: Box) -> int:
    return math.prod([high - low for low, high in box])


def contains(outer: Box, inner: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def meet(one: Box, other: Box) -> bool:
    return all(a < d and c < b for (a, b), (c, d) in zip(one, other, strict=True))


def hull(one: Box, other: Box) -> Box:
    return tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(one, other, strict=True)])


def aligned_halves(box: Box, axis: int, frame: tuple[int, ...]) -> tuple[Box, Box] | None:
    """The box split on `axis` at the multiple of the largest power of two. None if its range there
    is already an aligned block: some [k * 2**p, (k + 1) * 2**p), less what is past the frame."""
    low, high = box[axis]
    size = 1 << (low ^ (high - 1)).bit_length()
    start = low & -size
    if (low, high) == (start, min(start + size, frame[axis])):
        return None
    before, middle, after = box[:axis], start + size // 2, box[axis + 1 :]
    return (*before, (low, middle), *after), (*before, (middle, high), *after)


def entangled(boxes: Sequence[Box], written: Sequence[bool]) -> list[tuple[Box, list[int]]]:
    """Groups of boxes that must lie in one array, since they overlap and one is written: for each
    its hull, and the places of its members."""
    groups = [[i] for i in range(len(boxes))]
    for i, j in _overlapping(boxes) if any(written) else ():
        if (written[i] or written[j]) and groups[i] is not groups[j]:
            smaller, larger = sorted((groups[i], groups[j]), key=len)
            larger += smaller
            for member in smaller:
                groups[member] = larger
    distinct = [group for i, group in enumerate(groups) if group[0] == i]
    return [(functools.reduce(hull, [boxes[i] for i in group]), group) for group in distinct]


def _overlapping(boxes: Sequence[Box]) -> Iterator[tuple[int, int]]:
    """The indices of each pair of boxes that meet, by a sweep along the axis where they vary
    most."""
    by_axis = zip(*boxes, strict=True)
    spans = max(by_axis, key=lambda found: len({*found}), default=((0, 1),) * len(boxes))
    begun: list[int] = []
    for i in sorted(range(len(boxes)), key=spans.__getitem__):
        begun = [j for j in begun if spans[j][1] > spans[i][0]]
        yield from ((j, i) for j in begun if meet(boxes[j], boxes[i]))
        begun.append(i)


def digits(number: int, frame: tuple[int, ...]) -> list[int]:
    """The index in `frame` of the element with this number."""
    found = []
    for length in reversed(frame):
        number, digit = divmod(number, length)
        found.append(digit)
    return found[::-1]


@functools.lru_cache(maxsize=4096)
def best_frame(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The root's own shape, unless splitting some axes makes a box of this view."""
    if volume(bounding_box(layout, shape)) == layout.size:
        return shape
    root = Layout.whole(shape)
    steps = [abs(s) for s, length in zip(layout.strides, layout.shape, strict=True) if length > 1]
    places = sorted({root.size, *root.strides, *steps}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(places)):
        return shape
    return tuple(outer // inner for outer, inner in pairwise(places))


@functools.lru_cache(maxsize=4096)
def bounding_box(layout: Layout, frame: tuple[int, ...]) -> Box:
    """The box around a view. The view's first element, and the reach of each of its axes, are
    written as digits in `frame`. An axis whose digit carries is taken whole."""
    first, shape, strides = layout
    reach = [0] * len(frame)
    for length, stride in zip(shape, strides, strict=True):
        if length > 1:
            if stride < 0:
                first, stride = first + (length - 1) * stride, -stride
            axis = -1
            while stride:
                stride, digit = divmod(stride, frame[axis])
                reach[axis] += (length - 1) * digit
                axis -= 1
    box, carry = [], 0
    for length, distance in zip(reversed(frame), reversed(reach), strict=True):
        first, low = divmod(first, length)
        carry, high = divmod(low + distance + carry, length)
        box.append((0, length) if carry else (low, high + 1))
    return tuple(box[::-1])
