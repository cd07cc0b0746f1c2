"""Holding back Ctrl-C while the main thread is inside the scheduler."""

# `signal` wraps these functions in enum conversions that cost more than a whole task.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Sized
from itertools import compress
from typing import Any

# The signals whose Python handlers commonly raise.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGPROF"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class DeferredInterrupts:
    """A signal that arrives in the `with` block is handled when the block ends."""

    __slots__ = ("_handlers", "_received")

    def __enter__(self) -> Sized:
        """Returns the signals that have come so far."""
        self._handlers: dict[int, Any] = {}
        self._received: list[tuple[int, Any]] = []
        if threading.current_thread() is threading.main_thread():  # No other runs handlers.
            for number in compress(_SIGNALS, map(callable, map(signal.getsignal, _SIGNALS))):
                self._handlers[number] = signal.signal(number, self._receive)
        return self._received

    def __exit__(self, *_: object) -> None:
        for number in reversed(self._handlers):
            signal.signal(number, self._handlers[number])
        for number, frame in self._received:
            self._handlers[number](number, frame)

    def _receive(self, number: int, frame: Any) -> None:
        self._received.append((number, frame))
