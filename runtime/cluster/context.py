"""The part of a task's context that can travel to a worker.

A `ContextVar` cannot be pickled. So NumPy's error state and the decimal context travel by their own
interfaces, and any other variable by the name under which a module keeps it.
"""

import decimal
import importlib
import itertools
import operator
import pickle
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from types import ModuleType
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from startile.runtime.base.errors import ArgumentTypeError, StateError
from startile.runtime.tasks.failure import describe

_OWN_PACKAGES = ("__main__", "dask", "distributed", "startile")
"""The variables of these packages describe the process that they are in, so they are not sent."""

_Name = tuple[str, str]
"""A module, and the dotted path to a variable in it."""

_MOST_NAMES = 4096
_names: dict[ContextVar[Any], _Name | None] = {}


class ContextPickler:
    """Remembers the last context, since most tasks share theirs with the task before."""

    def __init__(self) -> None:
        self._last: tuple[tuple[Any, ...], bytes] | None = None

    def dumps(self, context: Context) -> bytes:
        items, last = (*context.keys(), *context.values()), self._last
        if last is None or len(last[0]) != len(items) or not all(map(_is_same, last[0], items)):
            last = self._last = items, context.run(_dump_current, dict(context))
        return last[1]

    def forget(self) -> None:
        """Look at the values again, in case one was changed in place."""
        self._last = None


def _is_same(one: Any, other: Any) -> bool:
    """Each task has a copy of the decimal context, so those are compared by value."""
    if one is other:
        return True
    return type(one) is type(other) is decimal.Context and repr(one) == repr(other)


def load_context(data: bytes) -> Context:
    context = Context()
    context.run(_set_current, *pickle.loads(data))
    return context


class _Unavailable:
    """Stands for a value that could not travel, so that a codelet cannot use a default unawares."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise StateError(self._message)

    __getattr__ = __bool__ = __eq__ = __call__ = __getitem__ = __iter__ = __str__ = _refuse
    __float__ = __index__ = __array__ = _refuse


def _dump_current(values: dict[ContextVar[Any], Any]) -> bytes:
    named: dict[_Name, bytes | str] = {}
    values = {
        variable: value
        for variable, value in values.items()
        if type(value).__name__ != "PyCapsule" and type(value) is not decimal.Context
    }  # Those two have interfaces of their own.
    names = _names_of(values)
    for variable, value in values.items():
        if name := names[variable]:
            try:
                named[name] = cloudpickle.dumps(value)
            except Exception as error:
                named[name] = describe(error)
    try:
        return bytes(cloudpickle.dumps((np.geterr(), np.geterrcall(), decimal.getcontext(), named)))
    except Exception as error:
        raise ArgumentTypeError(
            f"np.errstate's call= cannot be sent to a cluster: {describe(error)}"
        ) from None


def _set_current(
    errors: dict[str, Any], call: Any, digits: decimal.Context, named: dict[_Name, bytes | str]
) -> None:
    np.seterr(**errors)
    np.seterrcall(call)
    decimal.setcontext(digits)
    for (module, path), pickled in named.items():
        with suppress(ImportError, AttributeError):  # Then no codelet here can read it either.
            variable = operator.attrgetter(path)(importlib.import_module(module))
            variable.set(_load_value(f"{module}.{path}", pickled))


def _load_value(name: str, pickled: bytes | str) -> Any:
    """Unpickle a variable's value. A string in place of the pickle says why there is none."""
    if isinstance(pickled, bytes):
        try:
            return pickle.loads(pickled)
        except Exception as error:
            pickled = describe(error)
    return _Unavailable(f"the context variable {name} could not be sent to this worker: {pickled}")


def _names_of(variables: Collection[ContextVar[Any]]) -> dict[ContextVar[Any], _Name | None]:
    """The name by which another process finds each variable: a module's global, or an attribute of
    one. One search serves all, since it is slow and `torch.compile` leaves hundreds of them."""
    global _names
    known = _names
    if wanted := {id(variable): variable for variable in variables if variable not in known}:
        known = {} if len(known) > _MOST_NAMES else known
        known = known | {variable: _names.get(variable) for variable in variables}
        modules = [(name, x) for name, x in list(sys.modules.items()) if type(x) is ModuleType]
        direct = ((module, path, x) for module, one in modules for path, x in _attributes(one))
        for module, path, value in itertools.chain(direct, _nested(modules)):
            if id(value) in wanted:
                is_own = module.partition(".")[0] in _OWN_PACKAGES
                known[wanted.pop(id(value))] = None if is_own else (module, path)
                if not wanted:
                    break
        _names = known
    return known


def _nested(modules: list[tuple[str, ModuleType]]) -> Iterator[tuple[str, str, Any]]:
    """The context variables among the attributes of modules' globals, each with its module and
    path. A global that many modules import is looked at once."""
    seen: dict[int, Any] = {}
    for module, one in modules:
        for outer, holder in _attributes(one):
            if id(holder) not in seen and type(holder) is not ModuleType:
                seen[id(holder)] = holder
                for inner, x in _attributes(holder):
                    if type(x) is ContextVar:
                        yield module, f"{outer}.{inner}", x


def _attributes(holder: Any) -> list[tuple[str, Any]]:
    """An object's attributes, read without running its code, since a lazy proxy would load
    itself."""
    try:
        return list(object.__getattribute__(holder, "__dict__").items())
    except (AttributeError, TypeError):
        return []
