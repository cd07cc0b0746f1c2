"""The hashes that key cost models. They are the same in every process and on every machine."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np

from startile.runtime.base.errors import ArgumentTypeError

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
"""Types whose values are immutable and print the same everywhere."""


@dataclass(frozen=True, slots=True)
class Bucket:
    """Returned by a codelet's `footprint` to stand in place of the shapes, not beside them.

    Tasks of different shapes then share a model, whose prediction scales with their `cost`.
    """

    key: Any


def describe(shapes: tuple[Any, ...], dtypes: str, declared: Any) -> str:
    """Describe a task's shapes, dtypes and declared footprint in text. The hash of this text keys
    the task's cost model."""
    if isinstance(declared, Bucket):
        return f"{dtypes} {_canonical(declared.key)}"
    extra = "" if declared is None else " " + _canonical(declared)
    return f"{dtypes} {_canonical(shapes)}{extra}"


def dtype_names(dtypes: tuple[Any, ...]) -> str:
    return ",".join(f"[{dtype_names(d)}]" if isinstance(d, tuple) else _name(d) for d in dtypes)


def hash64(text: str) -> str:
    """A 64-bit hash of `text` as 16 hexadecimal digits, since JSON readers round long integers."""
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def code_version(function: Callable[..., Any]) -> str:
    """A hash that changes when the function's code, or a plain value bound into it, changes."""
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound += [*function.args, *function.keywords.values()]
        function = function.func
    function = getattr(function, "py_func", function)  # A Numba function's Python original.
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    bound += getattr(function, "__defaults__", None) or ()
    bound += (getattr(function, "__kwdefaults__", None) or {}).values()
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The enclosing function has not set the variable yet.
            bound.append(cell.cell_contents)
    plain = [value for value in bound if type(value) in PLAIN]
    return hash64(_canonical((code or getattr(function, "__name__", None), plain)))


@functools.lru_cache(maxsize=256)
def _name(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def _canonical(value: Any) -> str:
    if type(value) in PLAIN or value is Ellipsis or isinstance(value, slice | range):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_canonical, value))})"
    if isinstance(value, Mapping):
        return " ".join(
            sorted(f"{_canonical(k).strip(chr(39))}={_canonical(v)}" for k, v in value.items())
        )
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_canonical, value)))}}}"
    if isinstance(value, np.generic):
        return repr(value.item())
    if isinstance(value, np.dtype):
        return _name(value)
    if isinstance(value, CodeType):
        return _canonical((value.co_code, value.co_names, value.co_consts))
    raise ArgumentTypeError(
        f"a footprint cannot hold a {type(value).__name__}, which may differ between processes: "
        "return numbers, text, or tuples and dicts of them"
    )
