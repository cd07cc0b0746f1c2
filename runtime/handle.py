"""Handles: the user's names for data. Tasks take handles, and the runtime orders their uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from startile.runtime import reads
from startile.runtime.base import checks
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError
from startile.runtime.base.modes import MODES, READ, Mode
from startile.runtime.data.arrays import is_tensor, view_tensor
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.lease import Lease
from startile.runtime.memory.needs import Needs
from startile.runtime.state import RuntimeState

if TYPE_CHECKING:
    from startile.runtime.runtime import Runtime

MAX_TILES = 1 << 22


class Handle:
    """An array, or a view of one, that tasks can use. Get one from a `Runtime`."""

    __slots__ = ("_lease", "_view")

    def __init__(self, lease: Lease, view: View) -> None:
        self._lease, self._view = lease, view

    @property
    def runtime(self) -> "Runtime":
        return cast("Runtime", self._lease.runtime)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.layout.shape

    @property
    def ndim(self) -> int:
        return len(self._view.layout.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.root.dtype

    # Views

    def __getitem__(self, key: Any) -> "Handle":
        if type(key) is not tuple:
            key = (key,)
        view = self._view
        layout, array = view.layout.select(key), view.array
        if array is not None:  # With no axis left, only an Ellipsis keeps NumPy's result a view.
            array = array[key if layout.shape or Ellipsis in key else (*key, ...)]
        return Handle(self._lease, View(view.root, layout, array))

    def reshape(self, *shape: Any) -> "Handle":
        """A view of another shape. Raises where NumPy would copy."""
        lengths = checks.integers("shape", shape[0] if len(shape) == 1 else shape, at_least=-1)
        try:
            layout = self._view.layout.reshape(lengths)
            return self._derive(layout, lambda array: array.reshape(lengths, copy=False))
        except ValueError as error:
            raise ArgumentError(f"cannot view shape {self.shape} as {lengths}: {error}") from None

    def transpose(self, *axes: Any) -> "Handle":
        """A view with its axes permuted, or by default reversed."""
        order = checks.integers("axes", axes[0] if len(axes) == 1 else axes)
        order = order or tuple(reversed(range(self.ndim)))
        return self._derive(self._view.layout.transpose(order), lambda a: a.transpose(order))

    def partition(self, tile_shape: Any) -> np.ndarray:
        """A grid of views, as an array of handles. Edge tiles are ragged; -1 takes a whole axis."""
        tile = checks.integers("tile_shape", tile_shape, at_least=-1)
        if len(tile) != self.ndim or 0 in tile:
            raise ArgumentError(
                f"tile_shape {tile} needs a positive length, or -1, for each axis of {self.shape}"
            )
        steps = [
            max(n, 1) if step == -1 else step for step, n in zip(tile, self.shape, strict=True)
        ]
        counts = [-(-n // step) for step, n in zip(steps, self.shape, strict=True)]
        if np.prod(counts, dtype=float) > MAX_TILES:
            raise ArgumentError(f"tile_shape {tile} cuts {self.shape} in over {MAX_TILES:,} tiles")
        grid = np.empty(counts, object)
        for index in np.ndindex(*counts):
            grid[index] = self[
                *(slice(i * n, (i + 1) * n) for i, n in zip(index, steps, strict=True))
            ]
        return grid

    def overlaps(self, other: "Handle") -> bool:
        """Whether the two handles have an element in common."""
        if not isinstance(other, Handle):
            raise ArgumentTypeError(f"overlaps takes a handle, not a {type(other).__name__}")
        return self._view.overlaps(other._view)

    # Data

    def check(self, mode: str) -> None:
        """Raise now what submitting a task that uses this handle in `mode` would raise."""
        if mode not in ("r", "w", "rw"):
            raise ArgumentError(f"mode must be 'r', 'w' or 'rw', not {shown(mode)}")
        view = use(self, self._lease.state, MODES[mode])
        if MODES[mode].reads and self._lease.state.recording() is None:
            reads.check([reads.Access(view, "this", writes=False)])

    @contextmanager
    def acquire(self, mode: str = "r") -> Iterator[np.ndarray]:
        """Borrow the data, ordered like a task with this mode. Use the array only in the block."""
        self.check(mode)
        with self._lease.state.borrow(self._view, MODES[mode]) as array:
            yield array

    def wait(self) -> None:
        """Wait for the tasks that write this data. Raises if one of them failed."""
        self._lease.state.wait_for(use(self, self._lease.state, READ))

    def read(self) -> np.ndarray:
        """Wait for the tasks that write this data, and return a copy of it."""
        values = np.empty(self.shape, self.dtype)
        for key in slabs_of(self):
            with self[key].acquire("r") as array:
                values[key] = array
        return values

    def write(self, array: Any) -> None:
        """Wait for the tasks that use this data, and overwrite it. Broadcasts as NumPy does."""
        if is_tensor(array):
            array = view_tensor("the array to write", array)
        try:
            if type(array) in (int, float, complex):  # Python's numbers take the handle's dtype.
                array = np.array(array, np.result_type(array, self.dtype))
            values = np.broadcast_to(array, self.shape)
        except (ValueError, OverflowError) as error:
            raise ArgumentError(f"cannot write these values to {self!r}: {error}") from None
        if not np.can_cast(values.dtype, self.dtype, "same_kind"):
            raise ArgumentTypeError(
                f"cannot write {values.dtype} values to {self!r}: cast them first"
            )
        for key in slabs_of(self):
            with self[key].acquire("w") as destination:
                destination[...] = values[key]

    def to_dask(self, chunks: Any = "auto") -> Any:
        """Wait for the tasks that write this data, and return a copy of it as a `dask.array`. On a
        cluster, its chunks stay on the workers."""
        from startile.runtime.dask_arrays import export  # That imports this module.

        return export(self, chunks)

    def discard(self) -> None:
        """Give up the whole root: its memory is freed once the submitted tasks are through."""
        if self._view.layout.size != self._view.root.size:
            raise ArgumentError(f"{self!r} is part of a larger handle: discard that one")
        self._lease.end()

    def _derive(self, layout: Layout, same_view: Callable[[np.ndarray], np.ndarray]) -> "Handle":
        array = self._view.array
        view = View(self._view.root, layout, None if array is None else same_view(array))
        return Handle(self._lease, view)

    def __repr__(self) -> str:
        return f"<Handle {self.dtype}{list(self.shape)}>"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentTypeError(f"{self!r} is not an array: call its read()")

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(f"{self!r} cannot be copied: pass handles to submit by position")


_ONLY_HANDLES = {Handle}


def whole_handle(runtime: "Runtime", state: RuntimeState, root: Root) -> Handle:
    """The first handle of a new root."""
    return Handle(Lease(runtime, state, root), View(root, Layout.whole(root.shape), root.array))


def view_of(handle: Handle) -> View:
    return handle._view


def lease_of(handle: Handle) -> Lease:
    return handle._lease


def use(handle: Handle, state: RuntimeState, mode: Mode) -> View:
    """The handle's view. Raises unless the runtime with this state may use it in this mode."""
    lease = handle._lease
    root = lease.root
    if lease.state is not state:
        raise ArgumentError(
            f"{handle!r} belongs to another runtime: register the data with this one"
        )
    in_doubt = not root.referenced or lease.read_only or root.shared
    if in_doubt and (objection := lease.objection(mode)):
        raise ArgumentError(f"{handle!r} {objection}")
    if mode.writes and not root.written:
        state.registrations.note_write(root)
    return handle._view


def slabs_of(handle: Handle) -> Iterator[tuple[Any, ...]]:
    """Indices that cover the handle, in parts that fit easily under `memory_limit`."""
    state = handle._lease.state
    limit, view = state.settings.limit_bytes, use(handle, state, READ)
    needs = None if limit is None else Needs.of([view], [READ], state.topology)
    if limit is None or not needs or not needs.all:
        return iter([(...,)])
    directory = needs.all[0].directory
    counts = view.root.owned or directory.mapping is not None
    return directory.slabs(view.layout, limit // 4) if counts else iter([(...,)])


def handle_list(argument: Any) -> list[Handle]:
    if type(argument) is list and _ONLY_HANDLES.issuperset(map(type, argument)):
        return argument
    is_grid = isinstance(argument, np.ndarray) and argument.dtype == object
    items = list(argument.flat) if is_grid else argument
    if not isinstance(items, list | tuple) or not all(isinstance(item, Handle) for item in items):
        raise ArgumentTypeError(
            f"a task takes handles or lists of handles, not this {type(argument).__name__}: "
            "register arrays first, and pass other values in args="
        )
    return list(items)
