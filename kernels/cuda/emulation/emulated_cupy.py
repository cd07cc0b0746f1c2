"""The part of CuPy that `gpu` and `copies` use, for a GPU that is not there.

Work on a stream is put off until something waits for it, which is the latest that a GPU may do it.
So a missing wait gives a wrong result here every time. New memory is full of NaNs, and a kernel or
copy that leaves its allocation raises.
"""

import ctypes
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from startile.kernels.cuda import parameters
from startile.kernels.cuda.emulation import emulator
from startile.kernels.cuda.emulation.hazards import KernelFault
from startile.kernels.cuda.variant import Variant

TOTAL_BYTES = 4 << 30
_ALIGNMENT = 256

_ATTRIBUTES = {
    "ClockRate": 100_000, "MemoryClockRate": 1_250_000, "GlobalMemoryBusWidth": 64,
}  # fmt: skip
"""They make it about as fast as a CPU core on paper, so that the scheduler tries it."""


@dataclass
class Function:
    variant: Variant
    run: Callable[[int, bytes, emulator.Memory], None]
    """Takes the blocks, the slots and the memory."""
    most_shared_bytes: int = 48 << 10


def build(variant: Variant, capability: int, cache: Path | None) -> Function:
    return Function(variant, partial(emulator.launch, variant))


class EmulatedCupy:
    """Each one is a GPU of its own, which answers to the given index."""

    def __init__(self, index: int, capability: int, total_bytes: int = TOTAL_BYTES) -> None:
        self._index, self._total_bytes = index, total_bytes
        self._on_device, self._pinned = _Allocations(), _Allocations()
        properties = {
            "name": f"emulated sm_{capability}".encode(), "totalGlobalMem": total_bytes,
            "major": capability // 10, "minor": capability % 10, "multiProcessorCount": 4,
        }  # fmt: skip
        runtime = SimpleNamespace(
            getDeviceProperties=lambda device: properties,
            deviceGetAttribute=lambda attrib, device: _ATTRIBUTES[attrib],
            pointerGetAttributes=self._attributes,
            memcpyAsync=self._copy_bytes,
            eventRecord=lambda event, stream: _handles[event].record(_handles.get(stream)),
            memcpyDefault=4,
            memoryTypeDevice=2,
            memoryTypeManaged=3,
            **{f"cudaDevAttr{name}": name for name in _ATTRIBUTES},
        )
        driver = SimpleNamespace(
            moduleLoadData=lambda image: image,
            moduleGetFunction=lambda module, funcname: module,
            funcSetAttribute=lambda f, attribute, value: setattr(f, attribute, value),
            launchKernel=self._launch,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="most_shared_bytes",
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=driver,
            Device=Device,
            Stream=Stream,
            Event=Event,
            get_elapsed_time=lambda start, end: 1e3 * (end.seconds - start.seconds),
            MemoryPool=lambda: MemoryPool(self._on_device, total_bytes),
            UnownedMemory=lambda ptr, size, owner, device_id: self._memory(ptr, size),
            MemoryPointer=MemoryPointer,
            alloc_pinned_memory=self._pinned.new,
        )

    def ndarray(
        self, shape: tuple[int, ...], dtype: Any, memptr: "MemoryPointer", strides: Any = None
    ) -> "Array":
        memory, offset = memptr.mem, memptr.ptr - memptr.mem.ctypes.data
        array = Array(shape, dtype, memory, offset if all(shape) else 0, strides)
        array.memory = memory
        return array

    def copyto(self, dst: np.ndarray, src: np.ndarray) -> None:
        _current.streams[-1].put(partial(np.copyto, dst, src))

    def _attributes(self, ptr: int) -> Any:
        is_here = self._on_device.find(ptr, 1) is not None
        return SimpleNamespace(type=2 if is_here else 0, device=self._index if is_here else -2)

    def _memory(self, address: int, nbytes: int) -> np.ndarray:
        for allocations in (self._on_device, self._pinned):
            if (found := allocations.find(address, nbytes)) is not None:
                return found
        raise KernelFault(f"the {nbytes:,} bytes at {address:#x} are not in one allocation")

    def _copy_bytes(self, dst: int, src: int, size: int, kind: int, stream: int) -> None:
        _handles[stream].put(lambda: np.copyto(self._memory(dst, size), self._memory(src, size)))

    def _launch(self, f: Function, blocks: int, *rest: int) -> None:
        *_, shared_bytes, stream, addresses, _ = rest
        if shared_bytes > f.most_shared_bytes or not 0 < blocks < 1 << 31:
            raise KernelFault(f"cannot launch {blocks} blocks with {shared_bytes} shared bytes")
        pointers = (ctypes.c_uint64 * parameters.slot_count(f.variant)).from_address(addresses)
        slots = b"".join(ctypes.string_at(x, parameters.SLOT_BYTES) for x in pointers)
        _handles[stream].put(partial(f.run, blocks, slots, self._memory))


class Device(nullcontext[None]):
    def __init__(self, device: int) -> None:
        super().__init__()

    def use(self) -> None:
        """There is only the one."""


# Memory


class _Allocations:
    """Each lasts while an array refers to it."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[int, weakref.ref[np.ndarray]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(nbytes for nbytes, _ in list(self._live.values()))

    def new(self, size: int) -> np.ndarray:
        raw, live = np.full(size + _ALIGNMENT, 0xFF, np.uint8), self._live
        skip = -raw.ctypes.data % _ALIGNMENT
        start = raw.ctypes.data + skip
        live[start] = size, weakref.ref(raw, lambda _: live.pop(start))
        return raw[skip : skip + size]

    def find(self, address: int, nbytes: int) -> np.ndarray | None:
        for start, (size, reference) in list(self._live.items()):
            if start <= address <= start + size - nbytes and (raw := reference()) is not None:
                return raw[address - raw.ctypes.data :][:nbytes]
        return None


class MemoryPool:
    def __init__(self, allocations: _Allocations, total_bytes: int) -> None:
        self._allocations, self._total_bytes = allocations, total_bytes
        self._limit, self._sizes, self._keys = total_bytes, dict[int, int](), itertools.count()

    def set_limit(self, size: int) -> None:
        self._limit = size

    def free_bytes(self) -> int:
        """It keeps no idle blocks."""
        return 0

    def free_all_blocks(self) -> None:
        pass

    def malloc(self, size: int) -> "MemoryPointer":
        mine, everyones = sum(list(self._sizes.values())), self._allocations.nbytes
        if size > min(self._limit - mine, self._total_bytes - everyones):
            raise MemoryError(f"out of memory allocating {size:,} bytes on the emulated GPU")
        memory = self._allocations.new(size)
        self._sizes[key := next(self._keys)] = size
        weakref.finalize(memory.base, self._sizes.pop, key)
        return MemoryPointer(memory, 0)


class MemoryPointer:
    def __init__(self, mem: np.ndarray, offset: int) -> None:
        self.mem, self.ptr = mem, mem.ctypes.data + offset

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.ptr - self.mem.ctypes.data + offset)


class Array(np.ndarray):
    """What a codelet gets in place of a `cupy.ndarray`. NumPy works on it at once."""

    memory: Any = None

    def __array_finalize__(self, source: Any) -> None:
        self.memory = getattr(source, "memory", None)

    @property
    def data(self) -> Any:
        return MemoryPointer(self.memory, self.ctypes.data - self.memory.ctypes.data)


# Streams

_handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count(16)


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: list[Stream] = []


_current = _Current()


class Stream:
    def __init__(self) -> None:
        self.ptr = next(_numbers)
        self._work: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()
        _handles[self.ptr] = self

    def put(self, work: Callable[[], None]) -> None:
        self._work.append(work)

    def synchronize(self, until: Callable[[], bool] = lambda: False) -> None:
        with self._lock:
            while self._work and not until():
                self._work.popleft()()

    def wait_event(self, event: "Event") -> None:
        """At once, since NumPy's work on an `Array` would not wait."""
        event.synchronize()

    def __enter__(self) -> Self:
        _current.streams.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _current.streams.pop()


class Event:
    def __init__(self, disable_timing: bool = False) -> None:
        self.ptr, self.seconds = next(_numbers), 0.0
        self._stream: Stream | None = None
        _handles[self.ptr] = self

    def record(self, stream: Stream | None = None) -> None:
        """Outside any stream's block it stands for the default stream, which holds no work."""
        self._stream = stream = stream or next(reversed(_current.streams), None)
        self.seconds = 0.0
        if stream is not None and stream._work:
            stream.put(self._reach)
        else:
            self._reach()

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize(until=lambda: self.seconds > 0)

    def _reach(self) -> None:
        self.seconds = perf_counter()
