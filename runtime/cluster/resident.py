"""What a worker keeps from one batch to the next, so that it need not be put together again.

A *resident* buffer knows which version each of its parts holds. The next batch with that buffer
copies in only the parts that differ, and a device keeps its copy of the others. All this is a
cache: the values themselves are in Dask's keys.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from startile.runtime.cluster.program import Buffer, Value, blank, within
from startile.runtime.data import boxes
from startile.runtime.data.arrays import raw
from startile.runtime.data.boxes import Box
from startile.runtime.data.boxmap import BoxMap
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root
from startile.runtime.engines.engine import Engine
from startile.runtime.memory.directory import Directory, State

_UNWRITTEN, _UNKNOWN = -1, -2
"""In place of a version's number."""
_MOST_ENTRIES = 1 << 14
_IDLE_SECONDS = 60.0


class Input(NamedTuple):
    """A part of a buffer, as a batch is to find it."""

    box: Box
    version: int
    value: Value


class Resident:
    def __init__(self, buffer: Buffer, engine: Engine) -> None:
        self.buffer, self._engine = buffer, engine
        self.root = Root(buffer.root, boxes.lengths(buffer.box), buffer.dtype, np.empty(0))
        self.root.array, self.root.broadcast = None, False
        self._versions = BoxMap(self.root.shape, _UNKNOWN)
        self.is_private = False
        """Whether its array belongs to no Dask key, and so may be changed."""

    @property
    def nbytes(self) -> int:
        return self.root.nbytes if self.is_private else 0

    @property
    def elements(self) -> np.ndarray:
        assert self.root.array is not None
        return raw(self.root.array)

    def load(self, buffer: Buffer, inputs: Sequence[Input], must_copy: bool = False) -> None:
        """Make it hold these inputs, and its root's initial value elsewhere. With `must_copy`, its
        array is its own even if one input would serve."""
        self.buffer, wanted = buffer, BoxMap(self.root.shape, _UNWRITTEN)
        for box, version, _ in inputs:
            wanted.put(self._local(box), version)
        changed = [x for x in inputs if self._differs(self._local(x.box), x.version)]
        parts = wanted.items(boxes.whole(self.root.shape)) if buffer.initial is not None else ()
        blanks = [box for box, x in parts if x == _UNWRITTEN and self._differs(box, x)]
        if self.is_private:
            for box in blanks:
                self.elements[within(box, boxes.whole(self.root.shape))] = blank(
                    (), buffer.dtype, buffer.initial
                )
            for box, _, (values, _) in changed:
                self.elements[within(box, buffer.box)] = values
        else:
            loads = [(box, value) for box, _, value in inputs]
            elements = (buffer._replace(is_written=True) if must_copy else buffer).assemble(loads)
            self.root.array = elements.view(buffer.dtype)
            self.is_private = len(inputs) != 1 or elements is not inputs[0].value[0]
        self._versions = wanted
        if self._engine.core.topology is not None:
            stale = [*blanks, *(self._local(x.box) for x in changed)]
            self._engine.atomically(partial(self._update_devices, stale))

    def output(self, box: Box, version: int, may_share: bool) -> np.ndarray:
        """The elements of a new version. With `may_share`, one that is the whole array is no copy.
        Call `note_writes` first."""
        self._versions.put(self._local(box), version)
        elements: np.ndarray = self.elements[within(box, self.buffer.box)]
        if may_share and elements.size == self.root.size:
            self.is_private = False
            return elements
        return elements.copy("K")

    def note_writes(self) -> None:
        self._versions = BoxMap(self.root.shape, _UNKNOWN)

    def rest(self) -> None:
        """Let go of an array that is a Dask key's, so that Dask can free it."""
        if not self.is_private:
            self.root.array = None
            if (directory := self._directory()) is not None:
                directory.array = None

    def close(self) -> None:
        """Free its copies on devices, with nothing written back."""
        if self._directory() is not None:
            self._engine.atomically(partial(self._update_devices, [boxes.whole(self.root.shape)]))
            self._engine.release(self.root)

    def _local(self, box: Box) -> Box:
        pairs = zip(box, self.buffer.box, strict=True)
        return tuple([(low - start, high - start) for (low, high), (start, _) in pairs])

    def _differs(self, box: Box, version: int) -> bool:
        return any(held != version for _, held in self._versions.items(box))

    def _directory(self) -> Directory | None:
        topology = self._engine.core.topology
        return None if topology is None else topology.directories.get(self.root)

    def _update_devices(self, stale: list[Box]) -> None:
        root, topology = self.root, self._engine.core.topology
        assert topology is not None
        if (directory := self._directory()) is None:  # Its frame must stay the client's.
            topology.directories[root] = Directory(root, Layout.whole(root.shape), topology.host)
            return
        directory.array, at_home = root.array, State(frozenset((directory.home,)))
        for box in stale:
            directory.update(box, lambda _: at_home)


class Kept(Protocol):
    @property
    def nbytes(self) -> int: ...
    def close(self) -> None: ...


class Residents:
    """What is kept, up to some bytes and for a minute or so. A user takes an entry out, so no two
    share one."""

    def __init__(self, capacity_bytes: int) -> None:
        self.nbytes, self._capacity_bytes = 0, capacity_bytes
        self._entries: OrderedDict[Hashable, tuple[Kept, int, float]] = OrderedDict()
        self._lock = threading.RLock()

    def take(self, key: Hashable) -> Any:
        with self._lock:
            kept, nbytes, _ = self._entries.pop(key, (None, 0, 0.0))
            self.nbytes -= nbytes
            return kept

    def put(self, key: Hashable, kept: Kept) -> None:
        with self._lock:
            if (other := self.take(key)) is not None:
                other.close()
            self._entries[key] = kept, kept.nbytes, perf_counter()
            self.nbytes += kept.nbytes
            self.trim()

    def drop(self, is_unwanted: Callable[[Hashable], bool]) -> None:
        with self._lock:
            for key in [*filter(is_unwanted, self._entries)]:
                self.take(key).close()

    def trim(self) -> None:
        with self._lock:
            while self._entries:
                key, (_, _, used) = next(iter(self._entries.items()))
                is_full = self.nbytes > self._capacity_bytes or len(self._entries) > _MOST_ENTRIES
                if not is_full and perf_counter() - used < _IDLE_SECONDS:
                    return
                self.take(key).close()
