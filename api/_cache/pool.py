"""The pages of a cache's keys, or of its values: one array of (pages, heads, slots, row).

Writes are done by the calling thread, in their turn among the tasks, and are over when they return.
So no failure of a task can spoil a page, and a write that fails is seen at once.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from startile.codelets.caching import load_append
from startile.kernels.storage import decoded, row_length
from startile.runtime import Handle, Runtime, kernel_cache_of
from startile.runtime.reserved import ReservedArray

_load_append = functools.cache(load_append)


class Pool:
    def __init__(
        self, runtime: Runtime, shape: tuple[int, int, int, int], dtype: np.dtype[Any]
    ) -> None:
        """The last axis of `shape` counts values, and not their scales."""
        self.size, self._page_size = shape[3], shape[2]
        self.memory = ReservedArray(runtime, (*shape[:3], row_length(dtype, self.size)), dtype)
        self._kernels, self._is_lent = kernel_cache_of(runtime), False

    def lend(self, pages: int) -> Handle:
        """The first so many pages, for tasks to use."""
        self._is_lent = True
        return self.memory.handle[:pages]

    def take_back(self) -> None:
        """Wait for the tasks that use the pool. It then counts as valid, even if they failed."""
        with self.memory.handle.acquire("w"):
            self._is_lent = False

    def write(self, rows: np.ndarray, slots: np.ndarray) -> None:
        """Store (batch, heads, tokens, size) in the slots, which are (batch, tokens)."""
        handle = self.memory.handle
        append = _load_append((rows.dtype, slots.dtype, handle.dtype), self._kernels)
        if (array := self._array()) is not None:
            append(rows, slots, array)
            return
        for b, its_slots in enumerate(slots):
            for tokens, page, places in self._by_page(its_slots):
                in_order = np.arange(tokens.stop - tokens.start)[None]
                with handle[page, None, :, places].acquire("w") as destination:
                    append(rows[b, None, :, tokens], in_order, destination)

    def read(self, slots: np.ndarray) -> np.ndarray:
        """The values in these slots, as (heads, tokens, size). Scaled ones become float32."""
        handle, array = self.memory.handle, self._array()
        rows = np.empty((handle.shape[1], len(slots), handle.shape[3]), handle.dtype)
        for tokens, page, places in self._by_page(slots):
            where = page, slice(None), places
            rows[:, tokens] = handle[where].read() if array is None else array[where]
        return decoded(rows, self.size)

    def copy(self, source: int, destination: int, slots: int) -> None:
        """Copy the first so many slots of one page to another."""
        if (array := self._array()) is not None:
            array[destination, :, :slots] = array[source, :, :slots]
        else:
            pages = self.memory.handle[:, :, :slots]
            pages[destination].write(pages[source].read())

    def _array(self) -> np.ndarray | None:
        """The pool itself, once no task uses it. None where data moves between memories."""
        if self._is_lent and self.memory.array is not None:
            self.take_back()
        return self.memory.array

    def _by_page(self, slots: np.ndarray) -> Iterator[tuple[slice, int, slice]]:
        """Cut slots into runs within one page. Yields each run's tokens, page and places there."""
        is_start = (np.diff(slots, prepend=-2) != 1) | (slots % self._page_size == 0)
        for start, stop in itertools.pairwise([*np.flatnonzero(is_start).tolist(), len(slots)]):
            page, place = divmod(int(slots[start]), self._page_size)
            yield slice(start, stop), page, slice(place, place + stop - start)
