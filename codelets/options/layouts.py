"""Viewing an array or a handle as (batch, heads, rows, columns), whatever the caller's layout."""

from typing import TypeVar

import numpy as np

from startile.runtime import Handle

Viewable = TypeVar("Viewable", Handle, np.ndarray)


def four_axes(handle: Viewable) -> Viewable:
    missing = 4 - handle.ndim
    return handle[(None,) * missing] if missing else handle


def as_bhld(handle: Viewable, layout: str) -> Viewable:
    handle = four_axes(handle)
    return handle if layout == "bhld" else handle.transpose(0, 2, 1, 3)
