"""Letting a traced value index the arrays that a function captures.

A tensor asks its index what to do, but NumPy's arrays and handles do not. So the function is
copied, with stand-ins for those wherever its code can reach them: in its closure, defaults and
globals, in containers, and in the attributes that it names. Nothing of the user's is changed.
"""

import copy
import functools
import sys
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from startile._mods.numpy_arrays import CapturedArray
from startile._mods.traced import Trace
from startile.runtime import Handle
from startile.runtime.data.arrays import is_tensor

_LIBRARIES = frozenset({"numpy", "scipy", "torch", "startile", *sys.stdlib_module_names})
"""Their globals hold no array of the user's."""
_PLAIN = (type(None), bool, int, float, str, bytes, type, np.generic)
_LONGEST_CONTAINER = 1024


class Captures:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.read_by_numpy: list[np.ndarray] = []
        """The arrays from which the functions have computed something outside the program. A
        gradient would miss that."""
        self._copies: dict[int, Any] = {}

    def replaced(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """`value` itself if no array is within it. `names` are the attributes that code may use."""
        if isinstance(value, _PLAIN) or is_tensor(value):
            return value
        is_array = isinstance(value, np.ndarray | Handle) or any(
            hasattr(type(value), name) for name in ("__cuda_array_interface__", "__dask_graph__")
        )
        key: Any = id(value) if is_array or isinstance(value, FunctionType) else (id(value), names)
        if key not in self._copies:
            self._copies[key] = value, value  # For a cycle. Holding the value keeps its id unique.
            made = self._array(value) if is_array else self._copy(value, names)
            self._copies[key] = value, made
        return self._copies[key][1]

    def _array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return CapturedArray(self.trace, value, self.read_by_numpy)
        return self.trace.lift(value)

    def _copy(self, value: Any, names: frozenset[str]) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            parts = self._changed([value.__func__, value.__self__], names | _names(value.__func__))
            return MethodType(*parts) if parts else value
        if isinstance(value, functools.partial):
            parts = self._changed([value.func, value.args, value.keywords], _names(value.func))
            return functools.partial(parts[0], *parts[1], **parts[2]) if parts else value
        if isinstance(value, list | tuple | dict):
            return self._container(value, names) if len(value) <= _LONGEST_CONTAINER else value
        return self._object(value, names)

    def _function(self, function: FunctionType) -> FunctionType:
        names, cells = _names(function), function.__closure__ or ()
        is_users = str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES
        known = function.__globals__ if is_users else {}
        used = {name: known[name] for name in names if name in known}
        held = {n: cell.cell_contents for n, cell in enumerate(cells) if cell != CellType()}
        parts = self._changed([used, held, function.__defaults__, function.__kwdefaults__], names)
        if not parts:
            return function
        closure = [
            cell if parts[1].get(n) is held.get(n) else CellType(parts[1][n])
            for n, cell in enumerate(cells)
        ]
        namespace = function.__globals__ if parts[0] is used else function.__globals__ | parts[0]
        made = FunctionType(function.__code__, namespace, function.__name__, parts[2], (*closure,))
        made.__kwdefaults__ = parts[3]
        return made

    def _container(self, value: Any, names: frozenset[str]) -> Any:
        items = self._changed([*(value.values() if isinstance(value, dict) else value)], names)
        if not items:
            return value
        if isinstance(value, dict):
            (made := copy.copy(value)).update(zip(value, items, strict=True))
            return made
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def _object(self, value: Any, names: frozenset[str]) -> Any:
        """A shallow copy, in which the attributes that code names have been replaced."""
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES:
            return value
        pending = [*names, "__call__", "forward"]
        while pending:  # Its methods may name more.
            more = _names(getattr(type(value), pending.pop(), None)) - names
            names, pending = names | more, [*pending, *more]
        slots = [x for x in names if hasattr(getattr(type(value), x, None), "__objclass__")]
        held = {x: getattr(value, x) for x in slots if not callable(getattr(value, x, len))}
        shared = {x: getattr(type(value), x, None) for x in names}
        held |= {x: y for x, y in shared.items() if isinstance(y, np.ndarray | Handle)}
        held |= {x: y for x, y in getattr(value, "__dict__", {}).items() if x in names}
        if not (items := self._changed([*held.values()], names)):
            return value
        made = SimpleNamespace(**vars(value)) if isinstance(value, ModuleType) else copy.copy(value)
        for name, item in zip(held, items, strict=True):
            object.__setattr__(made, name, item)
        return made

    def _changed(self, values: list[Any], names: frozenset[str]) -> list[Any]:
        """The values replaced, or an empty list if they would all be the same."""
        found = [self.replaced(value, names) for value in values]
        return found if any(x is not y for x, y in zip(found, values, strict=True)) else []


def _names(function: Any) -> frozenset[str]:
    """The globals and attributes that a function's code names."""
    code = getattr(getattr(function, "fget", function), "__code__", None)
    return _names_in(code) if isinstance(code, CodeType) else frozenset()


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*inner)
