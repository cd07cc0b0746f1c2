"""Versions: what a box of a root held at one point of the program, and where that is now.

Two lifetimes are kept apart, and both end by reference counting. A `Version` says how to make the
value again, and lives as long as anything that was computed from it. A `Holding` keeps the value in
a worker's memory, and lives only while it is current, or some batch has yet to read it.
"""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from startile.runtime.cluster.checksums import BlockChecksums
from startile.runtime.cluster.program import Value
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box

if TYPE_CHECKING:
    from startile.runtime.cluster.batch import Batch
    from startile.runtime.cluster.transport import Key
    from startile.runtime.cluster.worker_state import WorkerState


class Location(NamedTuple):
    """Where a value is: a Dask key, and then the fields of a `Slot`."""

    key: "Key"
    item: int | np.dtype[Any]
    box: Box


@dataclass(slots=True, eq=False, weakref_slot=True)
class Version:
    """The value of a box. It comes from one of three sources: a `value` on the client, keys that
    are `kept` for good, or the batch that is its `origin`, with any others of its collective."""

    root: int
    box: Box
    itemsize: int
    value: Value | None = None
    kept: tuple[Location, ...] = ()
    origin: "tuple[Batch, ...] | None" = None
    rank: int = 0
    """Which batch of its origin writes it."""
    depth: float = 0.0
    """The length of the lineage behind it, in batches."""
    is_of_dask_array: bool = False
    """Whether it derives from one."""
    is_of_cache: bool = False
    """Whether its root is a `ReservedArray`, which may outgrow the client."""
    is_final: bool = False
    """Whether it is to stay as it is, and so is worth a checkpoint at once."""
    checksums: BlockChecksums | None = None
    """Set if its `value` is no copy but a view of a mapped file, which others can change."""
    number: int = field(default_factory=itertools.count().__next__)
    """By this a worker knows a value that it has seen before."""
    _holding: "weakref.ref[Holding] | None" = None

    @property
    def stays_on_workers(self) -> bool:
        """Whether it goes to the client only when asked for."""
        return self.is_of_dask_array or self.is_of_cache

    def nbytes(self, box: Box | None = None) -> int:
        return boxes.volume(self.box if box is None else box) * self.itemsize

    def held(self) -> "Holding | None":
        return None if self._holding is None else self._holding()

    def hold(self, ws: "WorkerState | None" = None) -> "Holding":
        if (holding := self.held()) is None:
            holding = Holding(self, ws)
            self._holding = weakref.ref(holding)
        return holding


@dataclass(slots=True, eq=False, weakref_slot=True)
class Holding:
    """A reference that keeps a version's key in a worker's memory, as a Dask future does."""

    version: Version
    ws: "WorkerState | None"
    """The worker on which the planner expects it. None means the client."""
    location: Location | None = None
    draft: Any = None
    """The batch that writes it, until that batch is sealed."""
    sealed_at: int = 0
    """The number of the batch that writes it, once that batch is sealed."""
    is_pending: bool = False
    """Whether that batch has yet to report."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Replica:
    """A box of a version, brought to another worker. It is only a cache."""

    box: Box
    ws: "WorkerState"
    location: Location | None = None


class Load(NamedTuple):
    """An input of a batch."""

    holding: Holding
    box: Box
    replica: Replica | None = None


def of_bytes(data: bytes) -> Holding:
    """Wrap a pickle as a version. It then travels as data does, so a large one stays out of the
    scheduler's graph."""
    return Version(-1, ((0, len(data)),), 1, (np.frombuffer(data, np.uint8), None)).hold()
