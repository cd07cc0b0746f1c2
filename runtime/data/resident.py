"""Users' arrays that are in a GPU's memory already. They are used where they are.

The host and its GPUs share one address space. So a NumPy array at a GPU's address can stand for
one in everything but its values: slices, reshapes and tests for overlap all come out right.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from startile.runtime.base.errors import ArgumentError, ArgumentTypeError
from startile.runtime.data.arrays import imported_torch, is_tensor

_ALIGNMENT = 16
"""No kernel asks more of an address, in bytes."""
_FIRST_ADDRESS = 1
"""NumPy would take a buffer at address 0 for no buffer."""
_ADDRESSES = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(_FIRST_ADDRESS))

contexts: dict[int, Any] = {}
"""The `Context` of each real GPU that a `Cuda` has been made for, by its index. Every runtime of a
process shares them, so a kernel is loaded and checked once."""


class Phantom(np.ndarray):
    """A NumPy array at an address in a GPU's memory. Reading its values would crash the process."""

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"

    __str__ = __repr__


def phantom_at(address: int, shape: tuple[int, ...], dtype: Any, strides: Any) -> Phantom:
    return Phantom(shape, dtype, _ADDRESSES, address - _FIRST_ADDRESS, strides)


def library_of(array: Any) -> "Library | None":
    """That of a CUDA tensor or a CuPy array. All its arrays follow the thread's current stream."""
    if is_tensor(array):
        return _torch_on(array.get_device()) if array.is_cuda else None
    cupy: Any = sys.modules.get("cupy")
    is_cupys = hasattr(cupy, "ndarray") and isinstance(array, cupy.ndarray)
    return _cupy_on(cupy, array.data.device_id) if is_cupys else None


@dataclass(slots=True, eq=False)
class GpuArray:
    owner: Any
    library: "Library"
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: Sequence[int] | None = None
    """In bytes. None if it is compact."""
    is_read_only: bool = False

    @staticmethod
    def of(array: Any) -> "GpuArray | None":
        """Describe a PyTorch CUDA tensor, or anything with the CUDA Array Interface. Else None."""
        if isinstance(array, GpuArray):
            return array
        if (library := library_of(array)) is None:
            if is_tensor(array) or not hasattr(array, "__cuda_array_interface__"):
                return None
            library = _OTHER
        if not (found := library.describe(array)).phantom.flags.aligned:
            raise ArgumentError(f"the elements of {found.phantom} are not aligned: pass a copy")
        return found

    @property
    def phantom(self) -> np.ndarray:
        if 0 in self.shape:  # It may have no address, and needs none.
            return np.empty(self.shape, self.dtype)
        phantom = phantom_at(self.address, self.shape, self.dtype, self.strides)
        phantom.setflags(write=not self.is_read_only)
        return phantom

    @property
    def bounds(self) -> tuple[int, int]:
        return byte_bounds(self.phantom)

    @property
    def stream(self) -> int | None:
        """The CUDA stream that may still be using the array, if any."""
        return self.library.stream(self.owner)

    def new(self, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False) -> "GpuArray":
        """A compact array of the same library, on the same GPU and stream."""
        return self.library.new(self.owner, shape, dtype, zeroed)


class Library:
    """The library that some arrays come from, on one GPU. This class itself is for those that are
    known only by the CUDA Array Interface, each of which may have a stream of its own."""

    def describe(self, array: Any) -> GpuArray:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ArgumentTypeError(f"this {type(array).__name__} has a mask, which would be lost")
        own = getattr(array, "dtype", None)  # The interface has no name for bfloat16.
        dtype = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
        (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
        return GpuArray(array, self, address, shape, dtype, interface.get("strides"), is_read_only)

    def identify(self, arrays: Iterable[Any]) -> tuple[list[int], list[Hashable]] | None:
        """Their addresses, and a key for all else that `describe` would say of them, with their
        alignment. It is far quicker to get. None unless all are this library's."""
        return None

    def stream(self, array: Any) -> int | None:
        stream: int | None = array.__cuda_array_interface__.get("stream")
        return stream

    def new(self, like: Any, shape: tuple[int, ...], dtype: Any, zeroed: bool) -> GpuArray:
        raise ArgumentTypeError(
            f"cannot make a result like this {type(like).__name__}: pass cupy.asarray() of it"
        )

    def copy(self, array: Any) -> GpuArray:
        """On the current stream. It is asked only of what `new` has made."""
        raise NotImplementedError

    def kept(self, array: Any) -> Any:
        """What keeps the array's present memory alive."""
        return array


class _Cupy(Library):
    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy, self._index = cupy, index
        self._captured: list[Any] = []
        """What CUDA graphs write. CuPy's pool would give it out again, as PyTorch's does not."""

    def describe(self, array: Any) -> GpuArray:
        return GpuArray(array, self, array.data.ptr, array.shape, array.dtype, array.strides)

    def identify(self, arrays: Iterable[Any]) -> tuple[list[int], list[Hashable]] | None:
        addresses, key = [], list[Hashable]([self])
        for array in arrays:
            if type(array) is not self._cupy.ndarray:
                return None
            addresses.append(address := (data := array.data).ptr)
            key += array.shape, array.strides, array.dtype, data.device_id, address % _ALIGNMENT
        return addresses, key

    def stream(self, array: Any) -> int:
        stream: int = self._cupy.cuda.get_current_stream(self._index).ptr
        return stream

    def new(self, like: Any, shape: tuple[int, ...], dtype: Any, zeroed: bool) -> GpuArray:
        return self._made(self._cupy.zeros if zeroed else self._cupy.empty, shape, dtype)

    def copy(self, array: Any) -> GpuArray:
        return self._made(array.copy)

    def _made(self, make: Callable[..., Any], *arguments: Any) -> GpuArray:
        """A GPU without a context here is emulated, or is no runtime's and will be refused."""
        cuda, chip = self._cupy.cuda, contexts.get(self._index)
        if chip is None or cuda.runtime.getDevice() == self._index:
            array = make(*arguments)
        else:
            with chip.current():
                array = make(*arguments)
        if (stream := cuda.get_current_stream(self._index)).ptr and stream.is_capturing():
            self._captured.append(array)
        return self.describe(array)


class _Torch(Library):
    """It does without the CUDA Array Interface, which refuses bfloat16 and gradients, and names no
    stream."""

    def __init__(self, index: int) -> None:
        self._torch, self._index = imported_torch(), index

    def describe(self, array: Any) -> GpuArray:
        if array.layout is not self._torch.strided or array.is_nested:
            raise ArgumentTypeError("a CUDA tensor must be dense")
        if array.is_neg() or array.is_conj():
            raise ArgumentTypeError("a CUDA tensor must be neither a conjugate nor a negation")
        size = (dtype := _numpy_dtype(array.dtype)).itemsize
        strides = None if array.is_contiguous() else [size * stride for stride in array.stride()]
        return GpuArray(array, self, array.data_ptr(), tuple(array.shape), dtype, strides)

    def identify(self, arrays: Iterable[Any]) -> tuple[list[int], list[Hashable]] | None:
        addresses, tensor = [], self._torch.Tensor
        key: list[Hashable] = [self]
        try:
            for x in arrays:
                if not isinstance(x, tensor) or not x.is_cuda or x.is_neg():
                    return None
                addresses.append(address := x.data_ptr())
                key += x.shape, x.stride(), x.dtype, x.get_device(), address % _ALIGNMENT
        except RuntimeError:  # It is sparse or nested.
            return None
        return addresses, key

    def stream(self, array: Any) -> int:
        """`torch.cuda.current_stream` takes several microseconds. Compiled graphs use this too."""
        stream: int = self._torch._C._cuda_getCurrentRawStream(self._index)
        return stream

    def new(self, like: Any, shape: tuple[int, ...], dtype: Any, zeroed: bool) -> GpuArray:
        made = (like.new_zeros if zeroed else like.new_empty)(size=shape, dtype=_torch_dtype(dtype))
        return GpuArray(made, self, made.data_ptr(), shape, dtype)

    def copy(self, array: Any) -> GpuArray:
        return self.describe(array.clone())

    def kept(self, array: Any) -> Any:
        return array.detach()


_OTHER, _cupy_on, _torch_on = Library(), functools.cache(_Cupy), functools.cache(_Torch)


@functools.cache
def _numpy_dtype(torch_dtype: Any) -> np.dtype[Any]:
    import ml_dtypes

    name = str(torch_dtype).removeprefix("torch.")
    try:
        return np.dtype(name if name != "bfloat16" else ml_dtypes.bfloat16)
    except TypeError:
        raise ArgumentTypeError(f"NumPy has no dtype like {torch_dtype}: cast it") from None


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(imported_torch(), dtype.name)


class Residence(NamedTuple):
    """Where a registered `GpuArray` is, in the terms of the device that holds it."""

    node: str
    """The name of the device's memory node."""
    view_buffer: Callable[[np.dtype[Any], tuple[int, ...], tuple[int, ...], int], Any]
    """The device's `view`, bound to the buffer that spans the array."""
    address: int
    """The address at which that buffer starts."""

    def view(self, phantom: np.ndarray) -> Any:
        """The device's own array for a view of the registered array's phantom."""
        offset = phantom.ctypes.data - self.address
        return self.view_buffer(phantom.dtype, phantom.shape, phantom.strides, offset)
