"""What passes between the client and the workers.

Data is immutable there. A Dask key holds a *bundle* of values, and a value is a box of a root. Its
elements travel as unsigned integers of the same size, since Dask hangs on a dtype that a worker
cannot import.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.data import boxes
from startile.runtime.data.arrays import raw, raw_dtype
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.tasks.job import RunDetails
from startile.runtime.trace import TransferRecord

Value = tuple[np.ndarray, np.ndarray | None]
"""Elements, and a mask of those that a failed task left unwritten. The mask travels with the data,
so that workers skip the readers of a failure without asking the client."""
Bundle = tuple[Value, ...]


class Slot(NamedTuple):
    """Where a task finds a value among its Dask arguments."""

    argument: int
    item: int | np.dtype[Any]
    """The value's index in a bundle. A dtype means that the argument is a chunk of a
    `dask.array`."""
    box: Box

    def take(self, arguments: Sequence[Any], box: Box) -> Value:
        """Return `box` of the value, as a view where possible."""
        bundle, key = arguments[self.argument], within(box, self.box)
        if isinstance(self.item, np.dtype):
            chunk = np.asarray(bundle).astype(self.item, casting="same_kind", copy=False)
            if chunk.shape != boxes.lengths(self.box):
                raise ValueError(
                    f"a chunk of a dask.array is {chunk.shape}, "
                    f"where its chunks say {boxes.lengths(self.box)}"
                )
            part = raw(chunk)[key]
            return part if chunk.flags.c_contiguous else part.copy(), None
        elements, spoiled = bundle[self.item]
        return elements[key], None if spoiled is None else spoiled[key]


class Buffer(NamedTuple):
    """A box of a root, as a batch's tasks share it."""

    root: int
    frame: tuple[int, ...]
    box: Box
    dtype: np.dtype[Any]
    initial: np.ndarray | None
    is_written: bool
    order: tuple[int, ...] | None
    """The order of the axes in a registered array's memory, which a codelet may rely on. None means
    C order."""

    @property
    def nbytes(self) -> int:
        return boxes.volume(self.box) * self.dtype.itemsize

    def assemble(self, loads: Sequence[tuple[Box, Value]]) -> np.ndarray:
        """Return the buffer's raw elements. They are a copy, unless the buffer is only read and one
        load has them all."""
        if not self.is_written and len(loads) == 1 and loads[0][0] == self.box:
            whole = loads[0][1][0]
            if axis_order(whole if self.order is None else whole.transpose(self.order)) is None:
                return whole
        order = self.order or tuple(range(len(self.box)))
        stored = blank(tuple([self.box[axis] for axis in order]), self.dtype, self.initial)
        elements = stored.transpose(np.argsort(order).tolist())
        for box, (values, _) in loads:
            elements[within(box, self.box)] = values
        return elements


class Chunk(NamedTuple):
    """A view, to be handed to the user as part of a `dask.array`."""

    buffer: Buffer
    layout: Layout


class Pattern(NamedTuple):
    """What tasks of one signature have in common."""

    name: str
    dtypes: tuple[Any, ...]
    modes: tuple[str, ...]
    list_lengths: tuple[int | None, ...]
    returns: bool
    pinned: int | None


class Program(NamedTuple):
    """A batch of tasks, in an order that they may run in. Integers index the other fields."""

    buffers: list[Buffer]
    loads: list[tuple[int, Box, int]]
    """Into which buffer each input goes, and where, and the number of its version."""
    views: list[tuple[int | None, Layout, np.dtype[Any]]]
    patterns: list[Pattern]
    steps: list[tuple[int, list[int], dict[str, Any] | bytes | None, bytes]]
    """A pattern, views, args and a pickled context. Args that are not plain are pickled too."""
    bundles: list[list[tuple[int, Box, int]]]
    """The outputs, as `loads` has the inputs."""
    args: Any = None
    """For a part of a collective, which has a function in place of steps."""


class Code(NamedTuple):
    """An implementation, as a worker gets it."""

    digest: bytes
    compiles: bool
    reports: bool
    pickle: Slot


class Team(NamedTuple):
    """The workers of one attempt at a collective."""

    name: str
    rank: int
    """Which of them this one is."""
    peers: str
    """The address and the session of each, with spaces between. Text is the quickest to pickle."""
    timeout_seconds: float


class PartFailed(Exception):
    """A collective cannot succeed. `args` has a description, and more if a task has failed."""


class Call(NamedTuple):
    """One attempt to run a program."""

    session: str
    batch: int
    device: int
    program: Slot
    codes: list[Code]
    """One for each pattern."""
    loads: list[Slot]
    failed_steps: frozenset[int]
    """The steps that fail without running."""
    is_inline: bool
    """Whether the batch's outputs and its `BatchResult` are to share one key."""
    is_isolated: bool
    """Whether to run one step at a time, alone in the process, and log each on the scheduler
    first."""
    team: Team | None = None
    """If the batch is a part of a collective."""


class Execution(NamedTuple):
    """A step that ran. Its fields after the first are those of a `TaskJob`."""

    thread: int
    start: float
    end: float
    details: RunDetails | None = None
    """None stands for `NO_DETAILS`."""
    held_bytes: int | None = None


class Arrival(NamedTuple):
    """A key that Dask has brought to the worker."""

    name: Any
    start: float
    end: float
    nbytes: int
    """The size of the whole transfer, which may have brought other keys too."""


class BatchResult(NamedTuple):
    """What a worker reports of a batch. Times are by the worker's `perf_counter`."""

    executions: list[Execution | None]
    """One for each step, or None for a step that did not run."""
    errors: dict[int, bytes]
    """The pickled exception of each step that raised."""
    arrivals: list[Arrival]
    transfers: list[TransferRecord]
    """Transfers to and from the worker's devices. They have the worker's own names for memory
    nodes, and step numbers in place of task ids."""
    answer: bytes = b""
    """What the function of a collective's part returned, pickled."""


def axis_order(array: np.ndarray) -> tuple[int, ...] | None:
    """The array's axes, outermost in memory first. None if that is C order. An axis of length 1 or
    stride 0 keeps its position."""
    axes = [i for i, step in enumerate(array.strides) if step and array.shape[i] > 1]
    if (ranked := sorted(axes, key=lambda axis: -abs(array.strides[axis]))) == axes:
        return None
    moved = dict(zip(axes, ranked, strict=True))
    return tuple([moved.get(axis, axis) for axis in range(array.ndim)])


def compact(elements: np.ndarray) -> np.ndarray:
    return elements if elements.flags.forc else elements.copy("K")


def within(box: Box, outer: Box) -> tuple[Any, ...]:
    """The index of `box` in an array that holds `outer`."""
    return (*[slice(a - c, b - c) for (a, b), (c, _) in zip(box, outer, strict=True)], ...)


def blank(box: Box, dtype: np.dtype[Any], initial: np.ndarray | None) -> np.ndarray:
    """Raw elements for a box that no task has written."""
    elements = np.empty(boxes.lengths(box), raw_dtype(dtype))
    if initial is not None:
        elements[...] = raw(initial)
    return elements


def view_in(
    elements: np.ndarray, box: Box, frame: tuple[int, ...], layout: Layout
) -> tuple[Layout, np.ndarray]:
    """Find a view of a root in `elements`, which holds `box` of that root.

    Return the view's layout there, and its elements. A broadcast axis has one element in the box,
    which serves for all.
    """
    lengths = boxes.lengths(box)
    first = [
        digit - low if high - low > 1 else 0
        for digit, (low, high) in zip(boxes.digits(layout.offset, frame), box, strict=True)
    ]
    moves = [
        [digit if step > 0 else -digit for digit in boxes.digits(abs(step), frame)]
        for step in layout.strides
    ]

    def dot(index: Sequence[int], steps: Sequence[int]) -> int:
        return sum([i * s for i, s, n in zip(index, steps, lengths, strict=True) if n > 1])

    compact = Layout.whole(lengths).strides
    local = Layout(dot(first, compact), layout.shape, tuple([dot(m, compact) for m in moves]))
    corner = elements[(*[slice(i, None) for i in first], ...)]  # type: ignore[arg-type]
    strides = [dot(move, elements.strides) for move in moves]
    return local, np.lib.stride_tricks.as_strided(corner, layout.shape, strides)
