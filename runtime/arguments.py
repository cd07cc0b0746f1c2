"""What users pass to `register` and `submit`, turned into what the runtime keeps, or refused."""

import copy
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from startile.runtime.base import checks
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError
from startile.runtime.base.footprint import PLAIN
from startile.runtime.data.arrays import is_tensor, view_tensor
from startile.runtime.devices import Device
from startile.runtime.tasks.codelet import Codelet


def as_ndarray(array: Any) -> np.ndarray:
    """View an array to register as a new NumPy object, which the user cannot reshape under a
    task."""
    if isinstance(array, np.ndarray) and not hasattr(array, "mask"):
        return array.view(np.ndarray)
    if is_tensor(array):
        view = view_tensor("the array to register", array)
        if array.requires_grad:  # Autograd could not see a task's write.
            view.flags.writeable = False
        return view
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        try:
            # DLPack has types that NumPy cannot receive from it, such as JAX's bfloat16.
            is_extension = getattr(getattr(array, "dtype", None), "isbuiltin", 1) == 2
            return np.asarray(array, copy=False) if is_extension else np.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentTypeError(
                f"cannot view this {type(array).__name__} in NumPy: {error}"
            ) from None
    raise ArgumentTypeError(f"register takes a NumPy array, not a {type(array).__name__}")


def parse_shape_and_dtype(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    lengths = checks.integers("shape", shape, at_least=0)
    try:
        dtype = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError, RecursionError) as error:
        raise ArgumentTypeError(
            f"dtype={shown(dtype)} is not one of NumPy's: {str(error)[:200]}"
        ) from None
    if dtype.hasobject or dtype.shape or not dtype.itemsize:
        raise ArgumentTypeError(f"the runtime cannot allocate dtype {dtype}: register an array")
    if len(lengths) > 64 or math.prod(filter(None, lengths)) * dtype.itemsize > sys.maxsize // 2:
        raise ArgumentError(f"shape {lengths} is too large for an array")
    return lengths, dtype


def check_operands(codelet: Any, handles: tuple[Any, ...]) -> None:
    if not isinstance(codelet, Codelet):
        raise ArgumentTypeError(
            f"{shown(codelet)} is not a codelet: decorate it with @codelet(modes=...)"
        )
    if len(handles) != len(codelet.modes):
        raise ArgumentTypeError(
            f"{shown(codelet)} takes {len(codelet.modes)} handle(s), not {len(handles)}"
        )


def copy_args(args: Any) -> dict[str, Any]:
    if type(args) is not dict and not isinstance(args, Mapping):
        raise ArgumentTypeError(f"args must be a dict of keyword arguments, not {shown(args)}")
    if PLAIN.issuperset(map(type, args.values())):
        return dict(args)
    try:
        return copy.deepcopy(dict(args))
    except (TypeError, RecursionError, copy.Error) as error:
        raise ArgumentTypeError(
            f"args are copied at submission, and these cannot be: {error}"
        ) from None


def check_reasons(why_not: Any) -> Mapping[Device, str]:
    if not isinstance(why_not, Mapping) or not all(
        isinstance(device, Device) and isinstance(why, str) for device, why in why_not.items()
    ):
        raise ArgumentTypeError(
            f"why_not must be a dict from devices to text, not {shown(why_not)}"
        )
    return why_not


def check_hints(priority: Any, on: Any, group: Any, tag: Any) -> int:
    """Check the scheduling hints of `submit`, and return the priority as an `int`."""
    if on is not None and not isinstance(on, str):
        raise ArgumentTypeError(
            f"on must be a kind of device, such as 'cpu', or a name, not {shown(on)}"
        )
    if tag is not None:
        checks.text("tag", tag)
    try:
        hash(group)
    except TypeError:
        raise ArgumentTypeError(
            f"group must be hashable, such as a name, not {shown(group)}"
        ) from None
    return priority if type(priority) is int else checks.integer("priority", priority)
