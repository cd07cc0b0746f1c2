"""What the function of a collective's part is given on its worker."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.cluster.exchange import Exchange
from startile.runtime.cluster.program import Code, Program
from startile.runtime.cluster.resident import Input, Resident, Residents
from startile.runtime.devices import Device
from startile.runtime.engines.threads import ThreadEngine


class PartRun(NamedTuple):
    program: Program
    inputs: list[list[Input]]
    """For each of the program's buffers."""
    functions: list[tuple[Code, Any]]
    """Those that the client sent beside the part's own."""
    exchange: Exchange
    engine: ThreadEngine
    devices: Sequence[Device]
    """The worker's. The first is its CPU."""
    residents: Residents

    def outputs(self, buffers: Sequence[Resident], may_share: bool) -> list[list[np.ndarray]]:
        """The bundles of new versions, from the part's buffers."""
        for buffer in buffers:
            if buffer.buffer.is_written:
                buffer.note_writes()
        return [
            [buffers[n].output(box, version, may_share) for n, box, version in bundle]
            for bundle in self.program.bundles
        ]
