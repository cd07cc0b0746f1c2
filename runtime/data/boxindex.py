"""Finding, among many objects that each have a box, those whose boxes meet a given one.

The boxes may overlap, which a `BoxMap` could only express by cutting them all into pieces. They
are kept in bounding volume hierarchies. A hierarchy cannot grow, so there are several, and those of
like sizes are rebuilt as one, as the digits of a binary counter carry.
"""

import functools
import weakref
from typing import Generic, NamedTuple, TypeVar

from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box

T = TypeVar("T")
Entry = tuple[Box, weakref.ref[T]]

_LEAF_ENTRIES = 4


class _Node(NamedTuple, Generic[T]):
    hull: Box
    entries: list[Entry[T]]
    """Everything below the node."""
    children: tuple["_Node[T]", ...]


class BoxIndex(Generic[T]):
    """It refers to its objects weakly. One thread at a time may use it."""

    def __init__(self) -> None:
        self._trees: list[_Node[T]] = []
        """Largest first."""
        self._recent: list[Entry[T]] = []

    def add(self, box: Box, item: T) -> None:
        self._recent.append((box, weakref.ref(item)))
        if len(self._recent) >= 2 * _LEAF_ENTRIES:
            trees, entries = self._trees.copy(), self._recent
            while trees and len(trees[-1].entries) <= len(entries):
                entries = trees.pop().entries + entries
            if alive := [entry for entry in entries if entry[1]() is not None]:
                trees.append(_build(alive))
            self._trees, self._recent = trees, []

    def meeting(self, box: Box) -> list[T]:
        """The live objects whose boxes have an element in common with `box`."""
        entries, nodes = self._recent.copy(), self._trees.copy()
        while nodes:
            node = nodes.pop()
            if boxes.meet(node.hull, box):
                nodes += node.children
                entries += () if node.children else node.entries
        items = [reference() for other, reference in entries if boxes.meet(other, box)]
        return [item for item in items if item is not None]


def _build(entries: list[Entry[T]]) -> _Node[T]:
    if len(entries) <= _LEAF_ENTRIES:
        return _Node(functools.reduce(boxes.hull, [box for box, _ in entries]), entries, ())
    by_axis = [*zip(*[box for box, _ in entries], strict=True)]
    ranges = max(by_axis, key=lambda found: len({*found}), default=[(0, 1)] * len(entries))
    ordered = [entries[i] for i in sorted(range(len(entries)), key=ranges.__getitem__)]
    one, other = _build(ordered[: len(ordered) // 2]), _build(ordered[len(ordered) // 2 :])
    return _Node(boxes.hull(one.hull, other.hull), entries, (one, other))
