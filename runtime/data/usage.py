"""Who last wrote, and who has read since, each region of a root: the source of all dependencies.

The root is cut into *cells* along the edges of the views that tasks have used. A view counts as its
bounding box, so partitions of any shapes coexist without false dependencies. A box that is larger
than its view can only order tasks more strictly than they need.

Consecutive `commute` uses of a cell form a *round*. They wait for what came before the round, not
for each other, and share a `Turn`.

Where many tasks would each wait for the same many, they wait for one *join* instead, so that n
tasks never have n * n edges between them:

- When a cell with many readers is cut, its halves inherit one join of those readers.
- A read that crosses many cells goes through a few `Span`s, which later reads share.
"""

import math
from collections.abc import Container, Sequence
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Protocol

from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box, best_frame, bounding_box
from startile.runtime.data.boxmap import BoxMap
from startile.runtime.data.cells import Cell, Span, Turn
from startile.runtime.data.layout import Layout

if TYPE_CHECKING:
    from startile.runtime.data.root import View

HISTORY = 1 << 18
"""Finished tasks stay on record, so that the trace can name them as dependencies, until a root
has this many cells and uses. Then they are forgotten, and equal cells are merged."""

_SPAN_TASKS = 4
"""A span's list of tasks is replaced by a join when it is longer than this."""


class Jobs(Protocol):
    """What `Usage` needs of the task graph."""

    many: float
    """More cells or tasks than this are many. Infinite in a graph that wants no joins for them."""

    @property
    def unfinished(self) -> Container[int]: ...

    def join(self, ids: Sequence[int]) -> int:
        """The id of a job that ends once all of these have."""


class Usage:
    """The methods take the id of the task that is being added, and append the ids of the jobs that
    must come before it to `waits_for`. That list may then repeat ids, and hold the task's own."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._frame_is_fixed = shape, False
        self._cells = BoxMap(shape, Cell(None, []))
        self._spans: dict[Box, Span] = {}
        self._entries, self._limit = 0, HISTORY
        self._version = 0
        """Counts the cuts and merges of cells."""
        self._last_merge = 0
        self._early_readers: list[int] | None = []
        self._early_layouts: list[Layout] = []
        """Until its first write, a root's reads wait for nothing. They are only listed, so that a
        plain input is never cut at all."""

    def fix_frame(self, layout: Layout) -> tuple[int, ...]:
        """Choose for good the frame that suits this view. Call it before any use is added."""
        self._cells.frame, self._frame_is_fixed = best_frame(layout, self._shape), True
        return self._cells.frame

    def add(self, view: "View", task: int, writes: bool, waits_for: list[int], jobs: Jobs) -> None:
        """Record that `task` reads or writes `view`."""
        if self._entries > self._limit:
            self._forget_finished(jobs.unfinished)
        if self._early_readers is not None:
            if not writes:
                self._early_readers.append(task)
                self._early_layouts.append(view.layout)
                self._entries += 1
                return
            self._place_early_readers(task, jobs)

        if view.cells_version != self._version:
            self._refresh(view, math.inf if writes else jobs.many, task, jobs)
        cells = view.cells
        if not writes:
            if cells is None or len(cells) > jobs.many:
                self._read_box(self._box(view.layout), task, waits_for, task, jobs)
            else:
                self._read_cells(cells, task, waits_for, jobs)
            return

        assert cells is not None
        for cell in cells:
            if cell.commuters is not None:
                self._close_round(cell, jobs)
            if cell.spans:
                self._write_spans(cell, task, waits_for, jobs)
            if cell.writer is not None:
                waits_for.append(cell.writer)
            cell.writer = task
            if cell.readers:
                waits_for += cell.readers
                self._entries -= len(cell.readers)
                cell.readers = []
        if len(cells) > 1:
            self._entries += len(cells)  # Counting these brings on the merging of equal cells.
            # With far fewer tasks than cells, the cuts are left over from views no longer in use.
            if len(cells) > jobs.many and len(cells) > 2 * len({*waits_for}):
                self._merge(view)

    def add_commuting(
        self, view: "View", task: int, waits_for: list[int], jobs: Jobs
    ) -> list[Turn]:
        """Record a `commute` use, after the task's other uses. Returns the turns that it needs."""
        if self._entries > self._limit:
            self._forget_finished(jobs.unfinished)
        if self._early_readers is not None:
            self._place_early_readers(task, jobs)
        self._refresh(view, math.inf, task, jobs)
        assert view.cells is not None
        if len(view.cells) > jobs.many:
            return self._open_wide_round(view, task, waits_for, jobs)
        turns = []
        for cell in view.cells:
            if cell.spans:
                self._write_spans(cell, task, waits_for, jobs)
            if cell.writer == task or task in cell.readers[-1:]:  # Its other use fixes its place.
                waits_for += cell.readers
                self._entries -= len(cell.readers)
                cell.writer, cell.readers = task, []
                continue
            if cell.commuters is None or cell.turn is None:
                if cell.readers:
                    self._entries -= len(cell.readers)
                    cell.writer, cell.readers = jobs.join(cell.readers), []
                cell.commuters, cell.turn = [], Turn()
            if cell.writer is not None:
                waits_for.append(cell.writer)
            cell.commuters.append(task)
            turns.append(cell.turn)
            self._entries += 1
        return turns

    def add_aliasing(self, task: int, writes: bool, waits_for: list[int], jobs: Jobs) -> None:
        """Order `task`, which uses another root in the same memory, after all conflicting uses of
        this root. Which elements the two roots share is not worked out."""
        if self._early_readers is not None:
            if not writes:
                return
            self._place_early_readers(task, jobs)
        cells = self._cut(boxes.whole(self._cells.frame), task, jobs)
        writers = [cell.writer for cell in cells if cell.writer is not None]
        writers += [commuter for cell in cells for commuter in cell.commuters or ()]
        readers = self._readers(cells) if writes else []
        if len(cells) + len(writers) + len(readers) > jobs.many and task not in writers:
            writers, readers = self._collapse(cells, writers, task, jobs)
        waits_for += writers + readers if writes else writers

    # Cells

    def _box(self, layout: Layout) -> Box:
        if not self._frame_is_fixed and self._cells.only_value is not None:
            self._cells.frame = best_frame(layout, self._shape)
        return bounding_box(layout, self._cells.frame)

    def _refresh(self, view: "View", most: float, task: int, jobs: Jobs) -> None:
        """Update the cells that `view` has cached. If there are over `most`, it may cache None."""
        outdated = view.cells_version < self._last_merge
        if not outdated:
            for cell in view.cells or ():
                outdated |= cell.last_cut > view.cells_version
        if outdated and 0 not in view.layout.shape:
            copy = partial(self._copy_cell, task, jobs)
            view.cells = self._cells.cut(self._box(view.layout), copy, most)
        view.cells_version = -1 if view.cells is None else self._version

    def _cut(self, box: Box, task: int, jobs: Jobs) -> list[Cell]:
        """All the cells that make up `box`."""
        return self._cells.cut(box, partial(self._copy_cell, task, jobs), math.inf) or []

    def _copy_cell(self, task: int, jobs: Jobs, cell: Cell) -> Cell:
        """The other half of a cell that is being cut."""
        if len(cell.readers) > jobs.many:
            self._shorten(cell.readers, task, jobs)
        commuters = cell.commuters
        if commuters is not None:
            if len(commuters) > jobs.many:
                self._shorten(commuters, task, jobs)
            commuters = commuters.copy()
        self._entries += 1 + len(cell.readers) + len(commuters or ())
        self._version = cell.last_cut = self._version + 1
        return Cell(cell.writer, cell.readers.copy(), commuters, cell.turn, cell.spans)

    def _shorten(self, ids: list[int], task: int, jobs: Jobs) -> None:
        """Replace `ids` by their join. The task that is being added is left out of the join and
        stays last in the list, since it may yet have to wait for the join."""
        if others := [id for id in ids if id != task]:
            self._entries -= len(others) - 1
            ids[:] = [jobs.join(others), task] if len(others) < len(ids) else [jobs.join(others)]

    def _read_cells(
        self, cells: Sequence[Cell], reader: int, waits_for: list[int], jobs: Jobs
    ) -> None:
        for cell in cells:
            if cell.commuters is not None:
                self._close_round(cell, jobs)
            if cell.writer is not None:
                waits_for.append(cell.writer)
            cell.readers.append(reader)
            self._entries += 1

    def _merge(self, view: "View") -> None:
        self._cells.merge(self._box(view.layout))
        self._version = self._last_merge = self._version + 1

    def _open_wide_round(
        self, view: "View", task: int, waits_for: list[int], jobs: Jobs
    ) -> list[Turn]:
        """Start one new round on all of a view's many cells, so that they merge. The whole round
        waits for every earlier use of any of them."""
        earlier: list[int] = []
        self.add(view, task, True, earlier, jobs)
        if task in earlier:  # Its other use fixes its place.
            waits_for += earlier
            return []
        writer, turn = jobs.join(earlier) if earlier else None, Turn()
        for cell in self._cut(self._box(view.layout), task, jobs):
            cell.writer, cell.commuters, cell.turn = writer, [task], turn
        self._merge(view)
        waits_for += () if writer is None else (writer,)
        return [turn]

    def _close_round(self, cell: Cell, jobs: Jobs) -> None:
        if cell.commuters:
            self._entries -= len(cell.commuters)
            cell.writer = jobs.join(cell.commuters)
        cell.commuters = cell.turn = None

    def _readers(self, cells: list[Cell]) -> list[int]:
        """The readers of these cells, and of every span."""
        lists = [cell.readers for cell in cells] + [span.readers for span in self._spans.values()]
        return [reader for readers in lists for reader in readers]

    def _collapse(
        self, cells: list[Cell], writers: list[int], task: int, jobs: Jobs
    ) -> tuple[list[int], list[int]]:
        """Replace all the cells by one, so that the next task on an alias need not visit them.
        Returns the few ids that now stand for the root's writers, and those for its readers."""
        readers = self._readers(cells)
        self._shorten(writers, task, jobs)
        self._shorten(readers, task, jobs)
        frame, span = self._cells.frame, Span(writers, readers)
        self._cells = BoxMap(frame, Cell(writers[0] if writers else None, [], spans=(span,)))
        self._spans, self._entries = {boxes.whole(frame): span}, 0
        self._version = self._last_merge = self._version + 1
        return writers, readers

    # Spans

    def _read_box(self, box: Box, reader: int, waits_for: list[int], task: int, jobs: Jobs) -> None:
        """Record that `reader` reads `box`. A box of many cells is split into aligned blocks, so
        that boxes which overlap, such as the prefixes of a growing cache, share their spans."""
        if (span := self._spans.get(box)) is None:
            cells = self._cells.cut(box, partial(self._copy_cell, task, jobs), jobs.many)
            if cells is not None:
                self._read_cells(cells, reader, waits_for, jobs)
                return
            if halves := boxes.aligned_halves(
                box, self._cells.most_cut_axis(box), self._cells.frame
            ):
                for half in halves:
                    self._read_box(half, reader, waits_for, task, jobs)
                return
            span = self._spans[box] = self._new_span(self._cut(box, task, jobs), jobs)
        if len(span.writers) > _SPAN_TASKS:
            self._shorten(span.writers, task, jobs)
        waits_for += span.writers
        span.readers.append(reader)
        self._entries += 1

    def _new_span(self, cells: list[Cell], jobs: Jobs) -> Span:
        span = Span([], [])
        for cell in cells:
            self._close_round(cell, jobs)
            cell.spans += (span,)
            if cell.writer is not None:
                span.writers.append(cell.writer)
        self._entries += len(span.writers)
        return span

    def _write_spans(self, cell: Cell, task: int, waits_for: list[int], jobs: Jobs) -> None:
        """Record a write to `cell` in the spans that contain it."""
        for span in cell.spans:
            if len(span.readers) > _SPAN_TASKS:
                self._shorten(span.readers, task, jobs)
            waits_for += span.readers
            span.writers.append(task)
        self._entries += len(cell.spans)

    # History

    def _place_early_readers(self, task: int, jobs: Jobs) -> None:
        readers, layouts = self._early_readers or [], self._early_layouts
        self._early_readers, self._early_layouts, self._entries = None, [], 0
        for reader, layout in zip(readers, layouts, strict=True):
            if self._entries > self._limit:
                self._forget_finished(jobs.unfinished)
            if layout.size:
                self._read_box(self._box(layout), reader, [], task, jobs)

    def _forget_finished(self, unfinished: Container[int]) -> None:
        def among(ids: list[int]) -> list[int]:
            return [id for id in ids if id in unfinished]

        def forget(cell: Cell) -> Cell:
            writer = cell.writer if cell.writer in unfinished else None
            commuters = among(cell.commuters or []) or None
            spans = tuple([span for span in cell.spans if span.readers])
            return Cell(
                writer, among(cell.readers), commuters, cell.turn if commuters else None, spans
            )

        if self._early_readers is not None:
            kept = [task in unfinished for task in self._early_readers]
            self._early_readers = [*compress(self._early_readers, kept)]
            self._early_layouts = [*compress(self._early_layouts, kept)]
            self._entries = len(self._early_readers)
        else:
            for span in self._spans.values():
                span.writers, span.readers = among(span.writers), among(span.readers)
            self._spans = {box: span for box, span in self._spans.items() if span.readers}
            whole = boxes.whole(self._cells.frame)
            self._cells.update(whole, forget)
            self._entries = sum([len(s.writers) + len(s.readers) for s in self._spans.values()])
            for _, cell in self._cells.items(whole):
                self._entries += 1 + len(cell.readers) + len(cell.commuters or ())
            self._version = self._last_merge = self._version + 1
        self._limit = max(HISTORY, 2 * self._entries)
