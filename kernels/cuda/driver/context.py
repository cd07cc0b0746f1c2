"""What a process keeps for one GPU, whatever runtimes come and go: its CUDA context, and the
kernels that have been loaded and checked there.

Nothing makes the CUDA context until the GPU is used. It is then made current only by pushing and
popping it. CuPy's `with Device(n)` would go back to GPU 0, and so make a context there.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from startile.kernels.abi import DeviceArray
from startile.kernels.cuda.driver import libcuda
from startile.kernels.cuda.driver.launcher import Launcher, Link, launch_words, transfer_words
from startile.kernels.cuda.launches import Command, Launch
from startile.kernels.cuda.parameters import ALARMS
from startile.kernels.cuda.variant import ENTRY, Variant

Build = Callable[[Variant, int, Path | None], Any]
"""From a variant, a capability and a cache folder to what the driver loads."""

_DEFAULT_SHARED_BYTES = 48 << 10


class Context:
    launcher: Launcher
    """It is there once a kernel has been loaded."""

    def __init__(self, cupy: Any, library: Any, index: int, build: Build) -> None:
        """`cupy` and `library`, which is the driver's, may be those of `emulation/`."""
        self.cupy, self.index, self.build = cupy, index, build
        self._libcuda = libcuda.Driver(library)
        runtime = cupy.cuda.runtime
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.total_bytes: int = properties["totalGlobalMem"]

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
        self.checking = threading.RLock()
        """Held while a kernel is loaded and checked."""
        self._functions: dict[Variant, int] = {}
        self._starting = threading.RLock()
        self._kept: dict[str, Any] = {}

    @contextmanager
    def current(self) -> Iterator[None]:
        """CuPy's and the driver's calls inside the block go to this GPU."""
        self._libcuda.call("cuCtxPushCurrent_v2", self._link[Link.context])
        try:
            yield
        finally:
            self._libcuda.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def holds(self, address: int) -> bool:
        """Whether an address is in this GPU's memory. It makes no context."""

        def attribute(which: int) -> int | None:
            found, get = ctypes.c_int(), self._libcuda.functions["cuPointerGetAttribute"]
            return None if get(ctypes.byref(found), which, address) else found.value

        return (
            attribute(libcuda.POINTER_ATTRIBUTE_MEMORY_TYPE) == libcuda.MEMORYTYPE_DEVICE
            and attribute(libcuda.POINTER_ATTRIBUTE_DEVICE_ORDINAL) == self.index
        )

    def is_capturing(self, stream: int) -> bool:
        """Whether what is put on the stream goes into a CUDA graph."""
        state = ctypes.c_int()
        with self.current():
            self._libcuda.call("cuStreamIsCapturing", stream, ctypes.byref(state))
        return bool(state.value)

    def load(self, variant: Variant, cache: Path | None) -> None:
        """A kernel stays for the life of the process, since a CUDA graph may refer to it."""
        self.launcher = Launcher.load(cache)
        if variant not in self._functions:
            driver, image = self.cupy.cuda.driver, self.build(variant, self.capability, cache)
            with self.current():
                function = driver.moduleGetFunction(driver.moduleLoadData(image), ENTRY)
                if variant.shared_bytes > _DEFAULT_SHARED_BYTES:
                    limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    driver.funcSetAttribute(function, limit, variant.shared_bytes)
                self._once("alarms", self.new_alarms)
            self._functions[variant] = function

    def new_alarms(self) -> np.ndarray:
        """A kernel can write pinned memory at the address that the host has for it."""
        with self.current():
            return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(8 * ALARMS), np.int64, ALARMS)

    def frame(
        self, commands: Sequence[Command], stream: int, alarms: np.ndarray | None = None
    ) -> list[int]:
        """The launcher's frame for commands whose kernels have been loaded. The numbers in them
        are passed on as the same objects. Without `alarms`, those that they set go unread."""
        alarms = self._kept.get("alarms") if alarms is None else alarms
        words = [ctypes.addressof(self._link), stream, len(commands)]
        for command in commands:
            if isinstance(command, Launch):
                assert alarms is not None
                operand = DeviceArray.compact(alarms.ctypes.data, alarms.shape, alarms.dtype)
                words += launch_words(command, self._functions[command.variant], operand)
            else:
                words += transfer_words(command)
        return words

    def error(self, status: int) -> RuntimeError:
        """For a status of the launcher's."""
        return self._libcuda.error(status, f"a launch on GPU {self.index}")

    @functools.cached_property
    def _link(self) -> Any:
        return self._once("link", self._start)

    def _start(self) -> Any:
        device, handle = ctypes.c_int(), ctypes.c_void_p()
        self._libcuda.call("cuDeviceGet", ctypes.byref(device), self.index)
        self._libcuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), device)
        functions = [self._libcuda.addresses[word.name] for word in Link if word != Link.context]
        return (ctypes.c_int64 * len(Link))(handle.value or 0, *functions)

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        """Frames hold the address of what is made here, so two threads must get the same."""
        with self._starting:
            if name not in self._kept:
                self._kept[name] = make()
            return self._kept[name]
