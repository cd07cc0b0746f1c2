"""The geometry of a view: which elements of its root it holds, and in what order.

Elements are numbered in the root's logical C order, however the root lies in memory.
"""

import functools
import math
import operator
from types import EllipsisType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError, StartileError

_MOST_AXES = 64


class BadIndexError(StartileError, IndexError, ValueError):
    """An index is out of range. Being an `IndexError`, it also ends iteration over a handle."""


class Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def whole(shape: tuple[int, ...]) -> "Layout":
        strides, stride = [], 1
        for length in reversed(shape):
            strides.append(stride)
            stride *= length or 1
        return Layout(0, shape, tuple(strides[::-1]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def select(self, key: tuple[Any, ...]) -> "Layout":
        """NumPy's basic indexing: integers, slices, None and one Ellipsis."""
        offset, old_shape, old_strides = self
        shape: list[int] = []
        strides: list[int] = []
        axis = 0
        try:
            for item in key:
                if type(item) is slice:
                    start, stop, step = item.indices(old_shape[axis])
                    if step == 1:
                        shape.append(stop - start if stop > start else 0)
                        strides.append(old_strides[axis])
                    else:
                        shape.append(len(range(start, stop, step)))
                        strides.append(old_strides[axis] * (step if shape[-1] > 1 else 1))
                elif item is None:
                    shape.append(1)
                    strides.append(0)
                    continue
                elif item is Ellipsis:
                    skipped = _ellipsis_axes(key, len(old_shape))
                    shape += old_shape[axis : axis + skipped]
                    strides += old_strides[axis : axis + skipped]
                    axis += skipped
                    continue
                else:
                    start = range(old_shape[axis])[_plain_integer(item)]
                offset += start * old_strides[axis]
                axis += 1
        except (IndexError, ValueError):
            raise BadIndexError(f"{shown(key)} is not an index into shape {old_shape}") from None
        except TypeError:
            raise ArgumentTypeError(
                f"a handle is indexed by integers, slices, None and ..., not {shown(key)}: "
                "anything else would need a copy"
            ) from None
        if len(shape) + len(old_shape) - axis > _MOST_AXES:
            raise BadIndexError(f"this index gives over {_MOST_AXES} axes, which NumPy cannot hold")
        return Layout(offset, (*shape, *old_shape[axis:]), (*strides, *old_strides[axis:]))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def transpose(self, axes: tuple[int, ...]) -> "Layout":
        ndim = len(self.shape)
        if sorted(axis + ndim * (axis < 0) for axis in axes) != list(range(ndim)):
            raise ArgumentError(
                f"axes {axes} are not a permutation of the {ndim} axes of this handle"
            )
        shape, strides = (tuple([field[axis] for axis in axes]) for field in self[1:])
        return Layout(self.offset, shape, strides)

    def reshape(self, shape: tuple[int, ...]) -> "Layout":
        """Raises NumPy's ValueError if the sizes differ or a copy would be needed."""
        reshaped = self.phantom().reshape(shape, copy=False)
        return Layout(self.offset, reshaped.shape, reshaped.strides)

    def phantom(self) -> np.ndarray:
        """An array of bytes with this geometry and no memory behind it: never look inside."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": "|u1", "version": 3}
        address = 4096 + self.offset
        return np.asarray(
            SimpleNamespace(__array_interface__=interface | {"data": (address, True)})
        )

    def of(self, flat: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        """This view of a root whose elements lie in order in the buffer `flat`."""
        itemsize = dtype.itemsize
        if 0 in self.shape:
            return np.ndarray(self.shape, dtype, flat)
        strides = [stride * itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, flat, self.offset * itemsize, strides)


def _ellipsis_axes(key: tuple[Any, ...], ndim: int) -> int:
    kinds = [*map(type, key)]
    named = len(key) - 1 - kinds.count(NoneType)
    if named > ndim or kinds.count(EllipsisType) > 1:
        raise IndexError
    return ndim - named


def _plain_integer(item: Any) -> int:
    if isinstance(item, bool | np.ndarray):  # To NumPy these mean a copy.
        raise TypeError
    return operator.index(item)
