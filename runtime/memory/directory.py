"""The copies of one root, and which parts of each are valid.

A root has a *home* that holds all of it: the user's array, on the host or a GPU; the host's memory;
or under `memory_limit` the disk. Any other copy is a box of the root, stored compactly in C order.
In MSI's terms, an element is modified where one copy alone holds it, shared where several do, and
invalid elsewhere. One that no copy holds has yet to be written, or is being written now.
"""

import math
import mmap
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.boxmap import BoxMap
from startile.runtime.data.framing import FramedRoot
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, aligned
from startile.runtime.memory.mapped import MappedFile, advise
from startile.runtime.memory.nodes import Node

if TYPE_CHECKING:
    from startile.runtime.memory.transfer import Transfer

_MAPPED_BYTES = 1 << 16


class State(NamedTuple):
    valid: frozenset["Copy"] = frozenset()
    moving: frozenset["Transfer"] = frozenset()
    expected: frozenset[Node] = frozenset()
    """The nodes to which placed tasks will bring the box. Only estimates of transfers use this."""


class Directory(FramedRoot):
    def __init__(self, root: Root, first_use: Layout, home: Node) -> None:
        super().__init__(root, first_use)
        self.home = Copy(self, home, self.whole)
        self.copies: dict[tuple[Node, Box], Copy] = {}
        """Every copy other than the home, by its node and box."""
        holders = frozenset(() if root.owned else (self.home,))
        self.states = BoxMap(boxes.lengths(self.whole), State(holders))
        self.version = 0
        """Counts the updates of `states`. Until the next one, tasks that read the same box share
        what the first found out, however many states the box crosses."""
        self._last_holders: tuple[Box, dict[frozenset[Node], int]] | None = None
        self.mapping = None if root.array is None else MappedFile.of(root.array)
        self.extent: int | None = None
        """The offset in bytes of the root in the spill file, once it has a place there."""
        self.users = self.transfers = 0
        self.released = False

    def update(self, box: Box, change: Callable[[State], State]) -> None:
        self.version, self._last_holders = self.version + 1, None
        self.states.update(box, change)

    def bytes_by_holders(self, box: Box) -> dict[frozenset[Node], int]:
        """The bytes of `box` that have values, by the set of nodes that have or expect them."""
        if self._last_holders is None or self._last_holders[0] != box:
            nbytes: dict[frozenset[Node], int] = defaultdict(int)
            for part, (valid, moving, expected) in self.states.items(box):
                if valid:
                    nodes = [copy.node for copy in valid] + [t.destination.node for t in moving]
                    nbytes[expected.union(nodes)] += self.nbytes(part)
            self._last_holders = box, nbytes
        return self._last_holders[1]

    def strides(self, box: Box) -> list[int]:
        """The strides in bytes of a copy of `box`."""
        itemsize, compact = self.root.dtype.itemsize, Layout.whole(boxes.lengths(box)).strides
        return [0 if same else n * itemsize for n, same in zip(compact, self.repeats, strict=True)]

    def slabs(self, layout: Layout, nbytes: int) -> Iterator[tuple[Any, ...]]:
        """Indices that cover a view, halved until the box of each part has at most `nbytes`."""
        waiting = [tuple([slice(0, length) for length in layout.shape])]
        while waiting:
            part = layout.select(key := waiting.pop())
            if part.size <= 1 or self.nbytes(self.box_of(part)) <= nbytes:
                yield (*key, ...)
                continue
            reach = [(n - 1) * abs(step) for n, step in zip(part.shape, part.strides, strict=True)]
            axis = reach.index(max(reach))
            middle = key[axis].start + part.shape[axis] // 2
            for half in (slice(middle, key[axis].stop), slice(key[axis].start, middle)):
                waiting.append((*key[:axis], half, *key[axis + 1 :]))

    def is_home(self) -> bool:
        """Whether the home is up to date: it holds every value that some other copy holds."""
        states = (state for _, state in self.states.items(self.whole))
        return all(self.home in state.valid or not state.valid for state in states)

    def free(self) -> None:
        """Free the root's data now. Reference cycles would keep it until a garbage collection."""
        self.home.free()
        self.states, self._last_holders = BoxMap((), State()), None
        self.version += 1
        self.released = False  # There is nothing left to tidy.
        self.array = self.mapping = None
        del self.root


class Copy:
    """A buffer for one box of a root on one node. It is allocated when a thread first uses it."""

    __slots__ = (
        "_buffer",
        "_lock",
        "box",
        "directory",
        "last_valid",
        "nbytes",
        "node",
        "transfers",
        "users",
    )

    def __init__(self, directory: Directory, node: Node, box: Box) -> None:
        self.directory, self.node, self.box = directory, node, box
        self.nbytes = node.rounded_bytes(directory.nbytes(box))
        self.users = self.transfers = 0
        """The jobs and the transfers that use this copy. It is evicted only if both counts are
        0."""
        self.last_valid: tuple[Box, int] | None = None
        """The last box that was found valid here, and the directory's version then."""
        self._buffer: Any = None
        self._lock = threading.Lock()

    def modified(self) -> list[Box]:
        """The boxes that are valid in this copy and in no other."""
        only_here, states = frozenset((self,)), self.directory.states.items(self.box)
        return [box for box, state in states if state.valid == only_here]

    def part(self, box: Box) -> Any:
        directory = self.directory
        if self is directory.home and directory.array is not None:
            key: Any = (*(slice(*ends) for ends in box), ...)
            part, residence = directory.array[key], directory.root.residence
            return part if residence is None else residence.view(part)
        return self._array([low for low, _ in box], boxes.lengths(box), directory.strides(self.box))

    def view(self, layout: Layout) -> Any:
        """The array for a view of the root, as the view lies in this copy. An axis of the frame
        into which the view's strides carry is whole in the box, so they carry here as they do in
        the root."""
        frame, steps = self.directory.frame, self.directory.strides(self.box)
        strides = [
            _dot(boxes.digits(abs(stride), frame), steps) * (-1 if stride < 0 else 1)
            for stride in layout.strides
        ]
        return self._array(boxes.digits(layout.offset, frame), layout.shape, strides)

    def buffer(self) -> Any:
        with self._lock:
            if self._buffer is None:
                directory, device = self.directory, self.node.device
                allocate = device.allocate if device else _host_buffer
                is_home = self is directory.home
                self._buffer = directory.root.buffer() if is_home else allocate(self.nbytes)
            return self._buffer

    def free(self) -> None:
        self._buffer = None

    def _array(self, first: Sequence[int], shape: tuple[int, ...], strides: Sequence[int]) -> Any:
        directory, device = self.directory, self.node.device
        root, corner = directory.root, [low for low, _ in self.box]
        steps = directory.strides(self.box)
        offset = _dot(first, steps) - _dot(corner, steps)
        if device is None:
            return np.ndarray(shape, root.dtype, self.buffer(), offset, strides)
        return device.view(self.buffer(), root.dtype, shape, tuple(strides), offset)


def _host_buffer(nbytes: int) -> Any:
    """Allocate a buffer on the host. A large one bypasses `malloc`, which would keep it after it is
    freed and so exceed `memory_limit`."""
    if nbytes < _MAPPED_BYTES or not hasattr(mmap, "MAP_PRIVATE"):
        return aligned(nbytes)
    buffer = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    advise(buffer, "MADV_HUGEPAGE", 0, nbytes)
    return buffer


def _dot(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(map(math.prod, zip(one, other, strict=True)))
