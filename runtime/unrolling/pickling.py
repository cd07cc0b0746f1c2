"""Pickling an object that holds handles. On a worker each becomes a stand-in that has no data."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.handle import Handle, view_of
from startile.runtime.lease import Lease
from startile.runtime.runtime import Runtime, state_of


class Framing(NamedTuple):
    """What a worker must know of one of the client's roots."""

    identity: tuple[int, tuple[int, ...], int, bool]
    dtype: np.dtype[Any]
    frame: tuple[int, ...]
    whole: Box
    """It has one element on an axis that is broadcast."""

    def box_of(self, layout: Layout) -> Box:
        pairs = zip(boxes.bounding_box(layout, self.frame), self.whole, strict=True)
        return tuple([(0, 1) if length == 1 else ends for ends, (_, length) in pairs])


def dumps(description: Any, framing_of: Callable[[View], Framing]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) is not Handle:
                return None
            return framing_of(view := view_of(value)), view.layout

    Pickler(file := io.BytesIO(), protocol=5).dump(description)
    return file.getvalue()


def loads(data: bytes, runtime: Runtime) -> tuple[Any, dict[Root, Framing]]:
    """The description, and the root of each stand-in."""
    leases: dict[int, Lease] = {}
    framings: dict[Root, Framing] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: tuple[Framing, Layout]) -> Handle:
            framing, layout = reference
            if (id := framing.identity[0]) not in leases:
                root = Root(id, framing.identity[1], framing.dtype)
                root.identity, framings[root] = framing.identity, framing
                leases[id] = Lease(runtime, state_of(runtime), root)
            return Handle(leases[id], View(leases[id].root, layout, None))

    return Unpickler(io.BytesIO(data)).load(), framings
