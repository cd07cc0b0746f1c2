"""How long each thread has spent in Numba's compiler, or waiting for it.

A codelet may call a Numba function at any depth, so this listens to the compiler's own lock.
"""

import sys
import threading
from collections import deque
from time import perf_counter
from typing import Any

_REMEMBERED_SPANS = 4096

last_end = 0.0
"""When any thread last left the compiler."""
_listeners: dict[str, Any] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth, self.entered = 0, 0.0
        self.spans: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_SPANS)


_thread = _Thread()


def listen() -> None:
    """Start to count, if the program has imported Numba."""
    event: Any = sys.modules.get("numba.core.event")
    if not _listeners and hasattr(event, "register"):
        new = type("Listener", (event.Listener,), {"on_start": _enter, "on_end": _leave})()
        if _listeners.setdefault(kind := "numba:compiler_lock", new) is new:
            event.register(kind, new)


def seconds_since(moment: float) -> float:
    """This thread's time in the compiler since then."""
    return sum([end - start for start, end in _thread.spans if start >= moment])


def _enter(*_: Any) -> None:
    if not _thread.depth:
        _thread.entered = perf_counter()
    _thread.depth += 1


def _leave(*_: Any) -> None:
    global last_end
    if _thread.depth == 1:
        last_end = perf_counter()
        _thread.spans.append((_thread.entered, last_end))
    _thread.depth = max(0, _thread.depth - 1)  # It may have entered before anything listened.
