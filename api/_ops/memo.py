"""What has been worked out for a runtime, kept while that lives and up to a bound."""

import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

from startile.runtime import Runtime

V = TypeVar("V")


class Memo(dict[Hashable, V]):
    """A cache with a capacity in bytes. It starts afresh when it is full, which needs no lock and
    no work at a hit."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._load = capacity, 0

    def keep(self, key: Hashable, value: V, nbytes: int) -> V:
        """`nbytes` counts the key too. A value that is too large by itself is not kept."""
        if nbytes > self._capacity:
            return value
        if self._load + nbytes > self._capacity:
            self.clear()
            self._load = 0
        self._load += nbytes
        self[key] = value
        return value


class Memos(Generic[V]):
    """One for each runtime. No key or value may refer to the runtime, or it would never end."""

    def __init__(self, capacity: int) -> None:
        """Calls have more tasks on more workers, so the capacity is for each 16 of them."""
        self._capacity = capacity
        self._memos: weakref.WeakKeyDictionary[Runtime, Memo[V]] = weakref.WeakKeyDictionary()

    def __getitem__(self, runtime: Runtime) -> Memo[V]:
        try:
            return self._memos[runtime]
        except KeyError:
            workers = sum(device.workers for device in runtime.devices)
            return self._memos.setdefault(runtime, Memo(self._capacity * -(-workers // 16)))
