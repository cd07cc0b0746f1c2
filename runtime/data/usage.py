"""Who last wrote, and who has read since, each region of a root: the source of all dependencies.

The root is cut into *cells* along the edges of the views that tasks have used, one axis inside the
other. A view counts as its bounding box, so partitions of any shapes coexist without false
dependencies. A box that is larger than its view can only order tasks more strictly than they need.

Consecutive `commute` uses of a cell form a *round*. They wait for what came before it, not for each
other, and share a `Turn`. Where many tasks would wait for many, they wait for one *join* instead.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING

from startile.runtime.data.boxes import Box, best_frame, bounding_box
from startile.runtime.data.layout import Layout

if TYPE_CHECKING:
    from startile.runtime.data.root import View
    from startile.runtime.tasks.dependencies import Graph
    from startile.runtime.tasks.job import Job

HISTORY = 1 << 18
"""Finished tasks stay on record, so that the trace can name them as dependencies, until a root
has this many cells and readers. Then they are forgotten, and equal cells are joined."""


@dataclass(slots=True, eq=False)
class Turn:
    """What the tasks of a round hold, one at a time."""

    holder: "Job | None" = None
    waiting: deque["Job"] = field(default_factory=deque)


@dataclass(slots=True)
class Cell:
    writer: int | None
    readers: list[int]
    commuters: list[int] | None = None
    """The open round. While there is one, there are no readers."""
    turn: Turn | None = None
    last_cut: int = field(default=0, compare=False)
    """The version at which it last lost a part, which outdates the views that had it."""


@dataclass(slots=True)
class _Cut:
    """An axis cut into parts. Part i runs from starts[i] to starts[i + 1]."""

    starts: list[int]
    parts: list["Cell | _Cut"]


class Usage:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = self._frame = shape
        self._frame_is_fixed = False
        self._tree: Cell | _Cut = Cell(None, [])
        self._entries, self._limit = 0, HISTORY
        self._version = 0
        """Counts the cuts and joinings of cells."""
        self._last_joining = 0
        self._early_readers: list[int] | None = []
        self._early_layouts: list[Layout] = []
        """Until its first write, a root's reads wait for nothing. They are only listed, so that a
        plain input is never cut at all."""

    def fix_frame(self, layout: Layout) -> tuple[int, ...]:
        """Choose for good the frame that suits this view. Call it before any use is added."""
        self._frame, self._frame_is_fixed = best_frame(layout, self._shape), True
        return self._frame

    def add(
        self, view: "View", task: int, writes: bool, waits_for: list[int], graph: "Graph"
    ) -> None:
        """Record a use, and append the tasks that must come before it to `waits_for`."""
        if self._entries > self._limit:
            self._forget_finished(graph.unfinished)
        if self._early_readers is not None:
            if not writes:
                self._early_readers.append(task)
                self._early_layouts.append(view.layout)
                self._entries += 1
                return
            self._place_early_readers(graph.unfinished)

        if view.cells_version != self._version:
            self._refresh(view)
        if writes and len(view.cells) > 1:  # Counting these brings on the joining of equal cells.
            self._entries += len(view.cells)
        for cell in view.cells:
            if cell.commuters is not None:
                self._close_round(cell, graph)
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

    def add_commuting(
        self, view: "View", task: int, waits_for: list[int], graph: "Graph"
    ) -> list[Turn]:
        """Like `add`, after the task's other uses. Returns the turns that it needs."""
        if self._entries > self._limit:
            self._forget_finished(graph.unfinished)
        if self._early_readers is not None:
            self._place_early_readers(graph.unfinished)
        turns = []
        self._refresh(view)
        for cell in view.cells:
            if cell.writer == task or task in cell.readers[-1:]:  # Its other use fixes its place.
                waits_for += cell.readers
                self._entries -= len(cell.readers)
                cell.writer, cell.readers = task, []
                continue
            if cell.commuters is None or cell.turn is None:
                if cell.readers:
                    self._entries -= len(cell.readers)
                    cell.writer, cell.readers = graph.join(cell.readers), []
                cell.commuters, cell.turn = [], Turn()
            if cell.writer is not None:
                waits_for.append(cell.writer)
            cell.commuters.append(task)
            turns.append(cell.turn)
            self._entries += 1
        return turns

    def everyone(self, readers_too: bool) -> list[int]:
        """The last writers of every region, and perhaps the readers since."""
        cells: list[Cell] = []
        self._collect(self._tree, (), 0, cells)
        tasks = [cell.writer for cell in cells if cell.writer is not None]
        tasks += [task for cell in cells for task in cell.commuters or ()]
        if readers_too:
            tasks += self._early_readers or [task for cell in cells for task in cell.readers]
        return tasks

    def _refresh(self, view: "View") -> None:
        """Bring up to date the cells that the view has cached."""
        outdated = view.cells_version < self._last_joining
        for cell in view.cells:
            outdated |= cell.last_cut > view.cells_version
        if outdated:
            view.cells = self._cells(view.layout)
        view.cells_version = self._version

    def _close_round(self, cell: Cell, graph: "Graph") -> None:
        if cell.commuters:
            self._entries -= len(cell.commuters)
            cell.writer = graph.join(cell.commuters)
        cell.commuters = cell.turn = None

    def _cells(self, layout: Layout) -> list[Cell]:
        """The cells that make up the box around `layout`, cut to fit if need be."""
        if 0 in layout.shape:
            return []
        if type(self._tree) is Cell and not self._frame_is_fixed:
            self._frame = best_frame(layout, self._shape)
        box = bounding_box(layout, self._frame)
        while box and box[-1] == (0, self._frame[len(box) - 1]):  # Whole inner axes need no cut.
            box = box[:-1]
        found: list[Cell] = []
        self._tree = self._collect(self._tree, box, 0, found)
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
            self._version = self._last_joining = self._version + 1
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
        self._version += 1
        node.starts.insert(i, at)
        node.parts.insert(i, self._clone(node.parts[i - 1]))
        return i

    def _clone(self, node: Cell | _Cut) -> Cell | _Cut:
        if isinstance(node, _Cut):
            return _Cut(node.starts.copy(), [self._clone(part) for part in node.parts])
        self._entries += 1 + len(node.readers) + len(node.commuters or ())
        node.last_cut = self._version
        commuters = None if node.commuters is None else node.commuters.copy()
        return Cell(node.writer, node.readers.copy(), commuters, node.turn)

    def _forget(self, node: Cell | _Cut, unfinished: Container[int]) -> Cell | _Cut:
        if isinstance(node, Cell):
            readers = [task for task in node.readers if task in unfinished]
            commuters = [task for task in node.commuters or () if task in unfinished]
            self._entries += 1 + len(readers) + len(commuters)
            writer = node.writer if node.writer in unfinished else None
            return Cell(writer, readers, commuters or None, node.turn if commuters else None)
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
