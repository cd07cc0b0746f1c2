"""Finding registrations that share memory. While both are in use, they may only be read.

Registered roots whose address ranges touch form a *neighbourhood*. Exact overlap is costly, so it
is tested only when it matters: for a write, or for a read beside a root that has been written.
"""

import threading
import weakref
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.array_utils import byte_bounds

if TYPE_CHECKING:
    from startile.runtime.data.root import Root

_EFFORT = 100_000

Roots = list["weakref.ref[Root]"]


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


@dataclass(slots=True, eq=False)
class Neighbourhood:
    """Its lists only grow, until the whole neighbourhood is replaced by a new one."""

    start: int
    end: int
    members: Roots = field(default_factory=list)
    written: Roots = field(default_factory=list)
    rebuild_at: int = 16


def aliases(root: "Root", writes: bool) -> list["Root"]:
    """The live roots that share memory with `root`, and that such a use could conflict with."""
    neighbourhood, array = root.neighbourhood, root.array
    assert neighbourhood is not None
    assert array is not None
    candidates = neighbourhood.members if writes else neighbourhood.written
    known, tested, found = root.known_aliases.get(writes, (None, 0, []))
    if known is not candidates:
        tested, found = 0, []
    if new := candidates[tested:]:
        others = [other for other in _live(new) if other is not root]
        found = found + [
            weakref.ref(o) for o in others if o.array is not None and shares_memory(array, o.array)
        ]
        root.known_aliases[writes] = candidates, tested + len(new), found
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
            touched = self._all[first:last]
            if len(touched) == 1 and _has_room(touched[0], start, end):
                home = touched[0]
            else:
                home = _merge(touched, start, end)
                self._starts[first:last], self._all[first:last] = [home.start], [home]
            home.members.append(weakref.ref(root))
            root.neighbourhood = home
            if len(home.members) > 1:
                for member in _live([home.members[0], home.members[-1]]):
                    member.shared = True
            if len(self._all) > self._sweep_at:
                kept = [one for one in self._all if _live(one.members)]
                self._starts, self._all = [one.start for one in kept], kept
                self._sweep_at = 64 + 2 * len(kept)

    def note_write(self, root: "Root") -> None:
        with self._lock:
            root.written = True
            if root.neighbourhood is not None:
                root.neighbourhood.written.append(weakref.ref(root))


def _has_room(neighbourhood: Neighbourhood, start: int, end: int) -> bool:
    inside = neighbourhood.start <= start and end <= neighbourhood.end
    return inside and len(neighbourhood.members) < neighbourhood.rebuild_at


def _merge(neighbourhoods: list[Neighbourhood], start: int, end: int) -> Neighbourhood:
    """One neighbourhood of their live roots, that also covers the given range."""
    merged, roots = Neighbourhood(start, end), []
    for old in neighbourhoods:
        if survivors := _live(old.members):
            merged.start, merged.end = min(merged.start, old.start), max(merged.end, old.end)
            roots += survivors
    merged.members += map(weakref.ref, roots)
    merged.written += [weakref.ref(root) for root in roots if root.written]
    merged.rebuild_at += 2 * len(roots)
    for root in roots:
        root.neighbourhood, root.shared = merged, True
    return merged


def _live(references: Roots) -> list["Root"]:
    return [root for reference in references if (root := reference()) is not None]
