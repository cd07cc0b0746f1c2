"""A value for every element of a frame, stored as a tree of boxes.

The tree cuts the first axis into parts, each part along the second axis, and so on. A leaf is the
value of one box. Dependencies, coherence and the record of unwritten data all keep their state in
such a map.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from startile.runtime.data.boxes import Box

T = TypeVar("T")


@dataclass(slots=True)
class _Cut:
    """An axis cut into parts, each a value or a cut of the next axis. Part i runs from `starts[i]`
    to `starts[i + 1]`."""

    starts: list[int]
    parts: list[Any]

    def crossed_by(self, low: int, high: int) -> range:
        """The indices of the parts that meet the range from `low` to `high`."""
        return range(bisect_right(self.starts, low) - 1, bisect_left(self.starts, high))


def _same(value: T) -> T:
    return value


class BoxMap(Generic[T]):
    """Immutable values are changed with `update`. Mutable ones are changed in place, once `cut` has
    given them boxes of their own."""

    __slots__ = ("_tree", "frame")

    def __init__(self, frame: tuple[int, ...], value: T) -> None:
        self.frame = frame
        self._tree: Any = value

    @property
    def only_value(self) -> T | None:
        """The value of every element, or None if the frame is cut into several boxes."""
        return None if type(self._tree) is _Cut else self._tree

    def items(self, box: Box) -> list[tuple[Box, T]]:
        """Disjoint boxes that cover `box`, each with its value."""
        found: list[tuple[Box, T]] = []
        _collect(self._tree, (), box, found)
        return found

    def update(self, box: Box, change: Callable[[T], T]) -> None:
        """Replace each value in `box` with `change(value)`, and merge equal neighbours."""
        self._tree = self._updated(self._tree, self._trimmed(box), 0, change)

    def put(self, box: Box, value: T) -> None:
        """Give all of `box` one value."""
        self.update(box, lambda _: value)

    def merge(self, box: Box) -> None:
        """Merge the equal neighbours in a box that has been `cut`."""
        self.update(box, _same)

    def cut(self, box: Box, copy: Callable[[T], T], most: float) -> list[T] | None:
        """Cut the map along the edges of `box`, and return the values inside it. Where a leaf is
        cut in two, one half gets `copy(value)`. Gives up early, and returns None, if there are
        more than `most` values."""
        found: list[T] = []
        box = self._trimmed(box)
        if box and type(self._tree) is not _Cut:
            self._tree = _Cut([0], [self._tree])
        return found if self._gather(self._tree, box, 0, copy, most, found) else None

    def most_cut_axis(self, box: Box) -> int:
        """The axis along which `box` crosses the most parts, judged from the box's first corner."""
        node, counts = self._tree, [0] * len(box)
        for axis, ends in enumerate(box):
            if type(node) is _Cut:
                crossed = node.crossed_by(*ends)
                node, counts[axis] = node.parts[crossed[0]], len(crossed)
        return counts.index(max(counts))

    def _trimmed(self, box: Box) -> Box:
        """The box without its trailing whole axes, which need no cut."""
        while box and box[-1] == (0, self.frame[len(box) - 1]):
            box = box[:-1]
        return box

    def _fit(self, cut: _Cut, box: Box, axis: int, copy: Callable[[T], T]) -> range:
        """Split `cut` at the box's edges, and return the indices of the parts between them."""
        if axis >= len(box):
            return range(len(cut.parts))
        low, high = box[axis]
        first = _split(cut, low, copy)
        return range(first, len(cut.parts) if high == self.frame[axis] else _split(cut, high, copy))

    def _gather(
        self, node: Any, box: Box, axis: int, copy: Callable[[T], T], most: float, found: list[T]
    ) -> bool:
        if type(node) is not _Cut:
            found.append(node)
            return len(found) <= most
        parts, inside = node.parts, self._fit(node, box, axis, copy)
        if len(inside) > most:
            return False
        for i in inside:
            if axis + 1 < len(box) and type(parts[i]) is not _Cut:
                parts[i] = _Cut([0], [parts[i]])
            if not self._gather(parts[i], box, axis + 1, copy, most, found):
                return False
        return True

    def _updated(self, node: Any, box: Box, axis: int, change: Callable[[T], T]) -> Any:
        if type(node) is not _Cut:
            if axis >= len(box):
                return change(node)
            node = _Cut([0], [node])
        starts, parts, inside = node.starts, node.parts, self._fit(node, box, axis, _same)
        for i in inside:
            parts[i] = self._updated(parts[i], box, axis + 1, change)
        for i in range(min(inside.stop, len(parts) - 1), max(inside.start - 1, 0), -1):
            if parts[i] == parts[i - 1]:
                del starts[i], parts[i]
        return parts[0] if len(parts) == 1 and type(parts[0]) is not _Cut else node


def _collect(node: Any, outer: Box, inner: Box, found: list[tuple[Box, Any]]) -> None:
    if type(node) is not _Cut:
        found.append((outer + inner, node))
        return
    low, high = inner[0]
    crossed = node.crossed_by(low, high)
    edges = [low, *node.starts[crossed.start + 1 : crossed.stop], high]
    for i, part in enumerate(node.parts[crossed.start : crossed.stop]):
        _collect(part, (*outer, (edges[i], edges[i + 1])), inner[1:], found)


def _split(cut: _Cut, at: int, copy: Callable[[Any], Any]) -> int:
    """The index of the part that starts at `at`, made if there is none."""
    i = bisect_right(cut.starts, at)
    if cut.starts[i - 1] == at:
        return i - 1
    # With no call between the two insertions, Ctrl-C cannot fall there.
    cut.starts[i:i], cut.parts[i:i] = [at], [_clone(cut.parts[i - 1], copy)]
    return i


def _clone(node: Any, copy: Callable[[Any], Any]) -> Any:
    if type(node) is not _Cut:
        return copy(node)
    return _Cut(node.starts.copy(), [_clone(part, copy) for part in node.parts])
