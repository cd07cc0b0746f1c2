"""Keeping a signal handler's exception out of the scheduler, which it would leave half changed.

Python runs handlers only on the main thread, between any two instructions. Ctrl-C is held back by
replacing SIGINT's handler for a moment, as trio does. No other signal's handler is touched: in a
program that has set one, the main thread has another thread do the work, and waits for it.
"""

# `signal` wraps these functions in enum conversions that cost more than a whole task.
import _signal as signal  # type: ignore[import-not-found]
from _thread import allocate_lock, get_ident, start_new_thread
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from threading import main_thread
from typing import Any, TypeVar

T = TypeVar("T")

# The signals, other than SIGINT, whose Python handlers commonly raise.
_NAMES = "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGPROF"
_OTHER_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_waiting: set[object] = set()
"""The blocks and calls of the main thread that have an interruption to deliver when they end."""


def is_interrupted() -> bool:
    """Whether an interruption is being held back, so that long work should return early."""
    return bool(_waiting)


class DeferredCtrlC:
    """A SIGINT that arrives in the `with` block is handled when the block ends."""

    __slots__ = ("_frame", "_handler")

    def __enter__(self) -> None:
        self._handler: Any = None
        handler = signal.getsignal(signal.SIGINT) if get_ident() == main_thread().ident else None
        if callable(handler) and type(getattr(handler, "__self__", None)) is not DeferredCtrlC:
            self._handler = signal.signal(signal.SIGINT, self._receive)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            try:
                signal.signal(signal.SIGINT, self._handler)
            finally:
                if self in _waiting:
                    _waiting.remove(self)
                    self._handler(signal.SIGINT, self._frame)

    def _receive(self, _: int, frame: Any) -> None:
        self._frame = frame
        _waiting.add(self)


def uninterrupted(action: Callable[[], T]) -> T:
    """Call `action`. What a signal's handler raises meanwhile is raised once it has returned."""
    if get_ident() != main_thread().ident:
        return action()
    if any(map(callable, map(signal.getsignal, _OTHER_SIGNALS))):
        return _on_another_thread(action)
    with DeferredCtrlC():
        return action()


def _on_another_thread(action: Callable[[], T]) -> T:
    context, taken, done = copy_context(), allocate_lock(), allocate_lock()
    outcome: list[tuple[Any, BaseException | None]] = []

    def run_once() -> None:
        if taken.acquire(False):
            try:
                outcome.append((context.run(action), None))
            except BaseException as error:
                outcome.append((None, error))
            done.release()

    done.acquire()
    try:
        try:
            start_new_thread(run_once, ())
        except RuntimeError:  # Python starts no thread while it exits.
            run_once()
        done.acquire()
    except BaseException:
        _waiting.add(done)
        run_once()  # The handler may have raised before the thread was started.
        while not outcome:
            with suppress(BaseException):  # The first interruption stands for any later one.
                done.acquire(timeout=0.1)
        _waiting.remove(done)
        raise
    result: T
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result
