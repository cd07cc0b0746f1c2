"""The client's map of a root: which version each part will have once all planned tasks have run,
and which workers have replicas of it.

A write never changes a version. It makes a new one, so a batch can always be run again.
"""

import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from startile.runtime.base.modes import Mode
from startile.runtime.cluster.checksums import BlockChecksums
from startile.runtime.cluster.program import Buffer, axis_order, within
from startile.runtime.cluster.versions import Holding, Replica, Version
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState
from startile.runtime.data import boxes
from startile.runtime.data.arrays import raw
from startile.runtime.data.boxes import Box
from startile.runtime.data.boxmap import BoxMap
from startile.runtime.data.framing import FramedRoot
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root
from startile.runtime.memory.mapped import MappedFile
from startile.runtime.tasks.job import Job
from startile.runtime.tasks.states import DONE

_CACHED_USES = 1 << 14
_MOST_REPLICAS = 1 << 14
FRAGMENTS, FRAGMENT_BYTES = 32, 1 << 16
"""A box that is read from this many small versions is stored again as one."""


class State(NamedTuple):
    """What is known of one part of a root. A part that has no holding and is not at home has yet to
    be written."""

    holding: Holding | None = None
    is_home: bool = False
    """Whether the registered array has this part's current values."""
    replicas: frozenset[Replica] = frozenset()
    expected: frozenset[WorkerState | RemoteDevice] = frozenset()
    """The workers that will get replicas, for tasks that the policy has queued for them, and the
    devices that will have a copy in their own memory."""
    checksums: BlockChecksums | None = None
    """Of the registered array, as it was when this part was written back to it."""


class Use(NamedTuple):
    """A job's access to a box of a root."""

    replica_map: "ReplicaMap"
    box: Box
    reads: bool
    writes: bool


class ReplicaMap(FramedRoot):
    def __init__(self, root: Root, first_use: Layout) -> None:
        super().__init__(root, first_use)
        self.states = BoxMap(boxes.lengths(self.whole), State(is_home=not root.owned))
        self.users = 0
        """How many jobs have yet to be bound to this root's versions."""
        self.is_released = False
        self._uses: dict[tuple[Layout, Mode], Use] = {}
        self._readers: dict[Box, Job | None] = {}
        array = self.array
        self._is_file = array is not None and not array.flags.writeable and _is_mapped(array)
        self._order = None if array is None else axis_order(array)

    def use(self, layout: Layout, mode: Mode) -> Use:
        if (use := self._uses.get((layout, mode))) is None:
            if len(self._uses) >= _CACHED_USES:
                self._uses.clear()
            use = self._uses[layout, mode] = Use(self, *self.access(layout, mode))
        return use

    def version(self, box: Box) -> Version:
        root = self.root
        return Version(
            root.identity[0], box, root.dtype.itemsize, is_of_cache=root.homes is not None
        )

    def pieces(self, box: Box) -> list[tuple[Box, State]]:
        """The parts of `box` that have values.

        A part that is only in the registered array is first copied into a new version, so every
        state returned has a holding.
        """
        found = self.states.items(box)
        for _, state in found:
            if state.holding is None:
                break
        else:
            return found
        if any(state.holding is None and state.is_home for _, state in found):
            self._forget_fragments(found)
        for part, state in self.states.items(box):
            if state.holding is None and state.is_home:
                self._snapshot(part)
        return [piece for piece in self.states.items(box) if piece[1].holding is not None]

    def home(self, box: Box) -> np.ndarray:
        """The raw elements of `box` in the registered array."""
        assert self.array is not None
        elements: np.ndarray = raw(self.array)[within(box, self.whole)]
        return elements

    def set(self, box: Box, state: State) -> None:
        self.states.put(box, state)

    def written_back(self, box: Box) -> None:
        """The registered array is now up to date there. Its checksums will show whether the workers
        still are, once the user has had it."""
        for part, state in self.states.items(box):
            if not state.is_home:
                is_wanted = self.root.referenced and state.holding is not None
                sums = BlockChecksums(self.home(part), part) if is_wanted else None
                self.set(part, state._replace(is_home=True, checksums=sums))

    def expect(self, box: Box, place: WorkerState | RemoteDevice) -> None:
        self.states.update(box, lambda s: State(*s[:3], s.expected | {place}, s.checksums))

    def add_replica(self, replica: Replica) -> None:
        self.states.update(replica.box, lambda s: State(*s[:2], s.replicas | {replica}, *s[3:]))

    def drop_replica(self, replica: Replica) -> None:
        gone, ws = {replica}, {replica.ws}
        self.states.update(
            replica.box, lambda s: State(*s[:2], s.replicas - gone, s.expected - ws, s.checksums)
        )

    def check_snapshots(self, box: Box, reader: Job | None) -> None:
        """Forget the versions in `box` that the registered array no longer matches.

        The user may change the array whenever no task is left to read it, so a box is compared
        again once its last `reader` has ended.
        """
        if self.array is None:
            return
        if len(self._readers) >= _CACHED_USES:
            self._readers.clear()
        previous, self._readers[box] = self._readers.get(box), reader
        if previous is not None and previous.state is not DONE:
            return
        for part, state in self.states.items(box):
            if state.is_home and state.holding is not None and self._differs(state, part, reader):
                self.set(part, State(is_home=True))

    def buffer(self, box: Box, is_written: bool) -> Buffer:
        root = self.root
        return Buffer(
            root.identity[0], self.frame, box, root.dtype, root.initial, is_written, self._order
        )

    def dissolve(self) -> None:
        self._uses.clear()
        self._readers.clear()
        self.states = BoxMap(boxes.lengths(self.whole), State())

    def _forget_fragments(self, found: list[tuple[Box, State]]) -> None:
        """If many small snapshots lie together, as appended rows do, let one take their place."""
        small = [
            part
            for part, state in found
            if state.is_home and self.nbytes(part) < FRAGMENT_BYTES
            if state.holding is None or state.holding.version.nbytes() < FRAGMENT_BYTES
        ]
        if len(small) >= FRAGMENTS:
            for part in small:
                self.set(part, State(is_home=True))

    def _differs(self, state: State, part: Box, reader: Job | None) -> bool:
        """Whether the array's `part` is no longer what its version holds."""
        assert state.holding is not None
        version = state.holding.version
        if (checksums := state.checksums or version.checksums) is not None:
            return checksums.has_changed(part, reader)
        if version.value is None:
            return True
        return not np.array_equal(version.value[0][within(part, version.box)], self.home(part))

    def _snapshot(self, box: Box) -> None:
        """Make a version from the registered array.

        It is a copy, since recovery may need these values after the user has changed the array. A
        file that is mapped for reading may be larger than memory, so only its checksums are kept.
        """
        version, elements = self.version(box), self.home(box)
        version.value = elements if self._is_file else elements.copy("K"), None
        version.checksums = BlockChecksums(elements, box) if self._is_file else None
        holding = version.hold()
        self.states.update(box, lambda s: State(holding, *s[1:4]))


def _is_mapped(array: np.ndarray) -> bool:
    """Whether the array is a file mapped read-only. A read-only view of a writable map is not."""
    mapping = MappedFile.of(array)
    return mapping is not None and memoryview(mapping.pages).readonly


class Replicas:
    """The replicas on one worker. Once they exceed its capacity, the oldest are dropped."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._bytes = capacity_bytes, 0
        self._queue: deque[tuple[weakref.ref[ReplicaMap], weakref.ref[Replica], int]] = deque()

    def add(self, replica_map: ReplicaMap, replica: Replica) -> None:
        replica_map.add_replica(replica)
        self._queue.append(
            (weakref.ref(replica_map), weakref.ref(replica), replica_map.nbytes(replica.box))
        )
        self._bytes += self._queue[-1][2]
        while self._bytes > self._capacity_bytes or len(self._queue) > _MOST_REPLICAS:
            its_map, oldest, nbytes = self._queue.popleft()
            self._bytes -= nbytes
            if (owner := its_map()) is not None and (evicted := oldest()) is not None:
                owner.drop_replica(evicted)
