"""A cache's pages with their contents. An append either happens whole, or changes no sequence."""

import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from startile._cache.pages import CachedSequence, Pages
from startile._cache.pool import Pool
from startile._cache.settings import Settings
from startile.runtime import (
    ArgumentError,
    ArgumentTypeError,
    Runtime,
    StartileError,
    StateError,
    moves_data,
)
from startile.runtime.base.checks import shown
from startile.runtime.dask_arrays import host_of

_MOST_PAGES = 1 << 24
_SPARE_BYTES = 1 << 20
"""Free pages keep their memory up to this much, or one page, since beams free and take pages in
every step. Giving memory back also breaks up the system's huge pages, which are quicker to read."""
_STRIPE_TOKENS = 4096
"""On a cluster, so many tokens of a sequence lie on one worker. The next go to the emptiest."""


class Store:
    """Whoever uses it holds `lock`."""

    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.runtime, self.settings, self.lock = runtime, settings, threading.RLock()
        self.capacity = min(settings.max_bytes // settings.page_bytes, _MOST_PAGES)
        if not self.capacity:
            raise ArgumentError(
                f"a page takes {settings.page_bytes:,} bytes, and max_bytes is "
                f"{settings.max_bytes:,}: give a smaller page_size or a larger max_bytes"
            )
        if (limit := runtime.memory_limit) is not None and settings.page_bytes > limit // 2:
            raise ArgumentError(
                f"a page takes {settings.page_bytes:,} bytes, which is over half of memory_limit: "
                "give a smaller page_size"
            )
        self.pages = Pages(settings.page_size, self.capacity)
        leading = self.capacity, settings.kv_heads, settings.page_size
        try:
            self.keys, self.values = (
                Pool(runtime, (*leading, size), settings.dtype)
                for size in (settings.head_size, settings.value_size)
            )
        except (OSError, OverflowError) as error:
            raise ArgumentError(
                f"the system will not reserve addresses for max_bytes={settings.max_bytes:,} "
                f"({error}): give a smaller max_bytes"
            ) from None
        self._most_spare = max(1, _SPARE_BYTES // settings.page_bytes)
        if moves_data(runtime):  # Memory is short, and a free page must not displace another.
            self._most_spare = 0
        self._counted = 0
        self._pages_at: Counter[str] = Counter()
        """How many pages each of a cluster's workers keeps."""

    def sequences(self, given: Any) -> Sequence[CachedSequence]:
        """Check a list of this cache's sequences."""
        if not isinstance(given, list | tuple):
            raise ArgumentTypeError(f"sequences must be a list, such as [a], not {shown(given)}")
        for n, sequence in enumerate(given):
            if getattr(sequence, "pages", None) is not self.pages:
                self.sequence(sequence, f"sequences[{n}]")
        return given

    def sequence(self, given: Any, name: str = "the sequence") -> CachedSequence:
        if not isinstance(given, CachedSequence):
            raise ArgumentTypeError(f"{name} must come from new() or fork(), not be {shown(given)}")
        if given.pages is not self.pages:
            problem = "was freed" if given.pages is None else "belongs to another cache"
            raise ArgumentError(f"{name} {problem}")
        return given

    def append(
        self,
        sequences: Sequence[CachedSequence],
        counts: Sequence[int],
        k: np.ndarray,
        v: np.ndarray,
    ) -> None:
        lengths = [sequence.length for sequence in sequences]
        try:
            slots = self.grow(sequences, counts).reshape(len(k), -1)
            self.keys.write(k, slots)
            self.values.write(v, slots)
        except BaseException:
            self.restore(sequences, lengths)
            raise
        self.commit(sequences, lengths)

    def grow(self, sequences: Sequence[CachedSequence], counts: Sequence[int]) -> np.ndarray:
        """Lengthen each sequence by its count, and return the new tokens' slots. Then `commit`, or
        `restore` if this or the writing fails."""
        pages, slots = self.pages, []
        if pages.abandoned:
            self.tidy()
        for sequence, count in zip(sequences, counts, strict=True):
            if count:
                self._own_last_page(sequence)
                held = sequence.stop
                pages.resize(sequence, sequence.length + count)
                if self.keys.memory.homes is not None:
                    self._find_homes(sequence, held)
            slots.append(pages.slots(sequence, sequence.length - count))
        return np.asarray(slots[0]) if len(slots) == 1 else np.concatenate(slots)

    def restore(self, sequences: Sequence[CachedSequence], lengths: Sequence[int]) -> None:
        for sequence, length in zip(sequences, lengths, strict=True):
            self.pages.resize(sequence, length)
        with suppress(StartileError):  # The runtime may be what failed.
            self.tidy()

    def commit(self, sequences: Sequence[CachedSequence], lengths: Sequence[int]) -> None:
        """Free what lies behind the window of the sequences that have grown from these lengths."""
        for sequence, length in (
            zip(sequences, lengths, strict=True) if self.settings.window else ()
        ):
            if sequence.length > length:
                self.pages.release_before(
                    sequence, self.first_needed(length) - self.settings.rollback
                )
        self.tidy()

    def first_needed(self, position: int) -> int:
        """The first token that a query at this position may see."""
        left = self.settings.window and self.settings.window[0]
        return 0 if left is None else max(0, position - left)

    def require(self, sequence: CachedSequence, token: int, purpose: str) -> None:
        """Raise if the sequence no longer has its tokens from this one on."""
        if (first := sequence.first * self.pages.page_size) > max(token, 0):
            raise StateError(
                f"{purpose} needs the tokens from {max(token, 0)} on, but those before {first} lay "
                "behind the window and were freed: make the cache with a larger rollback"
            )

    def require_for(
        self, sequences: Sequence[CachedSequence], counts: Sequence[int], options: dict[str, Any]
    ) -> None:
        """`require` what attention with so many queries for each sequence will read. With a
        `q_offset` of the user's, that is left to the checks of the page table."""
        left = options.get("window", (None,))[0]
        if left is not None and "q_offset" not in options:
            for sequence, count in zip(sequences, counts, strict=True):
                if count and sequence.first:
                    self.require(sequence, sequence.length - count - left, "this attention")

    def tidy(self) -> None:
        """Give back the memory of free pages, unless they are few."""
        pages = self.pages
        pages.release_abandoned()
        if len(pages.released) > self._most_spare:
            runs = itertools.groupby(enumerate(sorted(pages.released)), lambda x: x[1] - x[0])
            for _, ((_, first), *others) in runs:
                for pool in (self.keys, self.values):
                    pool.memory.drop(range(first, first + 1 + len(others)))
            for page in pages.released if self.keys.memory.homes is not None else ():
                self._set_home(page, None)
            pages.released.clear()
        if self._counted != pages.in_use:
            self._counted = pages.in_use
            for pool in (self.keys, self.values):
                pool.memory.count_rows(pages.in_use)

    def _find_homes(self, sequence: CachedSequence, first: int) -> None:
        """Choose the workers for a sequence's new pages, from this entry of its table on."""
        homes, stripe = self.keys.memory.homes, max(1, _STRIPE_TOKENS // self.pages.page_size)
        assert homes is not None
        for entry in range(first, sequence.stop):
            hosts = dict.fromkeys(host_of(self.runtime).values())
            home = homes.get(sequence.table.item(entry - 1)) if entry % stripe else None
            if home not in hosts:
                home = min(hosts, key=self._pages_at.__getitem__)
            self._set_home(sequence.table.item(entry), home)

    def _set_home(self, page: int, home: str | None) -> None:
        """None is for a page that is free."""
        keys, values = self.keys.memory.homes, self.values.memory.homes
        assert keys is not None
        assert values is not None
        if page in keys:
            self._pages_at[keys.pop(page)] -= 1
        if home is not None:
            keys[page] = values[page] = home
            self._pages_at[home] += 1

    def _own_last_page(self, sequence: CachedSequence) -> None:
        """Copy the page that the next token goes into, if another sequence holds it too."""
        pages = self.pages
        entry, used = divmod(sequence.length, pages.page_size)
        if not used or not pages.is_shared(page := sequence.table.item(entry)):
            return
        spare = pages.take()
        try:
            if (homes := self.keys.memory.homes) is not None:
                self._set_home(spare, homes[page])
            for pool in (self.keys, self.values):
                pool.copy(page, spare, used)
            sequence.table[entry], spare = spare, page
        finally:
            pages.release([spare])
