"""View users' arrays and tensors as operands, and return results as the same kind of array.

Tensors are viewed, not copied, and PyTorch is never imported.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from startile._ops.openmp import TorchThreads
from startile.runtime import ArgumentError, ArgumentTypeError, Handle, Runtime
from startile.runtime.dask_arrays import is_dask_array
from startile.runtime.data.arrays import imported_torch, is_tensor, view_tensor
from startile.runtime.data.resident import GpuArray

Data: TypeAlias = np.ndarray | GpuArray | Handle

_TORCH_THREADS = TorchThreads()


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # Slow to import, and needed for nothing else.

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def as_operand(name: str, value: Any) -> Data:
    """Return a handle as it is, and view an array or a tensor as a NumPy or GPU array."""
    if isinstance(value, Handle) or (isinstance(value, np.ndarray) and not hasattr(value, "mask")):
        return value
    if (resident := GpuArray.of(value)) is not None:
        return resident
    if is_tensor(value):
        return view_tensor(name, value)
    if is_dask_array(value):
        raise ArgumentTypeError(f"{name} cannot be a dask.array, which is never changed in place")
    kind = f"{type(value).__module__.removeprefix('builtins')}.{type(value).__name__}".lstrip(".")
    raise ArgumentTypeError(
        f"{name} must be a NumPy array, a CuPy array, a PyTorch tensor, a dask.array or a handle, "
        f"not {kind}"
    )


def as_host(name: str, value: Any) -> Any:
    """View a tensor as a NumPy array, after copying it from a GPU. Return other values as they
    are."""
    if not is_tensor(value):
        return value
    return view_tensor(name, value.cpu() if value.is_cuda else value)


def as_input(name: str, value: Any) -> Any:
    """`as_operand`, for an argument that is only read and so may be copied.

    Only two kinds are copied: arrays of the other byte order, and tensors whose negation PyTorch
    has deferred. A `dask.array` stays as it is, until `on_runtime`.
    """
    if type(value) is not np.ndarray and is_dask_array(value):
        if any(map(math.isnan, value.shape)):
            raise ArgumentError(f"{name} has chunks of unknown size: call compute_chunk_sizes()")
        operand = value
    else:
        operand = as_operand(name, value.resolve_neg() if is_tensor(value) else value)
    if isinstance(operand, Handle | GpuArray) or operand.dtype.isnative:
        return operand
    return operand.astype(operand.dtype.newbyteorder("="))


def on_runtime(runtime: Runtime, value: Any) -> Data:
    """Register a `dask.array` that `as_input` returned. Return other values as they are."""
    return value if isinstance(value, Data) else runtime.register(value)


def fetched(runtime: Runtime, value: Any) -> np.ndarray:
    """What `as_input` returned, as a NumPy array: itself, or a copy that is waited for."""
    if isinstance(value, np.ndarray):
        return value
    return (value if isinstance(value, Handle) else runtime.register(value)).read()


def on_host(value: Any) -> np.ndarray | None:
    """Return a plain NumPy array as it is, view a CPU tensor as one, and otherwise return None."""
    if type(value) is np.ndarray:
        return value
    try:
        return view_tensor("", value) if is_tensor(value) and value.is_cpu else None
    except ArgumentTypeError:  # `as_input` is to say what is wrong with it.
        return None


def new_like(
    model: Data, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False
) -> Data:
    """Allocate a result of the same kind as `model`, and in the same memory."""
    if isinstance(model, np.ndarray):
        return (np.zeros if zeroed else np.empty)(shape, dtype)
    if isinstance(model, Handle):
        return (model.runtime.zeros if zeroed else model.runtime.empty)(shape, dtype)
    return model.new(shape, dtype, zeroed)


def copy_of(data: Data, key: Any = ...) -> Data:
    """Copy `data[key]`. For a handle, return a view, since writes to it can be watched."""
    if isinstance(data, GpuArray):
        return data.library.copy(data.owner[key])
    return data[key] if isinstance(data, Handle) else data[key].copy()


def as_kind_of(original: Any, result: Data, like: Any = None) -> Any:
    """`result` as the kind of array that `original` is. A `dask.array` gets the chunks of `like`,
    or else of `original`, on the axes that are as long."""
    if isinstance(result, np.ndarray):
        torch = imported_torch()
        if torch is None or not isinstance(original, torch.Tensor):
            return result
        if result.dtype.kind == "V":  # ml_dtypes' bfloat16.
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)
    if isinstance(result, GpuArray):
        return result.owner
    if not is_dask_array(original):
        return result
    theirs = (like if is_dask_array(like) else original).chunks
    chunks = [own if sum(own) == n else -1 for own, n in zip(theirs, result.shape, strict=False)]
    return result.to_dask((*chunks, *[-1] * (result.ndim - len(chunks))))


def team_for(q: Any) -> TorchThreads | None:
    """The threads of the framework that `q` comes from, if they should run the call's tasks."""
    return _TORCH_THREADS if is_tensor(q) else None


def mark_written(out: Any) -> Any:
    """Tell autograd, which cannot see our writes, that what it saved of `out` is outdated."""
    if is_tensor(out):
        imported_torch().autograd.graph.increment_version(out)
    return out
