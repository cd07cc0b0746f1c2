"""Finding registrations that share memory. While both are in use, they may only be read."""

import threading
import weakref
from bisect import bisect_left, bisect_right

import numpy as np
from numpy.lib.array_utils import byte_bounds

from startile.runtime.data.root import Root

_EFFORT = 100_000


def shares_memory(a: np.ndarray, b: np.ndarray) -> bool:
    """Exact, except that strides too tangled to decide quickly count as sharing."""
    try:
        return np.shares_memory(a, b, max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: np.ndarray) -> bool:
    """Whether two elements may have the same address, as in a broadcast or a sliding window."""
    if array.flags.forc or not array.size:
        return False
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += stride * (length - 1)
    return False


class Registrations:
    """Live registered roots, in disjoint address ranges that are kept in order."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ranges: list[tuple[int, list[weakref.ref[Root]]]] = []
        self._sweep_at = 64
        self._lock = threading.Lock()

    def add(self, root: Root, array: np.ndarray) -> None:
        """Record `root`, and link it with each live root that shares memory with it."""
        if not array.size:
            return
        start, end = byte_bounds(array)
        reference = weakref.ref(root)
        with self._lock:
            first = bisect_right(self._starts, start)
            if first and self._ranges[first - 1][0] > start:
                first -= 1
            last = bisect_left(self._starts, end)
            members = [reference]
            for i in range(first, last):
                for other in live(self._ranges[i][1]):
                    start, end = min(start, self._starts[i]), max(end, self._ranges[i][0])
                    members.append(weakref.ref(other))
                    if other.array is not None and shares_memory(array, other.array):
                        root.aliases.append(members[-1])
                        other.aliases = [ref for ref in other.aliases if ref()] + [reference]
            self._starts[first:last], self._ranges[first:last] = [start], [(end, members)]
            if len(self._starts) > self._sweep_at:
                kept = [i for i, (_, roots) in enumerate(self._ranges) if live(roots)]
                starts, ranges = [self._starts[i] for i in kept], [self._ranges[i] for i in kept]
                self._starts, self._ranges, self._sweep_at = starts, ranges, 64 + 2 * len(kept)


def live(references: list[weakref.ref[Root]]) -> list[Root]:
    return [root for reference in references if (root := reference()) is not None]
