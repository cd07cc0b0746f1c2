"""The two codelets that the runtime submits on its own account.

A task in a `reduce` mode works on a temporary, which a `reduce` task then folds into the handle.
Those follow each other in order of submission, so the result does not depend on placement.

A compiled graph runs a fold through its `lower` (see `graphs/numba_calls.py`), and has a `fill` of
its own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from startile.runtime.base.errors import ArgumentError
from startile.runtime.base.modes import Mode, Reduce
from startile.runtime.base.work import Work
from startile.runtime.tasks.codelet import Codelet


def identity_for(reduction: Reduce, dtype: np.dtype[Any]) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            identity = np.array(reduction.identity).astype(dtype)
        if not dtype.hasobject and (dtype.kind not in "biu" or identity == reduction.identity):
            return identity
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(f"the identity {reduction.identity!r} cannot be held in {dtype}")


@functools.lru_cache(maxsize=256)
def folding(mode: Mode) -> Codelet:
    assert mode.reduction is not None
    combine = mode.reduction.combine
    name = getattr(combine, "__name__", type(combine).__name__)
    codelet = Codelet("reduce", ("r", "rw"), cost=_passes(3))
    codelet.implementation("cpu", name=name)(_Fold(combine))
    return codelet


def _passes(count: int) -> Callable[..., Work]:
    return lambda shapes, dtypes, _: Work(bytes=count * math.prod(shapes[0]) * dtypes[0].itemsize)


class _Fold:
    def __init__(self, combine: Callable[[Any, Any], Any]) -> None:
        def fold(part: np.ndarray, total: np.ndarray) -> None:
            total[...] = combine(total, part)

        self._combine, self._fold = combine, fold

    def __call__(self, part: np.ndarray, total: np.ndarray) -> None:
        if isinstance(self._combine, np.ufunc):
            self._combine(total, part, out=total)
        elif (combined := self._combine(total, part)) is None:
            raise TypeError("combine(total, part) returned None, and must return the new total")
        else:
            total[...] = combined

    def lower(self, part: np.ndarray, total: np.ndarray) -> tuple[Any, list[Any]]:
        return self._fold, [np.atleast_1d(part), np.atleast_1d(total)]


def _fill(x: np.ndarray, *, value: bytes) -> None:
    x[...] = np.frombuffer(value, x.dtype)[0]


fill = Codelet("fill", ("w",), cost=_passes(1))
fill.implementation("cpu", name="fill")(_fill)
