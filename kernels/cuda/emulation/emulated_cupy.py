"""The part of CuPy that `driver/` uses, on an emulated driver."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from startile.kernels.cuda.driver.context import Context
from startile.kernels.cuda.driver.pool import OUT_OF_MEMORY
from startile.kernels.cuda.emulation import emulated_driver
from startile.kernels.cuda.emulation.allocations import Array, MemoryPointer, MemoryPool
from startile.kernels.cuda.emulation.emulated_driver import EmulatedDriver, Function
from startile.kernels.cuda.emulation.streams import Event, Stream
from startile.kernels.cuda.emulation.warp_groups import KernelFault

TOTAL_BYTES = 4 << 30

_ATTRIBUTES = {
    "ClockRate": 100_000, "MemoryClockRate": 1_250_000, "GlobalMemoryBusWidth": 64,
}  # fmt: skip
"""They make it about as fast as a CPU core on paper, so that the scheduler tries it."""


def new_context(index: int, capability: int) -> Context:
    """A new emulated GPU."""
    cupy = EmulatedCupy(index, capability)
    return Context(cupy, cupy.gpu.library, index, emulated_driver.build)


class CUDARuntimeError(RuntimeError):
    status = OUT_OF_MEMORY


class EmulatedCupy:
    def __init__(self, index: int, capability: int) -> None:
        self.gpu = gpu = EmulatedDriver(index, capability)
        self.total_bytes, streams, here = TOTAL_BYTES, gpu.streams, self._on_current_gpu
        properties = {
            "name": f"emulated sm_{capability}".encode(), "totalGlobalMem": TOTAL_BYTES,
            "major": capability // 10, "minor": capability % 10, "multiProcessorCount": 4,
        }  # fmt: skip
        runtime = SimpleNamespace(
            getDeviceProperties=lambda device: properties,
            deviceGetAttribute=lambda attrib, device: _ATTRIBUTES[attrib],
            memGetInfo=here(lambda: (self._free_bytes, self.total_bytes)),
            memcpyAsync=here(self._copy_bytes),
            eventRecord=here(lambda event, stream: streams[event].record(streams[stream])),
            memcpyDefault=4,
            CUDARuntimeError=CUDARuntimeError,
            **{f"cudaDevAttr{name}": name for name in _ATTRIBUTES},
        )
        driver = SimpleNamespace(
            moduleLoadData=here(self._load),
            moduleGetFunction=lambda module, funcname: module,
            funcSetAttribute=lambda f, name, value: setattr(gpu.functions[f - 1], name, value),
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="most_shared_bytes",
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=driver,
            Stream=here(partial(Stream, streams)),
            Event=here(partial(Event, streams)),
            get_current_stream=lambda device_id=-1: streams.current,
            get_elapsed_time=lambda start, end: 1e3 * (end.seconds - start.seconds),
            Memory=here(self._allocate),
            MemoryPool=MemoryPool,
            UnownedMemory=lambda ptr, size, owner, device_id: gpu.memory(ptr, size),
            MemoryPointer=MemoryPointer,
            alloc_pinned_memory=here(gpu.pinned.new),
        )
        self.copyto = here(lambda dst, src: streams.current.put(partial(np.copyto, dst, src)))

    def ndarray(
        self, shape: tuple[int, ...], dtype: Any, memptr: MemoryPointer, strides: Any = None
    ) -> Array:
        memory, offset = memptr.mem, memptr.ptr - memptr.mem.ctypes.data
        array = Array(shape, dtype, memory, offset if all(shape) else 0, strides)
        array.memory = memory
        return array

    @property
    def _free_bytes(self) -> int:
        return self.total_bytes - self.gpu.on_device.nbytes

    def _on_current_gpu(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """On a thread with no context, CUDA's runtime makes one on GPU 0 and goes there."""

        def checked(*arguments: Any, **options: Any) -> Any:
            if self.gpu.index and not self.gpu.pushes:
                raise KernelFault(f"work for GPU {self.gpu.index} would make a context on GPU 0")
            return function(*arguments, **options)

        return checked

    def _allocate(self, size: int) -> np.ndarray:
        if size > self._free_bytes:
            raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
        return self.gpu.on_device.new(size)

    def _load(self, image: Function) -> int:
        self.gpu.functions.append(image)
        return len(self.gpu.functions)

    def _copy_bytes(self, dst: int, src: int, size: int, kind: int, stream: int) -> None:
        memory = self.gpu.memory
        self.gpu.streams[stream].put(lambda: np.copyto(memory(dst, size), memory(src, size)))
