"""The fused passes through cuDNN's SDPA, with our own small kernels on either side of it.

cuDNN hides a key by giving it a weight of zero, which lets its NaN through. And all that it keeps
of a row is the lse, which beside large scores has lost the sum. So a pass says whether its results
can be trusted, and if they cannot it has added nothing to a gradient.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.cuda.dispatch import MAX_INDEX
from startile.kernels.cuda.driver.gpu import Gpu
from startile.kernels.cuda.launches import Launch
from startile.kernels.cuda.operations import Args
from startile.kernels.cuda.parameters import Tile
from startile.kernels.tile import LSE, OPEN, STATS, Visibility

OLDEST_VERSION = 91801
"""9.18.1, whose support matrix the limits follow."""
LEAST_CAPABILITY = 80
SIZE_STEP = 8
"""Head sizes are multiples of this."""
MOST_GRAPHS = 256
"""On each GPU. A graph serves one set of shapes and strides."""

_LARGEST_LSE = 1024.0
"""Up to here float32 rounds an lse by less than a tenth of what float16 does to a weight."""
_ALIGNMENT_BYTES = 16
_HOST_ELEMENTS = 1 << 16
"""So few are as quickly read by the host as summed by another launch."""
_MOST_FOLDS = 64
_DATA_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT"}


def most_size(is_backward: bool, capability: int) -> int:
    """The largest head size. Hopper's backward pass alone goes as far as the forward one."""
    return 256 if capability // 10 in ((9,) if is_backward else (8, 9)) else 128


class Band(NamedTuple):
    """cuDNN's mask. Query i sees key j when -left < j - i - shift <= right, where None is no limit.
    The shift is keys - queries if the band is `from_bottom`, and otherwise zero."""

    left: int | None
    right: int | None
    from_bottom: bool

    @classmethod
    def of(cls, visible: Visibility) -> "Band":
        """Over the `seen_keys` of a tile that has no segments, and whose queries all see a key."""
        queries, keys, low, high, *_ = visible.tile(range(visible.queries), visible.seen_keys)
        shift = high if high == keys - queries else 0  # Causal masks have kernels of their own.
        left = None if low == -OPEN else 1 + shift - low
        return cls(left, None if high == OPEN else high - shift, shift > 0)


class Layout(NamedTuple):
    """Strides count elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Any) -> "Layout":
        """An axis of length 1 may have any stride, and gets the one that it would have if it
        enclosed the axes after it."""
        strides, extent = [], 1
        for length, nbytes in zip(array.shape[::-1], array.strides[::-1], strict=True):
            strides.append(nbytes // array.itemsize if length > 1 else extent)
            extent = max(extent, length * strides[-1])
        return cls(array.dtype.name, array.shape, tuple(reversed(strides)))


class Problem(NamedTuple):
    """All that a graph depends on."""

    is_backward: bool
    layouts: tuple[Layout, ...]
    """Of q, k, v, out and lse, or of q, k, v, out, dout, lse, dq, dk and dv."""
    band: Band
    scale: float

    def __str__(self) -> str:
        q, _, v, *_ = self.layouts
        direction = "backward" if self.is_backward else "forward"
        return f"cuDNN's {direction} graph ({q.dtype}, q {q.shape}, v {v.shape}, {self.band})"


class Graph:
    def __init__(self, handle: Any, problem: Problem) -> None:
        import cudnn

        types = [getattr(cudnn.data_type, _DATA_TYPES[x.dtype]) for x in problem.layouts]
        graph = cudnn.pygraph(
            io_data_type=types[0],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=handle,
        )
        names = ("q", "k", "v", "o", "dO", "stats") if problem.is_backward else ("q", "k", "v")
        inputs = {
            name: graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=kind, name=name)
            for name, x, kind in zip(names, problem.layouts, types, strict=False)
        }
        band, corners = problem.band, cudnn.diagonal_alignment
        options = {
            "attn_scale": problem.scale,
            "diagonal_alignment": corners.BOTTOM_RIGHT if band.from_bottom else corners.TOP_LEFT,
            "diagonal_band_left_bound": band.left,
            "diagonal_band_right_bound": band.right,
        }
        if problem.is_backward:
            outputs = graph.sdpa_backward(**inputs, **options)
        else:
            outputs = graph.sdpa(**inputs, **options, generate_stats=True)
        rest = slice(len(inputs), None)
        for tensor, x, kind in zip(outputs, problem.layouts[rest], types[rest], strict=True):
            tensor.set_output(True).set_data_type(kind)
            tensor.set_dim(list(x.shape)).set_stride(list(x.strides))
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self._graph, self._handle, self._tensors = graph, handle, [*inputs.values(), *outputs]
        self._workspace_bytes: int = graph.get_workspace_size()

    def start(self, gpu: Gpu, arrays: Sequence[Any]) -> None:
        """Bare addresses take the layouts that were declared, and need no name for bfloat16."""
        workspace = gpu.scratch((max(1, self._workspace_bytes),), np.uint8)
        addresses = {t: x.data.ptr for t, x in zip(self._tensors, arrays, strict=True)}
        self._graph.execute(addresses, workspace.data.ptr, handle=self._handle)


class _Library:
    """cuDNN on one GPU. It is used only inside `Gpu.running`, so by one thread at a time."""

    def __init__(self, gpu: Gpu) -> None:
        import cudnn

        if (version := cudnn.backend_version()) < OLDEST_VERSION:
            raise ImportError(f"cuDNN's version is {version}: install {OLDEST_VERSION} or later")
        self.handle = cudnn.create_handle()
        cudnn.set_stream(handle=self.handle, stream=gpu.stream.ptr)
        self.graphs: dict[Problem, Graph] = {}
        """The least recently used comes first."""


_libraries: weakref.WeakKeyDictionary[Gpu, _Library] = weakref.WeakKeyDictionary()


class Passes:
    """For one task. A pass takes its codelet's operands, and returns whether it is to be trusted.

    `prepare` loads and checks the kernels of some launches. `building` gives the block in which a
    new graph is built and first run.
    """

    def __init__(
        self,
        gpu: Gpu,
        prepare: Callable[[list[Launch]], object],
        building: Callable[[Problem], AbstractContextManager[None]],
    ) -> None:
        self._gpu, self._prepare, self._building = gpu, prepare, building

    def forward(self, operands: Sequence[Any], args: Args) -> bool:
        q, k, v, out, stats, *_ = operands
        gpu, tile = self._gpu, Tile.of(args)
        given = q, *_seen(tile, k, v)
        inputs = [x if _is_addressable(x) else self._compact(x, q.dtype) for x in given]
        is_direct = stats.shape[3] == 1 and out.dtype == q.dtype and _is_addressable(out)
        result = out if is_direct else gpu.scratch(out.shape, q.dtype)
        lse = gpu.scratch((*q.shape[:3], 1), stats.dtype)
        self._run(False, (*inputs, result, lse), tile)
        if not (self._is_moderate(lse) and self._is_finite(result)):
            return False
        if is_direct:
            gpu.copy_within(stats, lse)
        elif stats.shape[3] == STATS:
            self._launch("reopen", (result, lse, out, stats))
        else:
            state = gpu.scratch((*q.shape[:3], STATS), stats.dtype)
            self._launch("reopen", (result[..., :1], lse, out[..., :1], state))
            self._launch("merge", (result[None], state[None], out, stats, []))
        return True

    def backward(self, operands: Sequence[Any], args: Args) -> bool:
        """Given the whole row's lse and output, cuDNN gives this tile's part of each gradient. It
        wants a gradient laid out as its tensor is, so here all of them are compact."""
        q, k, v, out, dout, stats, _, dq, dk, dv, *_ = operands
        gpu, tile = self._gpu, Tile.of(args)
        lse = self._compact(stats[..., LSE : LSE + 1], stats.dtype)
        if not self._is_moderate(lse):
            return False
        inputs = [self._compact(x, q.dtype) for x in (q, *_seen(tile, k, v), out, dout)]
        parts = [gpu.scratch(x.shape, q.dtype) for x in inputs[:3]]
        self._run(True, (*inputs, lse, *parts), tile)
        if not all(map(self._is_finite, parts)):
            return False
        # All are made ready first, since a task that has begun to add cannot be run again.
        pairs = zip(parts, (dq, *_seen(tile, dk, dv)), strict=True)
        additions = [self._ready("total", (part[None], sums), first=False) for part, sums in pairs]
        gpu.start(additions)
        return True

    def _run(self, is_backward: bool, arrays: Sequence[Any], tile: Tile) -> None:
        gpu, layouts = self._gpu, tuple(map(Layout.of, arrays))
        problem = Problem(is_backward, layouts, Band.of(tile.visible), tile.scale)
        if (library := _libraries.get(gpu)) and problem in library.graphs:
            graph = library.graphs[problem] = library.graphs.pop(problem)
            graph.start(gpu, arrays)
            return
        with self._building(problem):
            library = _libraries[gpu] = _libraries.get(gpu) or _Library(gpu)
            graph = library.graphs[problem] = Graph(library.handle, problem)
            if len(library.graphs) > MOST_GRAPHS:
                del library.graphs[next(iter(library.graphs))]
            graph.start(gpu, arrays)

    def _compact(self, array: Any, dtype: Any) -> Any:
        if array.dtype == dtype and array.flags.c_contiguous and _is_aligned(array):
            return array
        copy = self._gpu.scratch(array.shape, dtype)
        if array.dtype == dtype:
            self._gpu.copy_within(copy, array)
        else:
            self._launch("total", (array[None], copy))
        return copy

    def _is_moderate(self, lse: Any) -> bool:
        return bool(np.abs(self._read(lse)).max() <= _LARGEST_LSE)

    def _is_finite(self, array: Any) -> bool:
        """A sum keeps whatever is not finite, so the array is folded until it is small. The folds
        overlap where their number does not divide the axis, by no more than doubles the work."""
        while math.prod(array.shape) > _HOST_ELEMENTS:
            shape = list(array.shape)
            axis = shape.index(length := max(shape[:3]))
            counts = range(2, min(length, _MOST_FOLDS) + 1)
            count = max(n for n in counts if n * (length % n) <= length)
            step = length // count
            shape[axis] = step + length % count
            strides = step * array.strides[axis], *array.strides
            folds = self._gpu.view(array.data, array.dtype, (count, *shape), strides, 0)
            array = self._gpu.scratch(tuple(shape), np.float32)
            self._launch("total", (folds, array))
        return bool(np.isfinite(self._read(array)).all())

    def _read(self, array: Any) -> np.ndarray:
        self._gpu.stream.synchronize()
        self._gpu.copy_out(found := np.empty(array.shape, array.dtype), array)
        return found

    def _launch(self, operation: str, operands: tuple[Any, ...]) -> None:
        self._gpu.start([self._ready(operation, operands, first=True)])

    def _ready(self, operation: str, operands: tuple[Any, ...], first: bool) -> Launch:
        capability = self._gpu.context.capability
        self._prepare(
            [launch := Launch.of(operation, "float32", capability, operands, {"first": first})]
        )
        return launch


def _seen(tile: Tile, *arrays: Any) -> list[Any]:
    keys = tile.visible.seen_keys
    return [x[:, :, keys.start : keys.stop] for x in arrays]


def _is_addressable(array: Any) -> bool:
    """Whether cuDNN can use it where it lies: in whole aligned rows, with axes that nest."""
    _, shape, strides = Layout.of(array)
    extent = shape[3]
    for stride, length in sorted(zip(strides[:3], shape[:3], strict=True)):
        if length > 1:
            if stride < extent or stride * array.itemsize % _ALIGNMENT_BYTES:
                return False
            extent += stride * (length - 1)
    return strides[3] == 1 and extent <= MAX_INDEX and _is_aligned(array)


def _is_aligned(array: Any) -> bool:
    return bool(array.data.ptr % _ALIGNMENT_BYTES == 0)
