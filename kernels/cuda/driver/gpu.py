"""A GPU as one device of a runtime uses it: its memory and its streams, through CuPy.

Every method may be called from any thread, and leaves that thread's current context and stream as
they were. The streams are blocking ones, so they also follow what is on the default stream.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.abi import DeviceArray
from startile.kernels.cuda.driver.context import Context
from startile.kernels.cuda.driver.copies import Conveyor
from startile.kernels.cuda.driver.pool import Pool
from startile.kernels.cuda.launches import Command

KEPT_BYTES = 256 << 20
_DEFAULT_SHARE = 0.9
_running = threading.local()


def current() -> "Gpu | None":
    """The GPU whose task this thread is running."""
    return getattr(_running, "gpu", None)


class _Resources(NamedTuple):
    compute: Any
    inward: Conveyor
    outward: Conveyor
    within: Any
    pool: Pool
    spare_pool: Pool
    """For what lasts no longer than a task, and is outside the limit."""
    alarms: np.ndarray
    events: tuple[Any, Any]


class Gpu:
    def __init__(self, context: Context, limit_bytes: int | None) -> None:
        """Without a limit, it leaves free a tenth of the memory that is free at its first use."""
        self.context, self.cupy = context, context.cupy
        self.limit_bytes = limit_bytes or int(_DEFAULT_SHARE * context.total_bytes)
        self._reserved_share = 0.0 if limit_bytes else 1 - _DEFAULT_SHARE
        self._starting, self._computing = threading.Lock(), threading.RLock()
        self._made: _Resources | None = None
        self._in_use: list[Any] = []

    @property
    def stream(self) -> Any:
        """That of the kernels."""
        return self._resources.compute

    # Memory

    def allocate(self, nbytes: int) -> Any:
        """Raises a MemoryError past the limit, or if the GPU has no more."""
        with self._on(self.stream):
            return self._resources.pool.allocate(nbytes, self._resources.spare_pool)

    def view(
        self, buffer: Any, dtype: Any, shape: tuple[int, ...], strides: Any, offset: int
    ) -> Any:
        return self.cupy.ndarray(shape, dtype, buffer + offset, strides)

    def scratch(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Inside `running`: an array that lasts until the block ends."""
        own, nbytes = self._resources, math.prod(shape) * np.dtype(dtype).itemsize
        self._in_use.append(buffer := own.spare_pool.allocate(nbytes, own.pool))
        return self.cupy.ndarray(shape, dtype, buffer)

    def scratch_array(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        return DeviceArray.of(self.scratch(shape, dtype))

    def trim(self) -> None:
        """Give idle blocks back to the driver, unless they are too few to be missed."""
        if self._made is not None:
            with self.context.current():
                for pool in (self._made.pool, self._made.spare_pool):
                    if pool.blocks.free_bytes() > KEPT_BYTES:
                        pool.blocks.free_all_blocks()

    def borrow(self, address: int, nbytes: int, owner: Any, stream: int | None) -> Any:
        """A buffer over another library's memory. All later work follows what `stream` holds."""
        cuda, own = self.cupy.cuda, self._resources
        with self.context.current():
            if stream is not None:
                event = cuda.Event(disable_timing=True)
                cuda.runtime.eventRecord(event.ptr, stream)
                for follower in (own.compute, own.within, own.inward.stream, own.outward.stream):
                    follower.wait_event(event)
            memory = cuda.UnownedMemory(address, nbytes, owner, self.context.index)
        return cuda.MemoryPointer(memory, 0)

    def copy_in(self, destination: Any, source: np.ndarray) -> None:
        with self._on(self._resources.inward.stream):
            self._resources.inward.copy_in(destination, source)

    def copy_out(self, destination: np.ndarray, source: Any) -> None:
        with self._on(self._resources.outward.stream):
            self._resources.outward.copy_out(destination, source)

    def copy_within(self, destination: Any, source: Any) -> None:
        with self._on(self._resources.within):
            self._resources.inward.rearrange(destination, source)
            self._resources.within.synchronize()

    # Kernels

    @contextmanager
    def running(self) -> Iterator[Callable[[], float]]:
        """CuPy's calls and `start` go to this GPU's stream, and the block ends when they have.
        It yields a function that then gives the seconds which that stream took."""
        own, elapsed = self._resources, self.cupy.cuda.get_elapsed_time
        with self._computing, self._on(own.compute):
            start, end = own.events
            milliseconds = 0.0
            start.record()
            own.alarms[:], _running.gpu = 0, self
            try:
                yield lambda: milliseconds / 1e3
            finally:
                _running.gpu = None
                try:
                    end.record()
                    end.synchronize()
                finally:
                    self._in_use.clear()
            milliseconds = elapsed(start, end)

    def start(self, commands: Sequence[Command]) -> None:
        """Inside `running`: put commands on the stream. Their kernels must have been loaded."""
        if commands:
            frame = self.context.frame(commands, self.stream.ptr, self._resources.alarms)
            if status := self.context.launcher(frame):
                raise self.context.error(status)

    def wait_for_alarms(self) -> list[int]:
        """Wait for the task's kernels, and take the alarms that they have set."""
        self.stream.synchronize()
        alarms: list[int] = self._resources.alarms.tolist()
        self._resources.alarms[:] = 0
        return alarms

    @property
    def _resources(self) -> _Resources:
        if self._made is None:
            with self._starting, self.context.current():
                self._made = self._made or self._make_resources()
        return self._made

    def _make_resources(self) -> _Resources:
        cuda = self.cupy.cuda
        reserve_bytes = int(self._reserved_share * cuda.runtime.memGetInfo()[0])
        pool = Pool(cuda, self.limit_bytes, reserve_bytes)
        spare_pool = Pool(cuda, self.context.total_bytes)
        inward, outward = (Conveyor(self.cupy, spare_pool) for _ in range(2))
        alarms, events = self.context.new_alarms(), (cuda.Event(), cuda.Event())
        return _Resources(
            cuda.Stream(), inward, outward, cuda.Stream(), pool, spare_pool, alarms, events
        )

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        """CuPy's `with stream` would end by dropping a stream that its user chose with `use()`."""
        with self.context.current():
            previous = self.cupy.cuda.get_current_stream()
            stream.use()
            try:
                yield
            finally:
                previous.use()
