"""An NVIDIA GPU as a device. Importing this loads neither CuPy nor the driver."""

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from startile.kernels.cuda.dispatch import OLDEST
from startile.kernels.cuda.driver import libcuda
from startile.kernels.cuda.driver.pool import GRANULE_BYTES
from startile.runtime.base import checks
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError, Declined, StateError
from startile.runtime.base.work import Work
from startile.runtime.data.resident import GpuArray, Residence, contexts
from startile.runtime.devices.device import Device, Link

if TYPE_CHECKING:
    from startile.kernels.cuda.driver.context import Context
    from startile.kernels.cuda.driver.gpu import Gpu

# Nominal figures, until tasks have been timed and `startile calibrate` has measured the link.
_LINK = Link(latency_seconds=30e-6, bytes_per_second=10e9)
_LAUNCH_SECONDS = 100e-6

_timer = threading.local()


class Cuda(Device):
    """One GPU, with one worker. Its implementations take CuPy arrays, on the current stream.

    Args:
        index: as CUDA counts them.
        memory_limit: a cap on the runtime's data there, in bytes or as text such as "8GiB". By
            default it leaves a tenth of the memory that is free at its first use, and takes no
            more than 90% of all. Arrays that were registered in place do not count.
        emulated: run the same kernels on the CPU, slowly, with NumPy arrays for CuPy's.
        capability: the chip to emulate, such as 75 for sm_75. By default 80.
    """

    granule_bytes = GRANULE_BYTES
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
        chip = _emulated(index, capability) if emulated else _real(index)
        if limit is not None and limit > chip.total_bytes:
            raise ArgumentError(
                f"memory_limit={memory_limit!r} is more than the {chip.total_bytes:,} bytes "
                f"of GPU {index}"
            )
        from startile.kernels.cuda.driver.gpu import Gpu

        gpu, has_cudnn = Gpu(chip, limit), not emulated and find_spec("cudnn") is not None
        super().__init__(
            f"emulated{index}" if emulated else f"cuda{index}", "cuda", chip.name, 1,
            chip.flops_per_second, chip.bytes_per_second, memory_bytes=gpu.limit_bytes, link=_LINK,
            features=(f"sm_{chip.capability}", *["cudnn"] * has_cudnn),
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


class CudaFrames:
    """Makes the frames with which the graph executor puts a task's commands on a GPU's stream."""

    def __init__(self, device: Cuda, cache: Path | None) -> None:
        from startile.kernels.cuda.driver.launcher import Launcher
        from startile.kernels.cuda.launches import Upload, Zero

        self._gpu, self.zero, self.upload = device._gpu, Zero, Upload
        self.function = Launcher.load(cache).address
        """The address of what is to be called with a frame."""

    def commands(
        self, function: Any, operands: Sequence[Any], args: Mapping[str, Any], scratch: Any
    ) -> Sequence[Any]:
        """Those of an implementation's function, with their kernels ready. Raises `Declined` if it
        has none: it is the user's, or a library's, or cannot take these operands."""
        if not hasattr(function, "commands"):
            raise Declined("it must be called from Python")
        commands: Sequence[Any] = function.commands(self._gpu, operands, args, scratch)
        return commands

    def frame(self, commands: Sequence[Any], stream: int) -> list[int]:
        return self._gpu.context.frame(commands, stream)

    def error(self, status: int) -> BaseException:
        return self._gpu.context.error(status)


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


def device_holding(array: GpuArray, devices: Sequence[Device]) -> Cuda | None:
    gpus = (device for device in devices if isinstance(device, Cuda))
    return next((gpu for gpu in gpus if gpu._gpu.context.holds(array.address)), None)


def refuse_capture(device: Cuda, stream: int | None, reason: str) -> None:
    """Raise if the stream is being captured. Work that is not on it would be left out."""
    if stream is not None and device._gpu.context.is_capturing(stream):
        raise StateError(f"this cannot be captured in a CUDA graph: {reason}")


def residence_of(array: GpuArray, devices: Sequence[Device]) -> Residence:
    if (device := device_holding(array, devices)) is not None:
        (start, end), stream = array.bounds, array.stream
        refuse_capture(device, stream, "it needs the scheduler, as docs/cuda.md explains")
        buffer = device._gpu.borrow(start, end - start, array.library.kept(array.owner), stream)
        return Residence(device.node, functools.partial(device.view, buffer), start)
    if not devices:
        raise ArgumentError("an array on a GPU cannot be sent to a cluster: copy it to the host")
    advice = "".join(f" ({reason})" for reason in usable()[1][:1])
    raise ArgumentError(
        f"this {type(array.owner).__name__} is on a GPU that is not one of the runtime's own "
        f"devices: add it to devices=, or copy the array to the host{advice}"
    )


def _real(index: int) -> "Context":
    def unusable(reason: str) -> ArgumentError:
        return ArgumentError(f"Cuda({index}) cannot be used: {reason}")

    if isinstance(count := _count(), str):
        raise unusable(f"{count}. Cuda(emulated=True) needs no GPU")
    if index >= count:
        raise unusable(f"this process sees {count} GPU(s), numbered from 0")
    import cupy

    from startile.kernels.cuda.compiling import cubins
    from startile.kernels.cuda.driver.context import Context

    chip: Context | None = contexts.get(index)
    if chip is None:
        try:
            chip = contexts.setdefault(index, Context(cupy, libcuda.load(), index, cubins.build))
        except (RuntimeError, AttributeError) as error:  # A driver before CUDA 12 lacks a function.
            raise unusable(str(error)) from error
    if chip.capability < OLDEST:
        raise unusable(f"the {chip.name} is sm_{chip.capability}, and the kernels need sm_{OLDEST}")
    return chip


def _emulated(index: int, capability: Any) -> "Context":
    from startile.kernels.cuda.emulation.emulated_cupy import new_context

    chip = 80 if capability is None else checks.integer("capability", capability, OLDEST, 999)
    return new_context(index, chip)


def _count() -> int | str:
    """How many GPUs there are, or why there are none to use."""
    if libcuda.load() is None:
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
