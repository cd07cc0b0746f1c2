"""Giving freed memory back to the system.

glibc keeps a heap for each thread, and shrinks one only from its top. Arrays of many sizes, made on
some threads and freed on others, leave holes that stay resident, and a long run's memory creeps up.
"""

import ctypes
import sys
from time import monotonic

_PERIOD_SECONDS = 10.0
"""Pages that are given back have to be faulted in again, so this is seldom done."""


class Trimmer:
    def __init__(self) -> None:
        self._due, self._progress = monotonic() + _PERIOD_SECONDS, 0

    def look(self, progress: int) -> None:
        """Trim if it is time, and the count of finished work has moved."""
        if progress != self._progress and monotonic() >= self._due:
            self._due, self._progress = monotonic() + _PERIOD_SECONDS, progress
            if sys.platform == "linux" and (
                trim := getattr(ctypes.CDLL(None), "malloc_trim", None)
            ):
                trim(ctypes.c_size_t(0))
