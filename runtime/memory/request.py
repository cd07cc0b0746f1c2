"""A data request: the copies that a job holds on one memory node, and the arrays that they give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from startile.runtime.base.modes import SCRATCH, Mode
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import View
from startile.runtime.devices import Device
from startile.runtime.memory.directory import Copy
from startile.runtime.memory.needs import Needs
from startile.runtime.memory.nodes import Node


@dataclass(slots=True, eq=False)
class DataRequest:
    job: int
    """The id of the job."""
    views: Sequence[View]
    modes: Sequence[Mode]
    needs: Needs
    node: Node
    urgent: bool
    """True if a worker or a thread waits for the data, and False for a prefetch."""
    writes_back: bool
    """Whether the job only waits for the data to be up to date at home, and needs no other copy."""
    copies: list[Copy] | None = None
    """The copy for each of `needs.all`, once they are reserved."""
    extra_bytes: int = 0
    """Bytes reserved besides the copies: for scratch, and for the pages of mapped arrays."""
    waits: int = 0
    """The number of transfers that must end before the request is looked at again."""
    error: BaseException | None = None
    eviction_error: BaseException | None = field(default=None, init=False)
    """The error that kept modified data from being evicted for this request, if any."""
    begun: bool = False
    scratch: dict[int, Any] = field(default_factory=dict)
    """Scratch buffers that are already allocated on a device, by the index of their view."""

    def arrays(self) -> list[Any]:
        """The array for each of the job's views, in the node's memory."""
        assert self.copies is not None
        copies = iter(self.copies)
        views = enumerate(zip(self.views, self.modes, self.needs.of_views, strict=True))
        return [
            self._array(view, mode, next(copies) if need else None, self.scratch.get(place))
            for place, (view, mode, need) in views
        ]

    def take_scratch(self, device: Device) -> None:
        self.scratch = {
            place: device.allocate(view.layout.size * view.root.dtype.itemsize)
            for place, (view, mode) in enumerate(zip(self.views, self.modes, strict=True))
            if mode is SCRATCH
        }

    def drop_mapped_pages(self) -> None:
        if self.node.device is None and self.node.capacity_bytes < math.inf:
            for need in self.needs.all:
                if (directory := need.directory).mapping is not None:
                    directory.mapping.drop(directory.home.part(need.box))

    def _array(self, view: View, mode: Mode, copy: Copy | None, buffer: Any) -> Any:
        (shape, dtype), device = view.spec, self.node.device
        if copy is None and device is None:
            array = np.empty(shape, dtype)
        elif copy is None:
            assert device is not None
            strides = tuple([n * dtype.itemsize for n in Layout.whole(shape).strides])
            if buffer is None:
                buffer = device.allocate(math.prod(shape) * dtype.itemsize)
            array = device.view(buffer, dtype, shape, strides, 0)
        elif copy is copy.directory.home:
            if view.root.residence is None or view.array is None:
                return view.ndarray(mode)
            array = view.root.residence.view(view.array)
        else:
            array = copy.view(view.layout)
        if mode.reads and not mode.writes and isinstance(array, np.ndarray):
            array.setflags(write=False)
        return array
