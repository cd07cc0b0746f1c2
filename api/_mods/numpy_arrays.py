"""The stand-in for a NumPy array that a function captures.

It takes traced indices, and so do the arrays that NumPy computes from it. It is no subclass of
`ndarray`, so that nothing can read the elements without being noticed.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from startile._mods.traced import Trace, Traced


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


class CapturedArray(NDArrayOperatorsMixin):
    def __init__(self, trace: Trace, array: np.ndarray, reads: list[np.ndarray]) -> None:
        """The array is added to `reads` whenever NumPy is given it."""
        self.original, self._trace, self._reads = array, trace, reads
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.size = array.size

    def __len__(self) -> int:
        return len(self.original)

    def __getitem__(self, key: Any) -> Any:
        if _holds_traced(key):
            return self._trace.lift(self)[key]
        return self._call(np.ndarray.__getitem__, self, key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array_"):  # NumPy must ask `__array__`.
            raise AttributeError(name)
        if callable(method := getattr(type(self.original), name)):
            return functools.partial(self._call, method, self)
        return self._call(getattr, self, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._unwrapped(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if _holds_traced(args):
            return NotImplemented
        return self._call(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(function, *args, **kwargs)

    __bool__, __float__, __int__, __index__ = map(
        _forwarded, ("__bool__", "__float__", "__int__", "__index__")
    )

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _holds_traced((*args, *kwargs.values())):
            return self._trace.call(function.__name__, *args, **kwargs)
        keywords = {name: self._unwrapped(x) for name, x in kwargs.items()}
        found = function(*self._unwrapped(args), **keywords)
        is_array = isinstance(found, np.ndarray)
        return CapturedArray(self._trace, found, self._reads) if is_array else found

    def _unwrapped(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._unwrapped, value))
        if not isinstance(value, CapturedArray):
            return value
        self._reads.append(value.original)
        return value.original


def _holds_traced(value: Any) -> bool:
    return any(isinstance(x, Traced) for x in (value if isinstance(value, tuple) else (value,)))
