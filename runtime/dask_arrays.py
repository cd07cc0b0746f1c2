"""`dask.array` in and out of any runtime. A cluster's part in it is in `cluster/arrays.py`."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from startile.runtime.arguments import parse_shape_and_dtype
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError
from startile.runtime.data.boxes import digits
from startile.runtime.data.layout import Layout
from startile.runtime.devices import NETWORK
from startile.runtime.handle import Handle, lease_of, view_of, whole_handle
from startile.runtime.state import RuntimeState

if TYPE_CHECKING:
    from startile.runtime.runtime import Runtime


def is_dask_array(value: Any) -> bool:
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(value, module.Array)


def futures_behind(array: Any) -> list[Any]:
    """The futures in its graph. They are looked for layer by layer, since the graph's own cache
    may still have those that a closing runtime has replaced."""
    distributed = sys.modules.get("distributed")
    return distributed.futures_of([*map(dict, array.dask.layers.values())]) if distributed else []


def register(runtime: "Runtime", state: RuntimeState, array: Any) -> Handle:
    if any(map(math.isnan, array.shape)):
        raise ArgumentError(
            "this dask.array has chunks of unknown size: call compute_chunk_sizes()"
        )
    if type(array._meta) is not np.ndarray:
        raise ArgumentTypeError(f"a dask.array's chunks must be NumPy's, not {type(array._meta)}")
    if 0 in array.shape:
        return runtime.empty(array.shape, array.dtype)
    if (cluster := state.cluster) is None:
        futures = futures_behind(array)
        values = array.compute(scheduler=futures[0].client if futures else None)
        return runtime.register(np.array(values))
    from startile.runtime.cluster import arrays

    root = state.new_root(*parse_shape_and_dtype(array.shape, array.dtype))
    root.chunks = array.chunks
    arrays.adopt(cluster, root, array, futures_behind(array))
    return whole_handle(runtime, state, root)


def export(handle: Handle, chunks: Any) -> Any:
    import dask.array

    state = lease_of(handle).state
    state.check_may_wait()
    handle.check("r")
    try:
        chunks = dask.array.core.normalize_chunks(chunks, handle.shape, dtype=handle.dtype)
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise ArgumentError(
            f"chunks={shown(chunks)} does not suit {handle!r}: {str(error)[:200]}"
        ) from None
    if state.cluster is None or 0 in handle.shape:
        return dask.array.from_array(handle.read(), chunks, name=False)
    from startile.runtime.cluster import arrays

    handle.wait()
    parts = [handle[(*[slice(*ends) for ends in box], ...)] for box in arrays.boxes_of(chunks)]
    return arrays.export(state.cluster, [view_of(part) for part in parts], chunks, handle.dtype)


def chunk_edges(handle: Handle) -> list[list[int]]:
    """For each axis, where it passes from one chunk into the next, if it is an axis of the root."""
    root, (offset, shape, strides) = view_of(handle).root, view_of(handle).layout
    if root.chunks is None or 0 in shape:
        return [[] for _ in shape]
    axes = zip(
        Layout.whole(root.shape).strides, digits(offset, root.shape), root.chunks, strict=True
    )
    of_root = {
        stride: [edge - start for edge in itertools.accumulate(lengths)]
        for stride, start, lengths in axes
        if sum(lengths) > 1
    }
    return [
        sorted({edge for edge in of_root.get(stride, ()) if 0 < edge < length})
        for length, stride in zip(shape, strides, strict=True)
    ]


def holders_of(handles: Sequence[Handle]) -> Sequence[str | None]:
    """For each of these views of one `dask.array`, the cluster's worker that has most of it."""
    cluster = lease_of(handles[0]).state.cluster if handles else None
    if cluster is None or view_of(handles[0]).root.chunks is None:
        return [None] * len(handles)
    from startile.runtime.cluster import arrays

    return arrays.holders_of(cluster, [*map(view_of, handles)])


def homes_of(handle: Handle) -> Mapping[int, str] | None:
    """The cluster's worker that is to keep each row of a `ReservedArray`. None for other data."""
    return view_of(handle).root.homes


def host_of(runtime: "Runtime") -> dict[str, str]:
    """For each memory node of a cluster, the worker that it belongs to."""
    return {x.node: x.node if x.upstream == NETWORK else x.upstream for x in runtime.devices}
