"""The part of a task's context that can travel to a worker.

A `ContextVar` cannot be pickled. So NumPy's error state and the decimal context travel by their own
interfaces, and any other variable by the name that a module has for it, if its value is plain data.
Other values, such as connections and a framework's own state, mean nothing in another process.
"""

import decimal
import functools
import importlib
import operator
import pickle
import sys
from contextlib import suppress
from contextvars import Context, ContextVar
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from startile.runtime.errors import ArgumentTypeError
from startile.runtime.failure import describe
from startile.runtime.footprint import PLAIN

_OWN_PACKAGES = ("__main__", "dask", "distributed", "startile")
"""Their variables describe the process that they are in."""
_MOST_LEVELS = 8


class ContextPickler:
    """Remembers the last context, since most tasks share theirs with the task before."""

    def __init__(self) -> None:
        self._last: tuple[tuple[Any, ...], bytes] | None = None

    def dumps(self, context: Context) -> bytes:
        items, last = (*context.keys(), *context.values()), self._last
        if last is None or len(last[0]) != len(items) or not all(map(operator.is_, last[0], items)):
            last = self._last = items, context.run(_dump_current, dict(context))
        return last[1]

    def forget(self) -> None:
        """Look at the values again, in case one was changed in place."""
        self._last = None


def load_context(data: bytes) -> Context:
    context = Context()
    context.run(_set_current, *pickle.loads(data))
    return context


def _dump_current(values: dict[ContextVar[Any], Any]) -> bytes:
    named = {
        name: value
        for variable, value in values.items()
        if _is_plain(value, _MOST_LEVELS) and (name := _name_of(variable))
    }
    try:
        return bytes(cloudpickle.dumps((np.geterr(), np.geterrcall(), decimal.getcontext(), named)))
    except Exception as error:
        raise ArgumentTypeError(
            f"np.errstate's call= cannot be sent to a cluster: {describe(error)}"
        ) from None


def _set_current(
    errors: dict[str, Any], call: Any, digits: decimal.Context, named: dict[tuple[str, str], Any]
) -> None:
    np.seterr(**errors)
    np.seterrcall(call)
    decimal.setcontext(digits)
    for (module, name), value in named.items():
        with suppress(ImportError):  # Then no codelet here can read the variable either.
            getattr(importlib.import_module(module), name).set(value)


def _is_plain(value: Any, levels: int) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict):
        items = value.items() if type(value) is dict else value
        return levels > 0 and all(_is_plain(item, levels - 1) for item in items)
    return type(value) in PLAIN


@functools.lru_cache(maxsize=256)
def _name_of(variable: ContextVar[Any]) -> tuple[str, str] | None:
    """The first module to have it as a global, and the name there."""
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if type(module) is ModuleType else ():
            if value is variable:
                is_own = module_name.partition(".")[0] in _OWN_PACKAGES
                return None if is_own else (module_name, name)
    return None
