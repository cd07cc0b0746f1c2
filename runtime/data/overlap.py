"""Finding registrations that share memory. While both are in use, they may only be read.

Registered roots whose address ranges touch form a *neighbourhood*. Exact overlap is costly, so it
is tested only when it matters: for a write, or for a read beside a root that has been written.
The columns or tiles of one array are all neighbours, so a large neighbourhood indexes its roots by
their boxes in the address space, and tests only those whose boxes meet.
"""

import threading
import weakref
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.array_utils import byte_bounds

from startile.runtime.base import forks
from startile.runtime.data.boxes import Box, bounding_box
from startile.runtime.data.boxindex import BoxIndex
from startile.runtime.data.layout import Layout

if TYPE_CHECKING:
    from startile.runtime.data.root import Root

_EFFORT = 100_000
_FEW = 16
"""Up to this many roots are compared one by one."""

_indexing = forks.lock()


def shares_memory(a: np.ndarray, b: np.ndarray) -> bool:
    """Exact, except that strides too tangled to decide quickly count as sharing."""
    try:
        return np.shares_memory(a, b, max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: np.ndarray) -> bool:
    """Whether two elements may have the same address, as in a broadcast or a sliding window."""
    if array.flags.forc:
        return False
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += stride * (length - 1)
    return False


class _Roots:
    """Registered roots, held weakly, among which those near a given array can be found quickly."""

    __slots__ = ("_frame", "_index", "_indexed", "references")

    def __init__(self, roots: Iterable["Root"]) -> None:
        self.references = [*map(weakref.ref, roots)]
        """This list only grows."""
        self._frame: tuple[int, ...] = ()
        self._index: BoxIndex[Root] | None = None
        self._indexed = 0

    def live(self, start: int = 0) -> list["Root"]:
        return _live(self.references[start:])

    def near(self, array: np.ndarray) -> list["Root"]:
        """The live roots that may share memory with `array`."""
        if len(self.references) <= _FEW:
            return self.live()
        with _indexing:
            count = len(self.references)
            new = [
                (root, root.array) for root in self.live(self._indexed) if root.array is not None
            ]
            if self._index is None:
                self._frame = _address_frame([array, *(other for _, other in new)])
                self._index = BoxIndex()
            for root, other in new:
                self._index.add(_address_box(other, self._frame), root)
            self._indexed = count
            return self._index.meeting(_address_box(array, self._frame))


class Neighbourhood:
    """The registered roots within a range of addresses."""

    __slots__ = ("end", "members", "rebuild_at", "start", "written")

    def __init__(self, start: int, end: int, roots: list["Root"]) -> None:
        self.start, self.end = start, end
        self.members = _Roots(roots)
        self.written = _Roots([root for root in roots if root.written])
        self.rebuild_at = _FEW + 2 * len(roots)
        """The number of members at which it is made anew, without those that have died."""
        for root in roots:
            root.neighbourhood, root.shared = self, True

    def __len__(self) -> int:
        return len(self.members.references)

    def add(self, root: "Root") -> None:
        self.members.references.append(weakref.ref(root))
        if root.written:
            self.written.references.append(weakref.ref(root))
        root.neighbourhood = self
        if len(self) > 1:
            root.shared = True
            if first := self.members.references[0]():
                first.shared = True


KnownAliases = tuple[_Roots | None, int, list["weakref.ref[Root]"]]
"""A cache of `aliases`: the roots that were searched, how many there were, and what was found."""


def aliases(root: "Root", writes: bool) -> list["Root"]:
    """The live roots that share memory with `root`, and that such a use could conflict with."""
    neighbourhood, array = root.neighbourhood, root.array
    assert neighbourhood is not None
    assert array is not None
    candidates = neighbourhood.members if writes else neighbourhood.written
    searched, tested, found = root.known_aliases.get(writes, (None, 0, []))
    if searched is not candidates:
        tested, found = 0, []
    if (count := len(candidates.references)) > tested:
        known = {root, *_live(found)}
        near = candidates.live(tested) if count - tested <= _FEW else candidates.near(array)
        others = [other for other in dict.fromkeys(near) if other not in known]
        found = found + [
            weakref.ref(o) for o in others if o.array is not None and shares_memory(array, o.array)
        ]
        root.known_aliases[writes] = candidates, count, found
    return _live(found)


class Registrations:
    """One runtime's neighbourhoods, in order of address."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._all: list[Neighbourhood] = []
        self._sweep_at = 64
        self._lock = threading.Lock()

    def add(self, root: "Root", array: np.ndarray) -> None:
        if not array.size:
            return
        start, end = byte_bounds(array)
        with self._lock:
            first, last = bisect_right(self._starts, start), bisect_left(self._starts, end)
            if first and self._all[first - 1].end > start:
                first -= 1
            merged = _merge(self._all[first:last], start, end)
            self._starts[first:last], self._all[first:last] = [merged.start], [merged]
            merged.add(root)
            if len(self._all) > self._sweep_at:
                kept = [one for one in self._all if any(r() for r in one.members.references)]
                self._starts, self._all = [one.start for one in kept], kept
                self._sweep_at = 64 + 2 * len(kept)

    def touch(self, array: np.ndarray) -> bool:
        """Whether the array shares memory with a root that a task may have written, or may yet."""
        start, end = byte_bounds(array)
        with self._lock:
            first, last = bisect_right(self._starts, start), bisect_left(self._starts, end)
            near = [one for one in self._all[max(first - 1, 0) : last] if one.end > start]
        roots = (
            root
            for one in near
            for root in one.members.near(array)
            if root.referenced or root.written
        )
        return any(root.array is not None and shares_memory(array, root.array) for root in roots)

    def note_write(self, root: "Root") -> None:
        with self._lock:
            root.written = True
            if root.neighbourhood is not None:
                root.neighbourhood.written.references.append(weakref.ref(root))


def _merge(touched: list[Neighbourhood], start: int, end: int) -> Neighbourhood:
    """One neighbourhood that has the live roots of these, and also covers the given range. The
    largest one takes the others in, unless it is small or due to be made anew."""
    largest = max(touched, key=len, default=None)
    if largest is not None and len(largest) >= largest.rebuild_at:
        largest = None
    if largest is not None and len(largest) <= _FEW:
        largest = largest if largest.start <= start and end <= largest.end else None
    roots = []
    for old in touched:
        survivors = [] if old is largest else old.members.live()
        if survivors or old is largest:
            start, end = min(start, old.start), max(end, old.end)
        roots += survivors
    if largest is None:
        return Neighbourhood(start, end, roots)
    largest.start, largest.end = start, end
    for root in roots:
        largest.add(root)
    return largest


def _address_frame(arrays: list[np.ndarray]) -> tuple[int, ...]:
    """A shape for the whole address space, in bytes, in which most of these arrays are boxes."""
    steps = Counter(
        frozenset([abs(stride) for stride, n in zip(a.strides, a.shape, strict=True) if n > 1])
        for a in arrays
    ).most_common(1)[0][0]
    places = [1]
    for step in sorted(steps):
        if step > places[-1] and step % places[-1] == 0:
            places.append(step)
    return (1 << 64, *[outer // inner for outer, inner in pairwise(places[::-1])])


def _address_box(array: np.ndarray, frame: tuple[int, ...]) -> Box:
    address = array.__array_interface__["data"][0]
    return bounding_box(Layout(address, (*array.shape, array.itemsize), (*array.strides, 1)), frame)


def _live(references: list["weakref.ref[Root]"]) -> list["Root"]:
    return [root for reference in references if (root := reference()) is not None]
