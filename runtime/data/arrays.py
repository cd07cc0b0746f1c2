"""Other views of an array's memory, which never copy it."""

import functools
import sys
from typing import Any

import numpy as np

from startile.runtime.base.errors import ArgumentTypeError

_torch: Any = None
_tensor: Any = None


def raw_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{'u' if dtype.itemsize in (1, 2, 4, 8) else 'V'}{dtype.itemsize}")


def raw(array: np.ndarray) -> np.ndarray:
    """The elements as unsigned integers or bytes, which any library can take."""
    return array.view(raw_dtype(array.dtype))


def unexpanded_index(array: np.ndarray) -> tuple[Any, ...]:
    """The index that leaves one element of each broadcast axis."""
    return (*[slice(None if stride else 1) for stride in array.strides], ...)


def unexpanded(array: np.ndarray) -> np.ndarray:
    return array[unexpanded_index(array)] if 0 in array.strides else array


def imported_torch() -> Any:
    """PyTorch if the program has imported it, else None. It is never imported to find out."""
    return _torch if _look_for_torch() else None


def _look_for_torch() -> bool:
    global _torch, _tensor
    if (torch := sys.modules.get("torch")) is not _torch or _tensor is None:
        _torch, _tensor = torch, getattr(torch, "Tensor", None)
    return _torch is not None


# `torch.compile` must call this and not trace it. It would copy `sys.modules`, and fail if another
# thread imported something meanwhile.
_look_for_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_tensor(value: Any) -> bool:
    """Whether it is a PyTorch tensor."""
    # No short cut: `torch.compile` may read this twice, and must take the same branches each time.
    return _look_for_torch() and _tensor is not None and isinstance(value, _tensor)


def view_tensor(name: str, tensor: Any) -> np.ndarray:
    """A CPU tensor as an array. Types that NumPy lacks, such as bfloat16, come from ml_dtypes."""
    try:
        if tensor.requires_grad:
            tensor = tensor.detach()
        if (dtype := _extension_dtype(tensor.dtype)) is None:
            array: np.ndarray = tensor.numpy()
            return array
        integers = getattr(imported_torch(), f"int{8 * dtype.itemsize}")
        return np.asarray(tensor.view(integers).numpy()).view(dtype)
    except (RuntimeError, TypeError) as error:
        raise ArgumentTypeError(
            f"{name} must be a dense tensor on the CPU or a GPU that NumPy can view: {error}"
        ) from None


@functools.cache
def _extension_dtype(torch_dtype: Any) -> np.dtype[Any] | None:
    name = str(torch_dtype).removeprefix("torch.")
    if not name.startswith(("bfloat16", "float8")):
        return None
    import ml_dtypes  # Slow to import, and needed for nothing else.

    return np.dtype(getattr(ml_dtypes, name, name))
