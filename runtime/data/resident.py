"""Users' arrays that are in a GPU's memory already. Registered, they stay where they are.

The host and its GPUs share one address space. So a NumPy array at a GPU's address can stand for
one in everything but its values: slices, reshapes and tests for overlap all come out right.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from startile.runtime.base.errors import ArgumentError, ArgumentTypeError


class Phantom(np.ndarray):
    """A NumPy array at an address in a GPU's memory. Reading its values would crash the process."""

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"

    __str__ = __repr__


@dataclass(frozen=True, slots=True)
class GpuArray:
    owner: Any
    phantom: np.ndarray
    stream: Callable[[], int | None]
    """Returns the CUDA stream that may still be using the array, if any."""

    @classmethod
    def of(cls, array: Any) -> "GpuArray | None":
        """Describe a PyTorch CUDA tensor, or anything with the CUDA Array Interface. Else None."""
        if isinstance(array, GpuArray):
            return array
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(array, torch.Tensor):
            return _of_tensor(array, torch) if array.is_cuda else None
        if (interface := getattr(array, "__cuda_array_interface__", None)) is None:
            return None
        if interface.get("mask") is not None:
            raise ArgumentTypeError(f"this {type(array).__name__} has a mask, which would be lost")
        own = getattr(array, "dtype", None)  # The interface has no name for bfloat16.
        dtype = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
        phantom = _phantom(interface["data"], dtype, interface["shape"], interface.get("strides"))
        return cls(array, phantom, lambda: array.__cuda_array_interface__.get("stream"))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.phantom.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.phantom.dtype

    @property
    def bounds(self) -> tuple[int, int]:
        return byte_bounds(self.phantom)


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


def _of_tensor(tensor: Any, torch: Any) -> GpuArray:
    """Describe a CUDA tensor without its CUDA Array Interface, which refuses bfloat16 and
    gradients, and names no stream."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise ArgumentTypeError(
            "a CUDA tensor must be dense, and neither a conjugate nor a negation"
        )
    import ml_dtypes

    name = str(tensor.dtype).removeprefix("torch.")
    try:
        dtype = np.dtype(name if name != "bfloat16" else ml_dtypes.bfloat16)
    except TypeError:
        raise ArgumentTypeError(f"NumPy has no dtype like {tensor.dtype}: cast it") from None
    strides = tuple(dtype.itemsize * stride for stride in tensor.stride())
    phantom = _phantom((tensor.data_ptr(), False), dtype, tuple(tensor.shape), strides)
    return GpuArray(
        tensor.detach(), phantom, lambda: torch.cuda.current_stream(tensor.device).cuda_stream
    )


def _phantom(data: tuple[int, bool], dtype: Any, shape: Any, strides: Any) -> np.ndarray:
    if 0 in shape:  # It may have no address, and needs none.
        return np.empty(shape, dtype)
    interface = {"data": data, "shape": tuple(shape), "strides": strides, "version": 3}
    holder = SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{dtype.itemsize}"})
    phantom = np.asarray(holder).view(dtype, Phantom)
    if not phantom.flags.aligned:
        raise ArgumentError(f"the elements of {phantom} are not aligned: pass a copy")
    return phantom
