"""An emulated GPU's memory. New memory is full of NaNs, and only live allocations can be found."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from startile.kernels.cuda.driver.pool import GRANULE_BYTES

_ALIGNMENT = 256


class Allocations:
    """Each lasts while an array refers to it."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[int, weakref.ref[np.ndarray]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(nbytes for nbytes, _ in list(self._live.values()))

    def new(self, size: int) -> np.ndarray:
        raw, live = np.full(size + _ALIGNMENT, 0xFF, np.uint8), self._live
        skip = -raw.ctypes.data % _ALIGNMENT
        start = raw.ctypes.data + skip
        live[start] = size, weakref.ref(raw, lambda _: live.pop(start))
        return raw[skip : skip + size]

    def held(self) -> list[np.ndarray | None]:
        """A list that keeps all the present allocations alive."""
        return [reference() for _, reference in list(self._live.values())]

    def find(self, address: int, nbytes: int) -> np.ndarray | None:
        for start, (size, reference) in list(self._live.items()):
            if start <= address <= start + size - nbytes and (raw := reference()) is not None:
                return raw[address - raw.ctypes.data :][:nbytes]
        return None


class MemoryPointer:
    def __init__(self, mem: np.ndarray, offset: int) -> None:
        self.mem, self.ptr = mem, mem.ctypes.data + offset

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.ptr - self.mem.ctypes.data + offset)


class MemoryPool:
    """It rounds sizes as CuPy's does, but keeps no idle blocks."""

    def __init__(self, allocator: Callable[[int], MemoryPointer]) -> None:
        self._allocator, self._sizes, self._keys = allocator, dict[int, int](), itertools.count()

    def total_bytes(self) -> int:
        return sum(list(self._sizes.values()))

    def free_bytes(self) -> int:
        return 0

    def free_all_blocks(self) -> None:
        pass

    def malloc(self, size: int) -> MemoryPointer:
        block = self._allocator(rounded := size + -size % GRANULE_BYTES)
        self._sizes[key := next(self._keys)] = rounded
        weakref.finalize(block.mem.base, self._sizes.pop, key)
        return block


class Array(np.ndarray):
    """What a codelet gets in place of a `cupy.ndarray`. NumPy works on it at once."""

    memory: Any = None

    def __array_finalize__(self, source: Any) -> None:
        self.memory = getattr(source, "memory", None)

    @property
    def data(self) -> Any:
        return MemoryPointer(self.memory, self.ctypes.data - self.memory.ctypes.data)
