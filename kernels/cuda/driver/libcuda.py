"""The functions of the CUDA driver that CuPy lacks, or that the launcher calls by address."""

import ctypes
import functools
import os
from ctypes import CFUNCTYPE, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from typing import Any

_PARAMETERS: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuPointerGetAttribute": [c_void_p, c_int, c_void_p],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuMemsetD8Async": [c_void_p, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, *[c_void_p] * 3],
    "cuTensorMapEncodeTiled": [c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4],
}
PROTOTYPES = {name: CFUNCTYPE(c_int, *kinds) for name, kinds in _PARAMETERS.items()}

# The values of enumerations in cuda.h.
POINTER_ATTRIBUTE_MEMORY_TYPE, POINTER_ATTRIBUTE_DEVICE_ORDINAL = 2, 9
MEMORYTYPE_DEVICE = 2
TENSOR_MAP_DATA_TYPE_UINT16, TENSOR_MAP_SWIZZLE_128B, TENSOR_MAP_L2_PROMOTION_L2_128B = 1, 3, 2


@functools.cache
def load() -> ctypes.CDLL | None:
    """The driver's library, if this machine has one."""
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


class Driver:
    def __init__(self, library: Any) -> None:
        """`library` is what `load` returned, or a stand-in with the same C functions."""
        self._library = library
        self.addresses = {
            name: ctypes.cast(getattr(library, name), c_void_p).value or 0 for name in PROTOTYPES
        }
        self.functions = {name: PROTOTYPES[name](at) for name, at in self.addresses.items()}
        """Each returns the driver's status."""

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            raise self.error(status, name)

    def error(self, status: int, what: str) -> RuntimeError:
        name = ctypes.c_char_p(b"an unknown error")
        self.functions["cuGetErrorName"](status, ctypes.byref(name))
        return RuntimeError(f"{what} failed with {(name.value or b'?').decode()} ({status})")
