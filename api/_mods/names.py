"""PyTorch's and NumPy's names for the functions and kinds of the language."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from startile.kernels.expressions.program import CAPTURED_DTYPES
from startile.runtime.data.arrays import imported_torch

_SYNONYMS = {
    "sub": "subtract", "mul": "multiply", "div": "divide true_divide truediv",
    "floor_divide": "// floordiv", "remainder": "% mod", "pow": "power", "neg": "negative",
    "abs": "absolute fabs", "round": "rint around", "trunc": "fix", "clamp": "clip",
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal", "bitwise_and": "& and", "bitwise_or": "| or", "bitwise_xor": "^ xor",
    "bitwise_not": "~ invert", "bitwise_left_shift": "<< lshift left_shift",
    "bitwise_right_shift": ">> rshift right_shift", "asin": "arcsin", "acos": "arccos",
    "atan": "arctan", "atan2": "arctan2", "sigmoid": "expit", "logsigmoid": "log_sigmoid",
    "dot": "matmul inner vdot vecdot linalg_vecdot",
}  # fmt: skip
_CANONICAL = {other: name for name, others in _SYNONYMS.items() for other in others.split()}
_REFLECTED = [
    f"__r{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
]

KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "a_min": "min", "a_max": "max"}
IGNORED = ("device", "non_blocking")
"""Keywords that say only where a result goes."""
CASTS = {
    "bool": "bool",
    **dict.fromkeys(("int", "long"), "int"),
    **dict.fromkeys(("float", "double", "half", "bfloat16"), "real"),
}


def canonical(name: str) -> tuple[str, bool]:
    """The language's name for a function, and whether its operands come in reverse."""
    is_reflected = name in _REFLECTED
    name = name[3:-2] if is_reflected else name[2:-2] if name.startswith("__") else name
    name = name.removeprefix("special_")
    return _CANONICAL.get(name, name), is_reflected


def name_of(function: Any) -> str:
    """Of a function of PyTorch's. Only `where` takes its operands in another order as a method."""
    name = str(getattr(function, "__name__", function))
    return "Tensor.where" if function is imported_torch().Tensor.where else name


# `torch.compile` must call this and not trace it, as it cannot look at a function's name.
name_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def kind_of_number(x: Any) -> str | None:
    torch = imported_torch()
    if isinstance(x, int) or (torch is not None and isinstance(x, torch.SymInt)):
        return "int"
    is_real = isinstance(x, float) or (torch is not None and isinstance(x, torch.SymFloat))
    return "real" if is_real else None


def kind_of_dtype(dtype: Any) -> str | None:
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return CAPTURED_DTYPES.get(name)


def kind_asked_for(arguments: Sequence[Any]) -> str | None:
    """The kind that a cast's arguments name, or None if they name only a device or the like."""
    for given in arguments:
        if (dtype := _dtype_in(given)) is not None:
            if (kind := kind_of_dtype(dtype)) is None:
                raise TypeError(f"it casts to {dtype}, which is no bool, integer or float type")
            return kind
    return None


def _dtype_in(given: Any) -> Any:
    torch = imported_torch()
    if isinstance(given, np.dtype) or (torch is not None and isinstance(given, torch.dtype)):
        return given
    if isinstance(given, str):
        if given.startswith("torch.") and torch is not None:  # Such as "torch.LongTensor".
            return getattr(getattr(torch, given.rpartition(".")[2], None), "dtype", given)
        return None if given.partition(":")[0] in ("cpu", "cuda") else np.dtype(given)
    if isinstance(given, type) and issubclass(given, np.generic | int | float | complex):
        return np.dtype(given)
    return getattr(given, "dtype", None)
