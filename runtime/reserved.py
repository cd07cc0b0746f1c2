"""Owned data that grows in place: a huge array, of which only the parts in use take memory.

Devices and the spill file already hold only the boxes that tasks have used. On the host, the array
is a range of addresses that the system backs with memory as it is written. So the array never
moves, and a captured graph that uses it stays valid however much of it comes into use.
"""

import math
import mmap
import sys
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from startile.runtime.base.modes import WRITE
from startile.runtime.handle import view_of, whole_handle
from startile.runtime.memory.mapped import advise
from startile.runtime.runtime import Runtime, state_of
from startile.runtime.tasks.job import HostJob

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
"""Without it, Linux refuses to map more than its memory. Python 3.11 lacks the name."""
_SMALL_PAGES_BYTES = 4 << 20
"""So much of an array gets no huge pages, so that a little data takes little memory."""
_STAGGER_BYTES = 2 << 20
"""Reserved after each array. Two arrays that lie a large power of two apart collide in the
processor's caches: on Zen 5, reading both at once was 10% slower."""


def reserve_addresses(nbytes: int) -> mmap.mmap:
    """Zeros that take memory only where they are written. Raises `OSError`."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)


class ReservedArray:
    """What has not been written, or has been dropped, may be read but holds no particular value."""

    def __init__(self, runtime: Runtime, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._state = state = state_of(runtime)
        self._root = root = state.new_root(shape, dtype, np.zeros((), dtype))
        root.counted_bytes, root.reserved = 0, True
        self.homes = root.homes = None if state.cluster is None else dict[int, str]()
        self.handle = whole_handle(runtime, state, root)
        self._memory: mmap.mmap | None = None
        self.array: np.ndarray | None = None
        """The data itself, if the runtime has one memory. Use it only while no task does."""
        if state.settings.limit_bytes is None and state.cluster is None:
            self._memory = memory = reserve_addresses(root.nbytes + _STAGGER_BYTES)
            if root.nbytes > _SMALL_PAGES_BYTES:
                advise(memory, "MADV_HUGEPAGE", _SMALL_PAGES_BYTES, root.nbytes)
            root.use_buffer(np.frombuffer(memory, np.uint8, root.nbytes))
            if not state.moves_data:
                self.array = root.buffer().view(dtype).reshape(shape)

    def count_rows(self, rows: int) -> None:
        """Say how many rows of the first axis are in use, for the trace's figures of memory."""
        nbytes = rows * math.prod(self._root.shape[1:]) * self._root.dtype.itemsize
        engine = self._state.engine
        engine.atomically(partial(engine.core.budget.recount, self._root, nbytes))

    def _wait(self, job: HostJob) -> None:
        job.leaves_data = True
        self._state.engine.core.wait(job)

    def drop(self, rows: range) -> None:
        """Wait for the tasks that use these rows of the first axis, and give up their memory on
        every node, with nothing written back."""
        view, engine = view_of(self.handle[rows.start : rows.stop]), self._state.engine
        with engine.borrow([view], [WRITE], self._state.label(), event=self._wait):
            if (staging := engine.core.placement.staging) is not None:
                engine.atomically(partial(staging.drop, view))
            if (cluster := self._state.cluster) is not None:
                engine.atomically(partial(cluster.placement.replica_maps.drop, view))
            if self._memory is not None:
                buffer = self._root.buffer()
                ends = byte_bounds(view.layout.of(buffer, self._root.dtype))
                start, end = (address - buffer.ctypes.data for address in ends)
                start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
                if start < end:
                    advise(self._memory, "MADV_DONTNEED", start, end)
