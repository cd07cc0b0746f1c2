"""Who last wrote, and who has read since, each region of a root: the source of all dependencies.

The root is cut into *cells* along the edges of the views that tasks have used, one axis inside the
other. A view counts as its bounding box. That is exact for slices, so partitions of any shapes
coexist without false dependencies. For a stepped or reshaped view the box may be larger than the
view, which can only order tasks more strictly than they need.
"""

import functools
import math
from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import TYPE_CHECKING

from startile.runtime.data.layout import Layout

if TYPE_CHECKING:
    from startile.runtime.data.root import View

HISTORY = 1 << 18
"""Finished tasks stay on record, so that the trace can name them as dependencies, until a root
has this many cells and readers. Then they are forgotten, and equal cells are joined."""

Box = tuple[tuple[int, int], ...]
"""A range on each leading axis. The axes left out are whole."""


@dataclass(slots=True)
class Cell:
    writer: int | None
    readers: list[int]


@dataclass(slots=True)
class _Cut:
    """An axis cut into parts. Part i runs from starts[i] to starts[i + 1]."""

    starts: list[int]
    parts: list["Cell | _Cut"]


class Usage:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = self._frame = shape
        self._tree: Cell | _Cut = Cell(None, [])
        self._entries, self._limit = 0, HISTORY
        self._version = 0
        """Changes whenever cells are cut or joined, which outdates those cached in views."""
        self._early_readers: list[int] | None = []
        self._early_layouts: list[Layout] = []
        """Until its first write, a root's reads wait for nothing. They are only listed, so that a
        plain input is never cut at all."""

    def add(
        self,
        view: "View",
        task: int,
        writes: bool,
        waits_for: list[int],
        unfinished: Container[int],
    ) -> None:
        """Record a use, and append the tasks that must come before it to `waits_for`."""
        if self._entries > self._limit:
            self._forget_finished(unfinished)
        if self._early_readers is not None:
            if not writes:
                self._early_readers.append(task)
                self._early_layouts.append(view.layout)
                self._entries += 1
                return
            self._place_early_readers(unfinished)

        if view.cells_version != self._version:
            view.cells = self._cells(view.layout)
            view.cells_version = self._version
        if writes and len(view.cells) > 1:  # Counting these brings on the joining of equal cells.
            self._entries += len(view.cells)
        for cell in view.cells:
            if cell.writer is not None:
                waits_for.append(cell.writer)
            if not writes:
                cell.readers.append(task)
                self._entries += 1
                continue
            cell.writer = task
            if cell.readers:
                waits_for += cell.readers
                self._entries -= len(cell.readers)
                cell.readers = []

    def everyone(self, readers_too: bool) -> list[int]:
        """The last writers of every region, and perhaps the readers since."""
        cells: list[Cell] = []
        self._collect(self._tree, (), 0, cells)
        tasks = [cell.writer for cell in cells if cell.writer is not None]
        if readers_too:
            tasks += self._early_readers or [task for cell in cells for task in cell.readers]
        return tasks

    def _cells(self, layout: Layout) -> list[Cell]:
        """The cells that make up the box around `layout`, cut to fit if need be."""
        if 0 in layout.shape:
            return []
        if type(self._tree) is Cell:
            self._frame = _best_frame(layout, self._shape)
        found: list[Cell] = []
        self._tree = self._collect(self._tree, _bounding_box(layout, self._frame), 0, found)
        return found

    def _place_early_readers(self, unfinished: Container[int]) -> None:
        readers, layouts = self._early_readers or [], self._early_layouts
        self._early_readers, self._early_layouts, self._entries = None, [], 0
        for task, layout in zip(readers, layouts, strict=True):
            if self._entries > self._limit:
                self._forget_finished(unfinished)
            for cell in self._cells(layout):
                cell.readers.append(task)
                self._entries += 1

    def _forget_finished(self, unfinished: Container[int]) -> None:
        if self._early_readers is not None:
            kept = [task in unfinished for task in self._early_readers]
            self._early_readers = [*compress(self._early_readers, kept)]
            self._early_layouts = [*compress(self._early_layouts, kept)]
            self._entries = len(self._early_readers)
        else:
            self._entries = 0
            self._tree = self._forget(self._tree, unfinished)
            self._version += 1
        self._limit = max(HISTORY, 2 * self._entries)

    def _collect(self, node: Cell | _Cut, box: Box, axis: int, found: list[Cell]) -> Cell | _Cut:
        if axis >= len(box):
            if isinstance(node, Cell):
                found.append(node)
            else:
                for part in node.parts:
                    self._collect(part, box, axis, found)
            return node
        if isinstance(node, Cell):
            node = _Cut([0], [node])
        low, high = box[axis]
        first = self._cut(node, low)
        last = len(node.parts) if high == self._frame[axis] else self._cut(node, high)
        for i in range(first, last):
            node.parts[i] = self._collect(node.parts[i], box, axis + 1, found)
        return node

    def _cut(self, node: _Cut, at: int) -> int:
        """The index of the part that starts at `at`, made if there is none."""
        i = bisect_right(node.starts, at)
        if node.starts[i - 1] == at:
            return i - 1
        node.starts.insert(i, at)
        node.parts.insert(i, self._clone(node.parts[i - 1]))
        self._version += 1
        return i

    def _clone(self, node: Cell | _Cut) -> Cell | _Cut:
        if isinstance(node, _Cut):
            return _Cut(node.starts.copy(), [self._clone(part) for part in node.parts])
        self._entries += 1 + len(node.readers)
        return Cell(node.writer, node.readers.copy())

    def _forget(self, node: Cell | _Cut, unfinished: Container[int]) -> Cell | _Cut:
        if isinstance(node, Cell):
            readers = [task for task in node.readers if task in unfinished]
            self._entries += 1 + len(readers)
            return Cell(node.writer if node.writer in unfinished else None, readers)
        joined = _Cut([], [])
        for start, old in zip(node.starts, node.parts, strict=True):
            before = self._entries
            part = self._forget(old, unfinished)
            if joined.parts and joined.parts[-1] == part:
                self._entries = before
            else:
                joined.starts.append(start)
                joined.parts.append(part)
        only, *others = joined.parts
        return only if isinstance(only, Cell) and not others else joined


@functools.lru_cache(maxsize=4096)
def _best_frame(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which to regard a root that is not cut yet: its own, unless splitting some
    axes makes a box of this view."""
    box = _bounding_box(layout, shape)
    if math.prod([high - low for low, high in box]) * math.prod(shape[len(box) :]) == layout.size:
        return shape
    whole = Layout.whole(shape)
    steps = [abs(s) for s, length in zip(layout.strides, layout.shape, strict=True) if length > 1]
    places = sorted({whole.size, *whole.strides, *steps}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(places)):
        return shape
    return tuple(outer // inner for outer, inner in pairwise(places))


@functools.lru_cache(maxsize=4096)
def _bounding_box(layout: Layout, frame: tuple[int, ...]) -> Box:
    """Write the view's first element, and the reach of each of its axes, as digits in `frame`."""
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
    box.reverse()
    while box and box[-1] == (0, frame[len(box) - 1]):
        box.pop()
    return tuple(box)
