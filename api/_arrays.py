"""Users' arrays in and out. Tensors are viewed, not copied, and PyTorch is never imported."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from startile.runtime import ArgumentError, ArgumentTypeError, Handle, Runtime
from startile.runtime.dask_arrays import is_dask_array


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # Slow to import, and needed for nothing else.

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def as_operand(name: str, value: Any) -> np.ndarray | Handle:
    """A handle as it is, and an array of any kind as a NumPy view of the same memory."""
    if isinstance(value, Handle) or (isinstance(value, np.ndarray) and not hasattr(value, "mask")):
        return value
    if _is_tensor(value):
        return _view_tensor(name, value)
    if is_dask_array(value):
        raise ArgumentTypeError(f"{name} cannot be a dask.array, which is never changed in place")
    kind = f"{type(value).__module__.removeprefix('builtins')}.{type(value).__name__}".lstrip(".")
    raise ArgumentTypeError(
        f"{name} must be a NumPy array, a PyTorch tensor, a dask.array or a handle, not {kind}"
    )


def as_host(name: str, value: Any) -> Any:
    """A tensor as an array, since NumPy cannot take every tensor itself. Anything else as it is."""
    return _view_tensor(name, value) if _is_tensor(value) else value


def as_input(name: str, value: Any) -> Any:
    """Arrays of the other byte order, as some files hold, are the one kind that is copied.
    A `dask.array` stays as it is, until `on_runtime`."""
    if type(value) is not np.ndarray and is_dask_array(value):
        if any(map(math.isnan, value.shape)):
            raise ArgumentError(f"{name} has chunks of unknown size: call compute_chunk_sizes()")
        operand = value
    else:
        operand = as_operand(name, value)
    if isinstance(operand, Handle) or operand.dtype.isnative:
        return operand
    return operand.astype(operand.dtype.newbyteorder("="))


def on_runtime(runtime: Runtime, inputs: Iterable[Any]) -> list[np.ndarray | Handle]:
    """Of what `as_input` gave, with a handle for each `dask.array`."""
    return [x if isinstance(x, np.ndarray | Handle) else runtime.register(x) for x in inputs]


def as_kind_of(original: Any, result: np.ndarray | Handle, like: Any = None) -> Any:
    """`result` as the kind of array that `original` is. A `dask.array` gets the chunks of `like`,
    or else of `original`, on the axes that are as long."""
    if isinstance(result, Handle) and is_dask_array(original):
        theirs = (like if is_dask_array(like) else original).chunks
        chunks = [
            own if sum(own) == n else -1 for own, n in zip(theirs, result.shape, strict=False)
        ]
        return result.to_dask((*chunks, *[-1] * (result.ndim - len(chunks))))
    if not _is_tensor(original):
        return result
    torch = sys.modules["torch"]
    if isinstance(result, np.ndarray) and result.dtype.kind == "V":  # ml_dtypes' bfloat16.
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def mark_written(out: Any) -> Any:
    """Tell autograd, which cannot see our writes, that what it saved of `out` is outdated."""
    if _is_tensor(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def needs_autograd(*values: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def is_being_compiled(value: Any) -> bool:
    return _is_tensor(value) and sys.modules["torch"].compiler.is_compiling()


def version_of(value: Any) -> int | None:
    """A tensor's count of changes in place. Arrays, and tensors made for inference, keep none."""
    return value._version if _is_tensor(value) and not value.is_inference() else None


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _view_tensor(name: str, tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    try:
        if tensor.dtype == torch.bfloat16:  # NumPy has no type of its own to receive these.
            return np.asarray(tensor.detach().view(torch.int16).numpy()).view(bfloat16())
        return np.asarray(tensor.detach().numpy())
    except (RuntimeError, TypeError) as error:
        raise ArgumentTypeError(f"{name} must be a dense tensor on the CPU: {error}") from None
