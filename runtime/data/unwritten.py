"""Which elements of a root from `Runtime.empty` have no value yet, so that none is ever read.

This follows the order of submission: an element has a value once a write to it has been submitted.
If that write then fails, the element is spoiled, which is tracked in `spoilage.py`.

It is exact to the element. Slices are kept as boxes, whatever the root's size. Only a stepped or
reshaped view that is no box brings in a byte for each element.
"""

import copy
import threading
from collections import deque

import numpy as np

from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.boxmap import BoxMap
from startile.runtime.data.layout import Layout

_MOST_KNOWN = 1 << 14
_MOST_POOLS = 512
"""The most views of one root whose complete rows are remembered, such as each layer's keys."""


class Unwritten:
    """The unwritten elements of one root, for any thread to use. Writes are only listed until a
    read needs them, since most data is read through the same views that wrote it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._known: set[Layout] = set()
        """Views that are written throughout. This is only a cache."""
        self._complete_rows: dict[Layout, np.ndarray] = {}
        self._pending: deque[Layout] = deque()
        self._written: _Written | None = None
        self._lock = threading.Lock()
        self.acquired: list[Layout] = []
        """Views in an open `acquire("w")` block. They count as written until it ends."""

    @property
    def is_complete(self) -> bool:
        """Whether every element is known to be written."""
        return self._written is not None and self._written.is_everything

    def write(self, layout: Layout) -> None:
        if layout not in self._known and layout.size:
            self._pending.append(layout)
            self._remember(layout)
            if len(self._pending) >= _MOST_KNOWN:
                with self._lock:
                    self._catch_up()

    def lacks_any_of(self, layout: Layout) -> bool:
        """Whether some element of `layout` has no value, and is in no open `acquire` block."""
        if self._has_all_of(layout):
            return False
        if not self.acquired:
            return True
        trial = self.copy()
        for acquired in trial.acquired:
            trial.write(acquired)
        return not trial._has_all_of(layout)

    def incomplete_rows(self, layout: Layout, rows: np.ndarray) -> np.ndarray:
        """Those of `rows`, on the first axis of `layout`, that are not written throughout. A row is
        looked into only until it is, which keeps this quick for the many pages of a cache."""
        if (is_complete := self._complete_rows.get(layout)) is None:
            if len(self._complete_rows) >= _MOST_POOLS:
                self._complete_rows.clear()
            is_complete = self._complete_rows[layout] = np.zeros(layout.shape[0], bool)
        for row in rows[~is_complete[rows]].tolist():
            is_complete[row] = self._has_all_of(layout.select((row,)))
        incomplete: np.ndarray = rows[~is_complete[rows]]
        return incomplete

    def copy(self) -> "Unwritten":
        other = Unwritten(self._shape)
        with self._lock:
            self._catch_up()
            other._written, other.acquired = copy.deepcopy(self._written), self.acquired.copy()
        return other

    def _has_all_of(self, layout: Layout) -> bool:
        if layout in self._known or not layout.size:
            return True
        with self._lock:
            self._catch_up()
            if self._written is None or not self._written.covers(layout):
                return False
        self._remember(layout)
        return True

    def _remember(self, layout: Layout) -> None:
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._known.add(layout)

    def _catch_up(self) -> None:
        """Apply the listed writes. Each leaves the list only afterwards, so Ctrl-C can lose
        none."""
        while self._pending:
            layout = self._pending[0]
            self._written = self._written or _Written(boxes.best_frame(layout, self._shape))
            self._written.add(layout)
            self._pending.popleft()


class _Written:
    """A set of a root's elements: boxes at first, and a mask once boxes will not do."""

    def __init__(self, frame: tuple[int, ...]) -> None:
        self._frame, self._boxes = frame, BoxMap(frame, False)
        self._mask: np.ndarray | None = None
        self._missing = 0
        """How many elements of the mask are False."""

    @property
    def is_everything(self) -> bool:
        return bool(self._boxes.only_value) if self._mask is None else not self._missing

    def add(self, layout: Layout) -> None:
        box = boxes.bounding_box(layout, self._frame)
        if self._mask is None and boxes.volume(box) == layout.size:
            self._boxes.update(box, lambda _: True)
            return
        elements = self._elements(layout)
        added = elements.size - int(np.count_nonzero(elements))
        elements[...] = True
        self._missing -= added

    def covers(self, layout: Layout) -> bool:
        box = boxes.bounding_box(layout, self._frame)
        if all(is_written for _, is_written in self._boxes.items(box)):
            return True
        if self._mask is None and boxes.volume(box) == layout.size:
            return False
        return bool(self._elements(layout).all())

    def _elements(self, layout: Layout) -> np.ndarray:
        if self._mask is None:
            mask = np.zeros(self._frame, bool)
            written: list[Box] = [
                box for box, x in self._boxes.items(boxes.whole(self._frame)) if x
            ]
            for box in written:
                mask[tuple([slice(*ends) for ends in box])] = True
            self._missing = mask.size - sum(map(boxes.volume, written))
            self._mask = mask.reshape(-1)
        return layout.of(self._mask, self._mask.dtype)
