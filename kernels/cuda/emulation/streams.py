"""Emulated CUDA streams, events and graphs.

Work on a stream is put off until something waits for it, which is the latest that a GPU may do it.
So a missing wait gives a wrong result here every time.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from startile.kernels.cuda.emulation.warp_groups import KernelFault

Work = Callable[[], None]


class Streams:
    """Those of one GPU. As in CuPy, each thread has a current one and a stack of `with` blocks."""

    def __init__(self) -> None:
        self._numbers = itertools.count(16)
        self._handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._of_thread = threading.local()
        self.null = Stream(self, non_blocking=True)
        self.null.ptr = 0

    def __getitem__(self, handle: int | None) -> Any:
        """A stream or an event. Both 0 and 1 name the default stream."""
        return self._handles[handle] if handle and handle > 1 else self.null

    def add(self, stream_or_event: Any) -> int:
        self._handles[handle := next(self._numbers)] = stream_or_event
        return handle

    @property
    def current(self) -> "Stream":
        stream: Stream = getattr(self._of_thread, "current", self.null)
        return stream

    @current.setter
    def current(self, stream: "Stream") -> None:
        self._of_thread.current = stream

    @property
    def stack(self) -> list["Stream"]:
        stack: list[Stream] = vars(self._of_thread).setdefault("stack", [self.null])
        return stack


class Stream:
    def __init__(self, streams: Streams, non_blocking: bool = False) -> None:
        self._streams, self._follows_default = streams, not non_blocking
        self.ptr = streams.add(self)
        self.pending: deque[Work] = deque()
        self.captured: list[Work] | None = None
        """What has been put on it since `begin_capture`."""
        self._lock = threading.RLock()

    def put(self, work: Work) -> None:
        if self.captured is not None:
            self.captured.append(work)
            return
        if self._follows_default and self._streams.null.pending:
            self.pending.append(self._streams.null.synchronize)
        self.pending.append(work)

    def synchronize(self, until: Callable[[], bool] = lambda: False) -> None:
        if self.captured is not None:
            raise KernelFault("nothing may wait for a stream that is being captured")
        with self._lock:
            while self.pending and not until():
                self.pending.popleft()()

    def wait_event(self, event: "Event") -> None:
        """At once, since NumPy's work on an emulated array would not wait."""
        event.synchronize()

    def is_capturing(self) -> bool:
        return self.captured is not None

    def begin_capture(self) -> None:
        self.captured = []

    def end_capture(self) -> "Graph":
        graph, self.captured = Graph(self.captured or []), None
        return graph

    def use(self) -> None:
        self._streams.current = self

    def __enter__(self) -> Self:
        self._streams.stack.append(self)
        self.use()
        return self

    def __exit__(self, *error: Any) -> None:
        self._streams.stack.pop()
        self._streams.stack[-1].use()


class Graph:
    def __init__(self, work: list[Work]) -> None:
        self._work = work

    def launch(self, stream: Stream) -> None:
        for one in self._work:
            stream.put(one)


class Event:
    def __init__(self, streams: Streams, disable_timing: bool = False) -> None:
        self._streams, self.ptr, self.seconds = streams, streams.add(self), 0.0
        self._stream: Stream | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream = stream or self._streams.current
        self.seconds = 0.0
        if stream.pending or stream.captured is not None:
            stream.put(self._reach)
        else:
            self._reach()

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize(until=lambda: self.seconds > 0)

    def _reach(self) -> None:
        self.seconds = perf_counter()
