"""Keeping BLAS, inside codelets, to each worker's share of the cores.

OpenBLAS has one thread count for the whole process. So the limit holds only while tasks run, and
the program's own matrix products have all the cores the rest of the time. MKL, and any build
on OpenMP, has a count for each thread, which a worker lowers once and for all.
"""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from startile.runtime.base import forks

_OPENBLAS_SETTERS = [
    f"{prefix}openblas_set_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_", "_64")
]


@dataclass(frozen=True, slots=True, eq=False)
class _Library:
    threads: Callable[[], int | None]
    set_threads: Callable[[int], Any]
    counts_by_thread: bool


_lock = forks.lock()
_imposing: set["BlasLimit"] = set()
_unlimited: dict[_Library, int] = {}
"""The thread count that each library had before it was limited."""
_found: tuple[int, list[_Library]] = (-1, [])


class BlasLimit:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.workers: set[int | None] = set()
        """The runtime's own threads."""
        self.imposed: dict[int, int] = {}
        """The threads that have called `impose` since the last `lift`, each with the number of
        modules at that time. An import may have loaded another BLAS."""

    def fork(self) -> "BlasLimit":
        """A new limit of the same size, which is imposed and lifted independently of this one."""
        return BlasLimit(self._threads)

    def lower_for_thread(self) -> None:
        """Lower the counts that belong to the calling thread, which must be a worker."""
        with _lock:
            for library in _libraries():
                if library.counts_by_thread and (library.threads() or 0) > self._threads:
                    library.set_threads(self._threads)

    def impose(self) -> None:
        with _lock:
            _imposing.add(self)
            for library in _libraries():
                if (threads := library.threads() or 0) <= self._threads:
                    continue
                if not library.counts_by_thread:
                    _unlimited.setdefault(library, threads)
                if not library.counts_by_thread or threading.get_ident() in self.workers:
                    library.set_threads(self._threads)
            self.imposed[threading.get_ident()] = len(sys.modules)

    def lift(self) -> None:
        with _lock:
            self.imposed.clear()
            _imposing.discard(self)
            while _unlimited and not _imposing:
                library, threads = _unlimited.popitem()  # Latest first, should one appear twice.
                library.set_threads(threads)


def _libraries() -> list[_Library]:
    """The loaded BLAS libraries. The search takes milliseconds, so it is repeated only after an
    import."""
    global _found
    if _found[0] != len(sys.modules):
        from threadpoolctl import ThreadpoolController

        controllers = ThreadpoolController().select(user_api="blas").lib_controllers
        _found = len(sys.modules), [*map(_library, controllers)]
    return _found[1]


def _library(controller: Any) -> _Library:
    by_thread = controller.internal_api == "mkl" or (
        getattr(controller, "threading_layer", None) == "openmp"
    )
    # threadpoolctl lets only one thread set OpenBLAS's count, and silently ignores the others.
    names = () if by_thread else _OPENBLAS_SETTERS
    setters = [getattr(controller.dynlib, n) for n in names if hasattr(controller.dynlib, n)]
    return _Library(
        controller.get_num_threads, [*setters, controller.set_num_threads][0], by_thread
    )


def _forget_parents_limits() -> None:
    for limit in list(_imposing):
        limit.lift()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_limits)
