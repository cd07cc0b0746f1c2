"""Keeping `fork` out of the work that a child could not go on from.

A child has only the thread that forked. Whatever another thread had locked stays locked there, and
SQLite believes that it still holds the parent's transaction. So a fork waits for such work to end.
A runtime's own locks need none of this, since a child may not use its parent's runtimes.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_forking = threading.local()


def lock() -> "threading.RLock":
    """Make a lock that every fork waits for, and that lasts as long as the process. A thread must
    not hold two such locks at once."""
    new = threading.RLock()
    _around_fork(new.acquire, new.release)
    return new


class cached_property(Generic[T]):
    """`functools.cached_property` without Python 3.11's lock, which a fork could leave held. Two
    threads may both compute a value."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


def _around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def _hold_numba() -> None:
    """Take Numba's compiler lock for a fork, since a worker may be compiling a codelet."""
    module = sys.modules.get("numba.core.compiler_lock")
    _forking.compiler = getattr(module, "global_compiler_lock", None)
    if _forking.compiler is not None:
        _forking.compiler.acquire()


def _release_numba() -> None:
    if _forking.compiler is not None:
        _forking.compiler.release()


_around_fork(_hold_numba, _release_numba)
