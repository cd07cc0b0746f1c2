"""One GPU, through CuPy: its memory, its streams and its loaded kernels.

Every method may be called from any thread. The streams are blocking ones, so they also follow what
a program has put on the default stream. Nothing makes a context until the GPU is used.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from startile.kernels.cuda.driver.copies import Conveyor
from startile.kernels.cuda.parameters import ALARMS, SLOT_BYTES
from startile.kernels.cuda.variant import ENTRY, THREADS, Variant

if TYPE_CHECKING:
    from startile.kernels.cuda.launches import Launch

Build = Callable[[Variant, int, Path | None], Any]
"""From a variant, a capability and a cache folder to what the driver loads."""

KEPT_BYTES = 256 << 20
_DEFAULT_SHARED_BYTES = 48 << 10
_running = threading.local()


def current() -> "Gpu | None":
    """The GPU whose task this thread is running."""
    return getattr(_running, "gpu", None)


class _Context(NamedTuple):
    compute: Any
    inward: Conveyor
    outward: Conveyor
    within: Any
    pool: Any
    spare_pool: Any
    """For what lasts no longer than a task, and is outside the limit."""
    alarms: np.ndarray
    events: tuple[Any, Any]


class Gpu:
    def __init__(self, cupy: Any, index: int, build: Build) -> None:
        """`cupy` is the module, or `emulated_cupy`'s stand-in for it."""
        self.cupy, self.index, self.build = cupy, index, build
        runtime = cupy.cuda.runtime
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.total_bytes: int = properties["totalGlobalMem"]
        self.limit_bytes = self.total_bytes

        def attribute(name: str) -> float:
            return float(runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), index))

        lanes = self.multiprocessors * (64 if self.capability in (60, 70, 72, 75, 80) else 128)
        self.flops_per_second = 2e3 * attribute("ClockRate") * lanes
        self.bytes_per_second = (
            250 * attribute("MemoryClockRate") * attribute("GlobalMemoryBusWidth")
        )
        self.disabled: dict[tuple[str, str], str] = {}
        """Why not, by the names of a codelet and an implementation."""
        self.checked: set[Hashable] = set()
        """The kernels that have passed their self-check here."""
        self._functions: dict[Variant, int] = {}
        self._starting, self._computing = threading.Lock(), threading.RLock()
        self._made: _Context | None = None
        self._in_use: list[Any] = []

    @property
    def stream(self) -> Any:
        """That of the kernels."""
        return self._context.compute

    # Memory

    def allocate(self, nbytes: int) -> Any:
        """Raises a MemoryError past the limit, or if the GPU has no more."""
        with self._on(self.stream):
            return self._context.pool.malloc(nbytes)

    def view(
        self, buffer: Any, dtype: Any, shape: tuple[int, ...], strides: Any, offset: int
    ) -> Any:
        return self.cupy.ndarray(shape, dtype, buffer + offset, strides)

    def scratch(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Inside `running`: an array that lasts until the block ends."""
        context, nbytes = self._context, math.prod(shape) * np.dtype(dtype).itemsize
        try:
            buffer = context.spare_pool.malloc(nbytes)
        except MemoryError:  # A pool gives up only its own idle blocks.
            context.pool.free_all_blocks()
            buffer = context.spare_pool.malloc(nbytes)
        self._in_use.append(buffer)
        return self.cupy.ndarray(shape, dtype, buffer)

    def trim(self) -> None:
        """Give idle blocks back to the driver, unless they are too few to be missed."""
        if self._made is not None:
            with self._device():
                for pool in (self._made.pool, self._made.spare_pool):
                    if pool.free_bytes() > KEPT_BYTES:
                        pool.free_all_blocks()

    def holds(self, address: int) -> bool:
        runtime = self.cupy.cuda.runtime
        found = runtime.pointerGetAttributes(address)
        kinds = runtime.memoryTypeDevice, runtime.memoryTypeManaged
        return bool(found.type in kinds and found.device == self.index)

    def borrow(
        self, address: int, nbytes: int, owner: Any, stream_of: Callable[[], int | None]
    ) -> Any:
        """A buffer over another library's memory. All later work follows what its stream holds."""
        cuda, context = self.cupy.cuda, self._context
        with self._device():  # CuPy names the stream of whichever GPU is current.
            if (stream := stream_of()) is not None:
                event = cuda.Event(disable_timing=True)
                cuda.runtime.eventRecord(event.ptr, stream)
                conveyors = context.inward.stream, context.outward.stream
                for own in (context.compute, context.within, *conveyors):
                    own.wait_event(event)
        return cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, owner, self.index), 0)

    def copy_in(self, destination: Any, source: np.ndarray) -> None:
        with self._on(self._context.inward.stream):
            self._context.inward.copy_in(destination, source)

    def copy_out(self, destination: np.ndarray, source: Any) -> None:
        with self._on(self._context.outward.stream):
            self._context.outward.copy_out(destination, source)

    def copy_within(self, destination: Any, source: Any) -> None:
        with self._on(self._context.within):
            self._context.inward.rearrange(destination, source)
            self._context.within.synchronize()

    # Kernels

    @contextmanager
    def running(self) -> Iterator[Callable[[], float]]:
        """CuPy's calls and `launch` go to this GPU's stream, and the block ends when they have.
        It yields a function that then gives the seconds which that stream took."""
        context, elapsed = self._context, self.cupy.cuda.get_elapsed_time
        with self._computing, self._on(context.compute):
            start, end = context.events
            milliseconds = 0.0
            start.record()  # This also makes the context current, for the driver's own calls.
            context.alarms[:], _running.gpu = 0, self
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

    def load(self, variant: Variant, cache: Path | None) -> None:
        driver = self.cupy.cuda.driver
        module = driver.moduleLoadData(self.build(variant, self.capability, cache))
        function = driver.moduleGetFunction(module, ENTRY)
        if variant.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, limit, variant.shared_bytes)
        self._functions[variant] = function

    def launch(self, launch: "Launch") -> None:
        self.launch_slots(launch.variant, launch.blocks, launch.slots(self._context.alarms))

    def launch_slots(self, variant: Variant, blocks: int, slots: bytes) -> None:
        values = np.frombuffer(slots, np.uint64)
        pointers = _offsets(len(values)) + values.ctypes.data
        self.cupy.cuda.driver.launchKernel(
            self._functions[variant], blocks, 1, 1, THREADS, 1, 1, variant.shared_bytes,
            self.stream.ptr, pointers.ctypes.data, 0,
        )  # fmt: skip

    def wait_for_alarms(self) -> np.ndarray:
        """Those that the task's kernels have set."""
        self.stream.synchronize()
        return self._context.alarms

    @property
    def _context(self) -> _Context:
        if self._made is None:
            with self._starting, self._device():
                self._made = self._made or self._start()
        return self._made

    def _start(self) -> _Context:
        cuda = self.cupy.cuda
        pool, spare_pool = cuda.MemoryPool(), cuda.MemoryPool()
        pool.set_limit(size=self.limit_bytes)
        inward, outward = (Conveyor(self.cupy, spare_pool) for _ in range(2))
        # A kernel can write pinned memory at the address that the host has for it.
        alarms = np.frombuffer(cuda.alloc_pinned_memory(8 * ALARMS), np.int64, ALARMS)
        events = cuda.Event(), cuda.Event()
        return _Context(
            cuda.Stream(), inward, outward, cuda.Stream(), pool, spare_pool, alarms, events
        )

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        with self._device(), stream:
            yield

    def _device(self) -> Any:
        """Leaving its block goes back to GPU 0 on a new thread, which would make a context there.
        So a runtime's own threads stay."""
        device = self.cupy.cuda.Device(self.index)
        if threading.current_thread().name.startswith("startile "):
            device.use()
        return device


@functools.cache
def _offsets(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int64) * SLOT_BYTES
