"""A value for every element of a frame, kept as few boxes of equal values."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from startile.runtime.data.boxes import Box, whole

T = TypeVar("T")


@dataclass(slots=True)
class _Cut:
    """An axis cut into parts, each a value or a cut of the next axis. Neighbours differ."""

    starts: list[int]
    parts: list[Any]


class BoxMap(Generic[T]):
    """Values must be immutable."""

    def __init__(self, frame: tuple[int, ...], value: T) -> None:
        self._frame, self._whole = frame, whole(frame)
        self._tree: Any = value

    def items(self, box: Box) -> list[tuple[Box, T]]:
        """Disjoint boxes that cover `box`, each with its value."""
        found: list[tuple[Box, T]] = []
        _collect(self._tree, (), box, found)
        return found

    def is_all(self, value: T) -> bool:
        return self._tree is value

    def update(self, box: Box, change: Callable[[T], T]) -> None:
        if box == self._whole and type(self._tree) is not _Cut:
            self._tree = change(self._tree)
        else:
            self._tree = self._updated(self._tree, box, 0, change)

    def _updated(self, node: Any, box: Box, axis: int, change: Callable[[T], T]) -> Any:
        if axis == len(box):
            return change(node)
        cut = node if type(node) is _Cut else _Cut([0], [node])
        starts, parts, (low, high) = cut.starts, cut.parts, box[axis]
        first = _split(cut, low)
        last = len(parts) if high == self._frame[axis] else _split(cut, high)
        for i in range(first, last):
            parts[i] = self._updated(parts[i], box, axis + 1, change)
        for i in range(min(last, len(parts) - 1), max(first - 1, 0), -1):
            if parts[i] == parts[i - 1]:
                del starts[i], parts[i]
        return parts[0] if len(parts) == 1 and type(parts[0]) is not _Cut else cut


def _collect(node: Any, outer: Box, inner: Box, found: list[tuple[Box, Any]]) -> None:
    if type(node) is not _Cut:
        found.append((outer + inner, node))
        return
    (low, high), starts = inner[0], node.starts
    first, last = bisect_right(starts, low) - 1, bisect_left(starts, high)
    edges = [low, *starts[first + 1 : last], high]
    for i, part in enumerate(node.parts[first:last]):
        _collect(part, (*outer, (edges[i], edges[i + 1])), inner[1:], found)


def _split(cut: _Cut, at: int) -> int:
    """The index of the part that starts at `at`, made if there is none."""
    i = bisect_right(cut.starts, at)
    if cut.starts[i - 1] == at:
        return i - 1
    # With no call between the two insertions, Ctrl-C cannot fall there.
    cut.starts[i:i], cut.parts[i:i] = [at], [_clone(cut.parts[i - 1])]
    return i


def _clone(node: Any) -> Any:
    return _Cut(node.starts.copy(), [*map(_clone, node.parts)]) if type(node) is _Cut else node
