"""Streaming a memory-mapped array: its pages are in this process only while a task uses them."""

import mmap
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

_AROUND_BYTES = 2 << 20
"""The system may map this many bytes around the page that a fault was for."""


@dataclass(frozen=True, slots=True)
class MappedFile:
    pages: mmap.mmap
    address: int

    @classmethod
    def of(cls, array: np.ndarray) -> "MappedFile | None":
        """The mapping behind `array`, or None if it has none. A copy-on-write mapping also gives
        None, since dropping its pages would lose its changes."""
        base: Any = array
        shared = False
        while isinstance(base, np.ndarray | memoryview):
            shared |= isinstance(base, np.memmap) and base.mode in ("r", "r+", "w+")
            base = base.obj if isinstance(base, memoryview) else base.base
        if not isinstance(base, mmap.mmap):
            return None
        everything = np.frombuffer(base, np.uint8)
        if not shared and everything.flags.writeable:
            return None
        return cls(base, everything.ctypes.data)

    def drop(self, part: np.ndarray) -> None:
        """Take the pages of `part` out of this process. They stay in the system's cache, so this is
        safe while other threads use them."""
        start, end = byte_bounds(part)
        start = max(0, start - start % _AROUND_BYTES - self.address)
        advise(self.pages, "MADV_DONTNEED", start, end + -end % _AROUND_BYTES - self.address)


def advise(pages: mmap.mmap, advice: str, start: int, end: int) -> None:
    with suppress(AttributeError, OSError):  # Not every system takes every advice.
        pages.madvise(getattr(mmap, advice), start, end - start)
