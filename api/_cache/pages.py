"""Which pages each sequence of a cache holds. No keys or values are touched here.

A page may be held by several sequences, which then agree in all their pages before it too.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from startile.kernels.tile import power_of_two
from startile.runtime import ArgumentTypeError, StateError

NO_PAGE = -1


class CachedSequence:
    """One sequence of a `KVCache`. It is freed by the cache's `free`, or when it is garbage."""

    __slots__ = ("family", "first", "has_lost_gradients", "length", "pages", "stop", "table")

    def __init__(self, pages: "Pages", family: int) -> None:
        self.length, self.table = 0, np.full(1, NO_PAGE)
        """The table has a power of two of entries, which are the pages in order."""
        self.first = self.stop = 0
        """The entries whose pages it holds. Those before were freed behind a window."""
        self.family = family
        """A number that only its forks share."""
        self.has_lost_gradients = False
        """Whether it has been given a tensor that requires them."""
        self.pages: Pages | None = pages
        """None once it has been freed."""

    def held(self) -> list[int]:
        pages: list[int] = self.table[self.first : self.stop].tolist()
        return pages

    def __del__(self) -> None:
        if (pages := getattr(self, "pages", None)) is not None:
            pages.abandoned.append(self.held())

    def __repr__(self) -> str:
        return (
            f"<{'freed sequence' if self.pages is None else f'sequence of {self.length} tokens'}>"
        )

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(f"{self!r} cannot be pickled, and only its own cache can copy it")


class Pages:
    """Hands out the lowest free page, so that those in use stay close together."""

    def __init__(self, page_size: int, capacity: int) -> None:
        self.page_size, self._capacity = page_size, capacity
        self._holders: list[int] = []
        """How many sequences hold each page, up to the last that is in use."""
        self._free: list[int] = []
        """A heap. It may also have pages that lie past `_holders`."""
        self._families = itertools.count()
        self.in_use = 0
        self.released: set[int] = set()
        """The free pages that still take memory."""
        self.abandoned: deque[list[int]] = deque()
        """The pages of sequences that became garbage. Any thread may add to it."""

    @property
    def extent(self) -> int:
        """One more than the last page in use."""
        return len(self._holders)

    def new(self) -> CachedSequence:
        return CachedSequence(self, next(self._families))

    def fork(self, original: CachedSequence) -> CachedSequence:
        copy = CachedSequence(self, original.family)
        for page in original.held():
            self._holders[page] += 1
        copy.table, copy.length = original.table.copy(), original.length
        copy.first, copy.stop = original.first, original.stop
        copy.has_lost_gradients = original.has_lost_gradients
        return copy

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def take(self) -> int:
        """A page for one holder."""
        if self._free and self._free[0] < len(self._holders):
            self._holders[page := heapq.heappop(self._free)] = 1
        elif (page := len(self._holders)) < self._capacity:
            self._free.clear()
            self._holders.append(1)
        else:
            raise StateError(
                f"the cache is full, with {page * self.page_size:,} slots in use: "
                "free a sequence, or make the cache with a larger max_bytes"
            )
        self.released.discard(page)
        self.in_use += 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        """Each of these pages loses one holder."""
        holders = self._holders
        for page in pages:
            holders[page] -= 1
            if not holders[page]:
                heapq.heappush(self._free, page)
                self.released.add(page)
                self.in_use -= 1
        while holders and not holders[-1]:
            holders.pop()

    def release_abandoned(self) -> None:
        while self.abandoned:
            self.release(self.abandoned.popleft())

    def resize(self, sequence: CachedSequence, length: int) -> None:
        """Give the sequence this length, and just the pages that it then needs."""
        stop = -(-length // self.page_size)
        if stop > len(sequence.table):
            more = np.full(power_of_two(stop) - len(sequence.table), NO_PAGE)
            sequence.table = np.concatenate([sequence.table, more])
        while sequence.stop < stop:
            sequence.table[sequence.stop] = self.take()
            sequence.stop += 1
        if stop < sequence.stop:
            entries = slice(max(stop, sequence.first), sequence.stop)
            sequence.first, sequence.stop = min(sequence.first, stop), stop
            self._clear(sequence, entries)
        sequence.length = length

    def release_before(self, sequence: CachedSequence, token: int) -> None:
        """Let go of the sequence's pages that lie wholly before a token."""
        if (first := token // self.page_size) > sequence.first:
            entries, sequence.first = slice(sequence.first, first), first
            self._clear(sequence, entries)

    def slots(self, sequence: CachedSequence, start: int) -> Any:
        """The slots of the sequence's tokens from `start` on, counted through all the pages."""
        size = self.page_size
        if start + 1 == sequence.length:  # A step of decoding, for which NumPy is slow.
            return [sequence.table.item(start // size) * size + start % size]
        entries, places = np.divmod(np.arange(start, sequence.length), size)
        return sequence.table[entries] * size + places

    def _clear(self, sequence: CachedSequence, entries: slice) -> None:
        """The entries are cleared first. So Ctrl-C may lose a page, but never free one twice."""
        pages = sequence.table[entries].tolist()
        sequence.table[entries] = NO_PAGE
        self.release(pages)
