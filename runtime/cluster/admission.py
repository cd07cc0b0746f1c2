"""Letting batches run on a worker only as far as its memory allows."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Admission:
    def __init__(self, capacity_bytes: int, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `nbytes` has changed."""
        self.nbytes = 0
        """What the admitted batches may need."""
        self._capacity_bytes, self._on_change = capacity_bytes, on_change
        self._changed, self._running, self._is_taken = threading.Condition(), 0, False

    @contextmanager
    def turn(self, nbytes: int, alone: bool) -> Iterator[None]:
        """Wait until a batch may run. One that is too large for the capacity runs once no other
        does. So does one that is to be `alone`, so that it is not blamed for another's task."""

        def has_room() -> bool:
            return not self._running or (not alone and self.nbytes + nbytes <= self._capacity_bytes)

        with self._changed:
            self._changed.wait_for(lambda: not self._is_taken)
            self._is_taken = True  # Smaller batches may not overtake it.
            self._changed.wait_for(has_room)
            self._running, self._is_taken = self._running + 1, alone
            self._changed.notify_all()
        try:
            with self.counting(nbytes):
                yield
        finally:
            with self._changed:
                self._running, self._is_taken = self._running - 1, self._is_taken and not alone
                self._changed.notify_all()

    @contextmanager
    def counting(self, nbytes: int) -> Iterator[None]:
        """Count memory without waiting for it, as for work that other workers are waiting on."""
        with self._changed:
            self.nbytes += nbytes
        try:
            self._on_change()
            yield
        finally:
            with self._changed:
                self.nbytes -= nbytes
                self._changed.notify_all()
            self._on_change()
