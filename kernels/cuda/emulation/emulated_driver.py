"""The C functions of `driver/libcuda.py`, for a GPU that is not there."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from startile.kernels.cuda import parameters
from startile.kernels.cuda.driver import libcuda
from startile.kernels.cuda.emulation import emulator
from startile.kernels.cuda.emulation.allocations import Allocations
from startile.kernels.cuda.emulation.streams import Streams
from startile.kernels.cuda.emulation.tensor_maps import TensorMap
from startile.kernels.cuda.emulation.warp_groups import KernelFault
from startile.kernels.cuda.variant import Variant, shared_limit

_INVALID_VALUE, _INVALID_CONTEXT, _UNKNOWN = 1, 201, 999
_NAMES = {
    _INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE", _INVALID_CONTEXT: b"CUDA_ERROR_INVALID_CONTEXT",
    _UNKNOWN: b"CUDA_ERROR_UNKNOWN",
}  # fmt: skip
_NEED_NO_CONTEXT = (
    "cuGetErrorName", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2",
    "cuPointerGetAttribute",
)  # fmt: skip


@dataclass
class Function:
    variant: Variant
    run: Callable[[int, Sequence[bytes], emulator.Memory], None]
    """Takes the blocks, the bytes of each parameter, and the memory."""
    most_shared_bytes: int = 48 << 10


def build(variant: Variant, capability: int, cache: Path | None) -> Function:
    return Function(variant, partial(emulator.launch, variant))


class EmulatedDriver:
    """Each one is a GPU of its own, which answers to the given index."""

    def __init__(self, index: int, capability: int) -> None:
        self.index, self._capability = index, capability
        self.on_device, self.pinned, self.streams = Allocations(), Allocations(), Streams()
        self.functions: list[Function] = []
        """A function's handle is its index here, plus 1."""
        self._of_thread = threading.local()
        self.library = SimpleNamespace(
            **{name: kind(partial(self._call, name)) for name, kind in libcuda.PROTOTYPES.items()}
        )

    @property
    def pushes(self) -> int:
        """How often this thread has pushed the GPU's context, and not popped it."""
        return getattr(self._of_thread, "pushes", 0)

    def memory(self, address: int, nbytes: int) -> np.ndarray:
        for allocations in (self.on_device, self.pinned):
            if (found := allocations.find(address, nbytes)) is not None:
                return found
        raise KernelFault(f"the {nbytes:,} bytes at {address:#x} are not in one allocation")

    def _call(self, name: str, *arguments: Any) -> int:
        if not self.pushes and name not in _NEED_NO_CONTEXT:
            return _INVALID_CONTEXT
        try:
            return int(getattr(self, name)(*arguments) or 0)
        except Exception:  # It cannot pass through C, and ctypes would return garbage.
            return _UNKNOWN

    def cuGetErrorName(self, status: int, name: int) -> None:
        c_char_p.from_address(name).value = _NAMES[status]

    def cuDeviceGet(self, device: int, ordinal: int) -> None:
        c_int.from_address(device).value = ordinal

    def cuDevicePrimaryCtxRetain(self, context: int, device: int) -> None:
        c_void_p.from_address(context).value = 1 + device

    def cuCtxPushCurrent_v2(self, context: int) -> int:
        self._of_thread.pushes = self.pushes + 1
        return 0 if context == 1 + self.index else _INVALID_CONTEXT

    def cuCtxPopCurrent_v2(self, context: int) -> None:
        self._of_thread.pushes -= 1

    def cuPointerGetAttribute(self, found: int, attribute: int, address: int) -> int:
        c_int.from_address(found).value = {
            libcuda.POINTER_ATTRIBUTE_MEMORY_TYPE: libcuda.MEMORYTYPE_DEVICE,
            libcuda.POINTER_ATTRIBUTE_DEVICE_ORDINAL: self.index,
        }[attribute]
        return _INVALID_VALUE if self.on_device.find(address, 1) is None else 0

    def cuStreamIsCapturing(self, stream: int | None, state: int) -> None:
        c_int.from_address(state).value = self.streams[stream].is_capturing()

    def cuMemsetD8Async(self, address: int, byte: int, nbytes: int, stream: int | None) -> None:
        self.streams[stream].put(partial(self.memory(address, nbytes).fill, byte))

    def cuMemcpyHtoDAsync_v2(self, address: int, host: int, nbytes: int, stream: int) -> None:
        values = np.frombuffer(ctypes.string_at(host, nbytes), np.uint8)
        self.streams[stream].put(partial(np.copyto, self.memory(address, nbytes), values))

    def cuLaunchKernel(self, handle: int, blocks: int, *rest: Any) -> int:
        (*sides, shared_bytes, stream, addresses, _), function = rest, self.functions[handle - 1]
        most_bytes = min(function.most_shared_bytes, shared_limit(self._capability))
        fits = shared_bytes <= most_bytes and sides == [1, 1, function.variant.threads, 1, 1]
        if not fits or not 0 < blocks < 1 << 31:
            return _INVALID_VALUE
        sizes = parameters.sizes(function.variant)
        given = [*map(ctypes.string_at, (c_uint64 * len(sizes)).from_address(addresses), sizes)]
        held = self.on_device.held()
        self.streams[stream].put(partial(self._run, function, blocks, given, held))
        return 0

    def _run(self, function: Function, blocks: int, given: list[bytes], held: object) -> None:
        """Memory is `held` until now. A pool too keeps what is freed, for its stream's use."""
        function.run(blocks, given, self.memory)

    def cuTensorMapEncodeTiled(
        self, found: int, dtype: int, axes: int, address: int, *rest: int
    ) -> int:
        *lists, interleave, swizzle, _, fill = rest
        kinds: Any = c_uint64 * axes, c_uint64 * (axes - 1), c_uint32 * axes, c_uint32 * axes
        lengths, strides, box, steps = (
            tuple(kind.from_address(at)) for kind, at in zip(kinds, lists, strict=True)
        )
        one = TensorMap(address, 2, swizzle and 16 << swizzle, lengths, (2, *strides), box)
        is_known = (dtype, interleave, fill, *{*steps}) == (
            libcuda.TENSOR_MAP_DATA_TYPE_UINT16,
            0,
            0,
            1,
        )
        if not (is_known and one.is_valid and found % 64 == 0):
            return _INVALID_VALUE
        ctypes.memmove(found, one.pack(), parameters.MAP_BYTES)
        return 0
