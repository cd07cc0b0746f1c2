"""Users' arrays in and out. Tensors are viewed, not copied, and PyTorch is never imported."""

import sys
from typing import Any

import numpy as np

from startile.runtime import ArgumentTypeError, Handle, UnsupportedError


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
    kind = f"{type(value).__module__.removeprefix('builtins')}.{type(value).__name__}".lstrip(".")
    raise ArgumentTypeError(
        f"{name} must be a NumPy array, a PyTorch tensor or a handle, not {kind}"
    )


def in_native_order(operand: np.ndarray | Handle) -> np.ndarray | Handle:
    """Arrays of the other byte order, as some files hold, are the one kind that is copied."""
    if isinstance(operand, Handle) or operand.dtype.isnative:
        return operand
    return operand.astype(operand.dtype.newbyteorder("="))


def as_kind_of(original: Any, result: np.ndarray | Handle) -> Any:
    """`result` as the kind of array that `original` is."""
    if not _is_tensor(original):
        return result
    torch = sys.modules["torch"]
    if original.dtype == torch.bfloat16 and isinstance(result, np.ndarray) and result.itemsize == 2:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def mark_written(out: Any) -> Any:
    """Tell autograd, which cannot see our writes, that what it saved of `out` is outdated."""
    if _is_tensor(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _view_tensor(name: str, tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name} requires a gradient, and this version has no backward pass: "
            "detach it, or call under torch.no_grad()"
        )
    try:
        if tensor.dtype == torch.bfloat16:  # NumPy has no type of its own to receive these.
            return np.asarray(tensor.detach().view(torch.int16).numpy()).view(bfloat16())
        return np.asarray(tensor.detach().numpy())
    except (RuntimeError, TypeError) as error:
        raise ArgumentTypeError(f"{name} must be a dense tensor on the CPU: {error}") from None
