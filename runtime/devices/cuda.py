"""An NVIDIA GPU as a device. Importing this loads neither CuPy nor the driver."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from startile.kernels.cuda.dispatch import OLDEST
from startile.runtime.base import checks
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError
from startile.runtime.base.work import Work
from startile.runtime.data.resident import GpuArray, Residence
from startile.runtime.devices.device import Device, Link

if TYPE_CHECKING:
    from startile.kernels.cuda.driver.gpu import Gpu

# Nominal figures, until tasks have been timed and `startile calibrate` has measured the link.
_LINK = Link(latency_seconds=30e-6, bytes_per_second=10e9)
_LAUNCH_SECONDS = 100e-6
_DEFAULT_SHARE = 0.9

_timer = threading.local()


class Cuda(Device):
    """One GPU, with one worker. Its implementations take CuPy arrays, on the current stream.

    Args:
        index: as CUDA counts them.
        memory_limit: a cap on the runtime's data there, in bytes or as text such as "8GiB". By
            default 90% of its memory. Arrays that were registered in place do not count.
        emulated: run the same kernels on the CPU, slowly, with NumPy arrays for CuPy's.
        capability: the chip to emulate, such as 75 for sm_75. By default 80.
    """

    _gpu: "Gpu"
    _arguments: tuple[Any, ...]

    def __init__(
        self,
        index: int = 0,
        *,
        memory_limit: int | str | None = None,
        emulated: bool = False,
        capability: int | None = None,
    ) -> None:
        index = checks.integer("index", index, 0)
        if not isinstance(emulated, bool):
            raise ArgumentTypeError(f"emulated must be True or False, not {emulated!r}")
        if capability is not None and not emulated:
            raise ArgumentError("capability is for emulated=True: a real GPU has its own")
        limit = None if memory_limit is None else checks.byte_count("memory_limit", memory_limit)
        gpu = _emulated(index, capability) if emulated else _real(index)
        if limit is not None and limit > gpu.total_bytes:
            raise ArgumentError(
                f"memory_limit={memory_limit!r} is more than the {gpu.total_bytes:,} bytes "
                f"of GPU {index}"
            )
        gpu.limit_bytes = limit or int(_DEFAULT_SHARE * gpu.total_bytes)
        has_cudnn = not emulated and find_spec("cudnn") is not None
        super().__init__(
            f"emulated{index}" if emulated else f"cuda{index}", "cuda", gpu.name, 1,
            gpu.flops_per_second, gpu.bytes_per_second, memory_bytes=gpu.limit_bytes, link=_LINK,
            features=(f"sm_{gpu.capability}", *["cudnn"] * has_cudnn),
        )  # fmt: skip
        vars(self).update(_gpu=gpu, _arguments=(index, limit, emulated, capability))

    def prior_seconds(self, work: Work) -> float:
        return _LAUNCH_SECONDS + super().prior_seconds(work)

    def run(
        self, function: Callable[..., Any], arrays: Sequence[Any], args: Mapping[str, Any]
    ) -> Any:
        with self._gpu.running() as _timer.read:
            return function(*arrays, **args)

    def read_timer(self) -> float:
        seconds: float = _timer.read()
        return seconds

    def allocate(self, nbytes: int) -> Any:
        return self._gpu.allocate(nbytes)

    def trim(self) -> None:
        self._gpu.trim()

    def view(
        self,
        buffer: Any,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
    ) -> Any:
        return self._gpu.view(buffer, dtype, shape, strides, offset)

    def copy_in(self, destination: Any, source: np.ndarray) -> None:
        self._gpu.copy_in(destination, source)

    def copy_out(self, destination: np.ndarray, source: Any) -> None:
        self._gpu.copy_out(destination, source)

    def copy_within(self, destination: Any, source: Any) -> None:
        self._gpu.copy_within(destination, source)

    def __reduce__(self) -> tuple[Any, ...]:
        """It stands for the GPU of that index in whichever process loads it."""
        index, *rest = self._arguments
        names = "memory_limit", "emulated", "capability"
        return functools.partial(Cuda, index, **dict(zip(names, rest, strict=True))), ()


def usable() -> tuple[list[Cuda], list[str]]:
    """The GPUs that a runtime takes by default, and why it cannot take the others, or any."""
    count, devices = _count(), []
    reasons = [count] if isinstance(count, str) else []
    for index in range(0 if isinstance(count, str) else count):
        try:
            devices.append(Cuda(index))
        except ArgumentError as error:
            reasons.append(str(error))
    return devices, reasons


def residence_of(array: GpuArray, devices: Sequence[Device]) -> Residence:
    start, end = array.bounds
    for device in devices:
        if isinstance(device, Cuda) and device._gpu.holds(start):
            buffer = device._gpu.borrow(start, end - start, array.owner, array.stream)
            return Residence(device.node, functools.partial(device.view, buffer), start)
    if not devices:
        raise ArgumentError("an array on a GPU cannot be sent to a cluster: copy it to the host")
    advice = "".join(f" ({reason})" for reason in usable()[1][:1])
    raise ArgumentError(
        f"this {type(array.owner).__name__} is on a GPU that is not one of the runtime's own "
        f"devices: add it to devices=, or copy the array to the host{advice}"
    )


def _real(index: int) -> "Gpu":
    def unusable(reason: str) -> ArgumentError:
        return ArgumentError(f"Cuda({index}) cannot be used: {reason}")

    if isinstance(count := _count(), str):
        raise unusable(f"{count}. Cuda(emulated=True) needs no GPU")
    if index >= count:
        raise unusable(f"this process sees {count} GPU(s), numbered from 0")
    import cupy

    from startile.kernels.cuda.compiling import cubins
    from startile.kernels.cuda.driver.gpu import Gpu

    try:
        gpu = Gpu(cupy, index, cubins.build)
    except RuntimeError as error:
        raise unusable(str(error)) from error
    if gpu.capability < OLDEST:
        raise unusable(f"the {gpu.name} is sm_{gpu.capability}, and the kernels need sm_{OLDEST}")
    return gpu


def _emulated(index: int, capability: Any) -> "Gpu":
    from startile.kernels.cuda.driver.gpu import Gpu
    from startile.kernels.cuda.emulation import emulated_cupy

    chip = 80 if capability is None else checks.integer("capability", capability, OLDEST, 999)
    return Gpu(emulated_cupy.EmulatedCupy(index, chip), index, emulated_cupy.build)


def _count() -> int | str:
    """How many GPUs there are, or why there are none to use."""
    if not _has_driver():
        return "there is no NVIDIA driver"
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return "CUDA_VISIBLE_DEVICES is empty"
    if missing := [name for name in ("cupy", "numba_cuda") if find_spec(name) is None]:
        return f"{missing[0]} is missing: install startile[cuda12] or startile[cuda13]"
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount()) or "the driver finds no GPU"
    except (ImportError, RuntimeError) as error:
        return f"CuPy cannot start: {' '.join(str(error).split())}"


@functools.cache
def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True
