"""Telling whether data has been written since some moment, as a saved input must not have been."""

import numpy as np

from startile.runtime.data.arrays import unexpanded_index
from startile.runtime.data.overlap import aliases
from startile.runtime.data.root import Watch
from startile.runtime.handle import Handle


def watch_writes(handle: Handle) -> Watch:
    """Start to watch for writes to the handle's elements."""
    handle.runtime._watched = True
    return Watch(handle._view)


def has_had_writers(handle: Handle) -> bool:
    """Whether a write to its registered array was ever submitted, which may be unfinished."""
    root = handle._view.root
    return root.written or (root.shared and any(aliases(root, writes=False)))


def host_array(handle: Handle) -> np.ndarray | None:
    """The part of a registered array that it stands for, unless that is on a GPU."""
    return None if handle._view.root.residence else handle._view.array


def unexpanded(handle: Handle) -> Handle:
    """The handle with one element of each axis along which its array is broadcast."""
    array = handle._view.array
    return handle if array is None else handle[unexpanded_index(array)]
