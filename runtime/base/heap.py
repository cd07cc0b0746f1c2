"""When freed memory goes back to the system: neither at once, nor never.

`malloc` unmaps a large block as soon as it is freed, and the next of its size is then faulted in
and zeroed afresh, which can take a third of a call. Smaller blocks it keeps, in a heap for each
thread that shrinks only from its top, so the holes stay resident after the work is done.
"""

import ctypes
import math
import sys
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any
from weakref import WeakSet

import numpy as np

_PERIOD_SECONDS = 10.0
_KEPT_BYTES = range(32 << 20, (1 << 30) + 1)
"""The sizes of the blocks that are kept for reuse. glibc always unmaps a block this large."""

_spare: deque[tuple[np.ndarray, float]] = deque(maxlen=1)
"""The last block of such a size to be freed, and the time at which it was freed."""
_trimmers: WeakSet["Trimmer"] = WeakSet()


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Like `np.empty`, but a large array reuses the last large block to be freed, if that fits."""
    if (nbytes := math.prod(shape) * dtype.itemsize) not in _KEPT_BYTES:
        return np.empty(shape, dtype)
    block = None
    with suppress(IndexError):
        block, _ = _spare.pop()
    if block is None or block.nbytes != nbytes:
        del block
        block = np.empty(nbytes, np.uint8)
    return np.asarray(_BlockOwner(block)).view(dtype).reshape(shape)


class _BlockOwner:
    """Owns a block for an array and its views. When they are all gone, the block becomes the
    spare."""

    def __init__(self, block: np.ndarray) -> None:
        self._block, self.__array_interface__ = block, block.__array_interface__

    def __del__(self) -> None:
        if _trimmers:  # Otherwise nobody would ever let go of it.
            _spare.append((self._block, monotonic()))


class Trimmer:
    def __init__(self) -> None:
        self._due, self._progress = monotonic() + _PERIOD_SECONDS, 0
        _trimmers.add(self)

    def look(self, progress: int) -> None:
        """Drop the spare block if it is old, and trim the heap if that is due. `progress` is a
        count that grows whenever work ends, so an idle process is not trimmed twice."""
        now = monotonic()
        if any(now > freed + _PERIOD_SECONDS for _, freed in _spare.copy()):
            _spare.clear()
        if progress != self._progress and now >= self._due:
            self._due, self._progress = now + _PERIOD_SECONDS, progress
            libc = ctypes.CDLL(None) if sys.platform == "linux" else None
            if trim := getattr(libc, "malloc_trim", None):
                trim(ctypes.c_size_t(0))

    def close(self) -> None:
        _trimmers.discard(self)
        _spare.clear()
