"""The pages of a cache's keys, or of its values: one array of (pages, heads, slots, row).

Writes are done by the calling thread, in their turn among the tasks, and are over when they return.
So no failure of a task can spoil a page, and a write that fails is seen at once. Only on a cluster
are they tasks, which run on the worker that is each page's *home*.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from startile.codelets.caching import extend_pages, fill_pages, load_append
from startile.codelets.paging import copy_page
from startile.kernels.storage import decoded, row_length
from startile.runtime import Handle, Runtime, kernel_cache_of
from startile.runtime.reserved import ReservedArray
from startile.runtime.tasks.job import Near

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
        if self.memory.homes is not None:
            self._write_at_homes(rows, slots, self.memory.homes)
            return
        kernel = _load_append((rows.dtype, slots.dtype, handle.dtype), self._kernels)
        if (array := self._array()) is not None:
            kernel(rows, slots, array)
            return
        for b, its_slots in enumerate(slots):
            for tokens, page, places in self._by_page(its_slots):
                in_order = np.arange(tokens.stop - tokens.start)[None]
                with handle[page, None, :, places].acquire("w") as destination:
                    kernel(rows[b, None, :, tokens], in_order, destination)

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
        elif (homes := self.memory.homes) is not None:
            handle = self.memory.handle
            group = Near(homes[source], "pages")
            operands = [handle[source]], handle[destination, None]
            handle.runtime.submit(copy_page, *operands, group=group)
        else:
            pages = self.memory.handle[:, :, :slots]
            pages[destination].write(pages[source].read())

    def _write_at_homes(self, rows: np.ndarray, slots: np.ndarray, homes: dict[int, str]) -> None:
        """Submit a task for each run of adjacent pages that have one home, and fill up or not."""
        handle, size, runtime = self.memory.handle, self._page_size, self.memory.handle.runtime
        given, places = runtime.register(rows.copy()), np.empty_like(slots)
        tasks = []
        for b, its_slots in enumerate(slots):
            runs = [
                (tokens, page, (page - n, homes[page], within.stop == size))
                for n, (tokens, page, within) in enumerate(self._by_page(its_slots))
            ]
            for (_, home, is_full), alike in itertools.groupby(runs, lambda run: run[2]):
                spans, pages, _ = zip(*alike, strict=True)
                tokens = slice(spans[0].start, spans[-1].stop)
                places[b, tokens] = its_slots[tokens] - pages[0] * size
                tasks.append((is_full, b, tokens, handle[pages[0] : pages[-1] + 1], home))
        where = runtime.register(places)
        for is_full, b, tokens, part, home in tasks:
            operands = given[b, None, :, tokens], where[b, None, tokens], part
            codelet = fill_pages if is_full else extend_pages
            runtime.submit(codelet, *operands, group=Near(home, "pages"))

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
