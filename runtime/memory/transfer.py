"""A transfer: one box of a root on its way between two copies."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.devices import DISK
from startile.runtime.devices.device import holds_ndarrays
from startile.runtime.memory.directory import Copy
from startile.runtime.memory.disk import SpillFile
from startile.runtime.memory.nodes import Route


@dataclass(slots=True, eq=False)
class Transfer:
    source: Copy | None
    """The copy to read from. None to fill the box with the root's initial value."""
    destination: Copy
    box: Box
    route: Route
    reason: str
    """"fetch", "prefetch", "evict" or "write back"."""
    job: int | None
    is_stale: bool = False
    """Whether the source may have been changed by the user, or dropped, since it started."""
    start: float = 0.0
    end: float = 0.0

    @property
    def nbytes(self) -> int:
        return self.destination.directory.nbytes(self.box)

    @property
    def predicted_seconds(self) -> float:
        return self.route.link.seconds(self.nbytes)

    def perform(self, spill: SpillFile | None) -> None:
        source, destination, box = self.source, self.destination, self.box
        directory = destination.directory
        root = directory.root
        if source is None:
            assert root.initial is not None
            _put(destination, box, np.broadcast_to(root.initial, boxes.lengths(box)))
        elif DISK in (source.node.name, destination.node.name):
            assert spill is not None
            assert directory.extent is not None
            place = directory.extent, directory.frame, box, root.dtype
            if source is directory.home:
                spill.read(*place, lambda part, array: _put(destination, part, array))
            else:
                spill.write(*place, lambda part, array: _get(source, part, array))
        elif (device := source.node.device) is None or holds_ndarrays(device):
            _put(destination, box, source.part(box))
        elif source.node is destination.node:
            device.copy_within(destination.part(box), source.part(box))
        elif self.route.direct:
            _get(source, box, destination.part(box))
        else:  # Between two devices, and with no home on the host to pass through.
            _get(source, box, values := np.empty(boxes.lengths(box), root.dtype))
            _put(destination, box, values)
        if spill is not None and directory.mapping is not None:
            directory.mapping.drop(directory.home.part(box))


def _put(copy: Copy, box: Box, values: np.ndarray) -> None:
    if copy.node.device is None:
        copy.part(box)[...] = values
    else:
        copy.node.device.copy_in(copy.part(box), values)


def _get(copy: Copy, box: Box, into: Any) -> None:
    if copy.node.device is None:
        into[...] = copy.part(box)
    else:
        copy.node.device.copy_out(into, copy.part(box))
