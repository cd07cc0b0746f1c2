"""Telling whether data has been written since some moment, as a saved input must not have been."""

import numpy as np

from startile.runtime.data.arrays import unexpanded_index
from startile.runtime.data.overlap import aliases
from startile.runtime.data.root import Watch
from startile.runtime.handle import Handle, lease_of, view_of


def watch_writes(handle: Handle) -> Watch:
    """Start to watch for writes to the handle's elements."""
    lease_of(handle).state.is_watched = True
    return Watch(view_of(handle))


def has_had_writers(handle: Handle) -> bool:
    """Whether a write to its registered array was ever submitted, which may be unfinished."""
    root = view_of(handle).root
    return root.written or (root.shared and any(aliases(root, writes=False)))


def host_array(handle: Handle) -> np.ndarray | None:
    """The part of a registered array that it stands for, unless that is on a GPU."""
    return None if view_of(handle).root.residence else view_of(handle).array


def unexpanded(handle: Handle) -> Handle:
    """The handle with one element of each axis along which its array is broadcast."""
    array = view_of(handle).array
    return handle if array is None else handle[unexpanded_index(array)]
