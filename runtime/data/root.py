"""A root is one array, the user's or the runtime's. A view is a rectangular part of a root."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from startile.runtime.base import forks
from startile.runtime.base.modes import SCRATCH, Mode
from startile.runtime.data.boxes import bounding_box
from startile.runtime.data.boxindex import BoxIndex
from startile.runtime.data.cells import Cell
from startile.runtime.data.layout import Layout
from startile.runtime.data.overlap import KnownAliases, Neighbourhood, shares_memory
from startile.runtime.data.resident import Residence
from startile.runtime.data.spoilage import Spoilage
from startile.runtime.data.unwritten import Unwritten
from startile.runtime.data.usage import Usage

ALIGNMENT_BYTES = 64
_watching = forks.lock()


class Root:
    """One array. A *registered* root is the user's `array`. An *owned* root has none: the runtime
    allocates it at first use, and fills it with `initial` if that is given."""

    def __init__(
        self,
        id: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        array: np.ndarray | None = None,
        initial: np.ndarray | None = None,
    ) -> None:
        self.shape, self.dtype, self.array, self.initial = shape, dtype, array, initial
        self.identity = (id, shape, dtype.itemsize, array is None)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.counted_bytes = self.nbytes
        """What the budget counts for it. That is less for a `ReservedArray`."""
        self.broadcast = array is not None and 0 in array.strides
        self.owned = array is None
        self.usage = Usage(shape)
        self.spoilage: Spoilage | None = None
        self.unwritten: Unwritten | None = None
        """Which elements have no value yet. Only a root from `Runtime.empty` has this, until it is
        full."""
        self.neighbourhood: Neighbourhood | None = None
        """The registered roots whose ranges of addresses touch this one's."""
        self.known_aliases: dict[bool, KnownAliases] = {}
        self.shared = False
        """Whether the root has ever had a neighbour, and so may have aliases."""
        self.written = False
        """Whether a write to the root has ever been submitted or acquired."""
        self.referenced = True
        """Whether a handle can still submit tasks on it."""
        self.users = 0
        """The number of unfinished tasks on the root, if it is owned."""
        self.reserved = False
        """Whether the budget has admitted the root's memory."""
        self.watches: BoxIndex[Watch] | None = None
        self.residence: Residence | None = None
        """Where the registered array is, if that is on a GPU. Then `array` is a `Phantom`."""
        self.chunks: tuple[tuple[int, ...], ...] | None = None
        """On a cluster, the chunks of the `dask.array` that the root was registered from."""
        self.homes: dict[int, str] | None = None
        """For a `ReservedArray` on a cluster, the worker that is to keep each row in use."""
        self._buffers: list[np.ndarray] = []

    def buffer(self) -> np.ndarray:
        if not self._buffers:  # If two workers get here at once, the first to append wins.
            self._buffers.append(self._new_buffer())
            del self._buffers[1:]
        return self._buffers[0]

    def use_buffer(self, buffer: np.ndarray) -> None:
        """Give an owned root its bytes, before anything uses it."""
        self._buffers = [buffer]

    def free(self) -> None:
        self._buffers, self.spoilage = [], None

    def _new_buffer(self) -> np.ndarray:
        zeroed = self.initial is not None and not any(self.initial.tobytes())
        buffer = aligned(self.nbytes, zeroed)
        if self.initial is not None and not zeroed:
            buffer.view(self.dtype)[...] = self.initial
        return buffer


Region = tuple[tuple[int, tuple[int, ...], int, bool], int, tuple[int, ...], tuple[int, ...], Any]
"""A view as the trace remembers it, holding no data: the root's (id, shape, itemsize, owned), the
fields of the layout, and if the root is broadcast the view's strides in memory."""


def region_bytes(region: Region) -> int:
    """The bytes that a region takes in memory. A broadcast axis counts as one element."""
    (_, _, itemsize, _), _, shape, _, strides = region
    if strides is not None:
        shape = tuple(n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True))
    return math.prod(shape) * itemsize


class View:
    __slots__ = ("array", "cells", "cells_version", "layout", "region", "root", "spec")

    def __init__(self, root: Root, layout: Layout, array: np.ndarray | None) -> None:
        """`array` is the same view of a registered root's array."""
        self.root, self.layout, self.array = root, layout, array
        offset, shape, strides = layout
        self.spec = (shape, root.dtype)
        in_memory = array.strides if root.broadcast and array is not None else None
        self.region: Region = (root.identity, offset, shape, strides, in_memory)
        self.cells: Sequence[Cell] | None = ()
        """Cached by the root's `Usage`: the cells of the view, or None if they are many."""
        self.cells_version = -1

    def overlaps(self, other: "View") -> bool:
        if self.array is not None and other.array is not None:
            return shares_memory(self.array, other.array)
        same_root = self.root is other.root
        return same_root and shares_memory(self.layout.phantom(), other.layout.phantom())

    def note_write(self) -> None:
        """Tell the root's watches that the view is to be written."""
        if (watches := self.root.watches) is not None and self.layout.size:
            with _watching:
                near = watches.meeting(bounding_box(self.layout, self.root.shape))
            for watch in near:
                watch.written = watch.written or self.overlaps(watch.view)

    def ndarray(self, mode: Mode) -> np.ndarray:
        """The view as an array for a task. Each call makes a new object, so no task can alter
        another's."""
        if mode is SCRATCH:
            return np.empty(*self.spec)
        if self.array is None:
            array = self.layout.of(self.root.buffer(), self.root.dtype)
        else:
            array = self.array.view()
        if not mode.writes:
            array.setflags(False)  # type: ignore[call-arg]  # As write=False, at half the cost.
        return array


class Watch:
    """`written` becomes true once a write to any element of the view is submitted or acquired."""

    def __init__(self, view: View) -> None:
        self.view, self.written = view, False
        if view.layout.size:
            with _watching:
                view.root.watches = view.root.watches or BoxIndex()
                view.root.watches.add(bounding_box(view.layout, view.root.shape), self)


def aligned(nbytes: int, zeroed: bool = False) -> np.ndarray:
    return aligned_part((np.zeros if zeroed else np.empty)(nbytes + ALIGNMENT_BYTES, np.uint8))


def aligned_part(raw: np.ndarray) -> np.ndarray:
    """All but `ALIGNMENT_BYTES` of some bytes, from the first aligned one on."""
    nbytes = len(raw) - ALIGNMENT_BYTES
    start = -raw.ctypes.data % ALIGNMENT_BYTES
    return raw[start : start + nbytes]
