"""What the function of a collective's part is given on its worker."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from startile.runtime.cluster.exchange import Exchange
from startile.runtime.cluster.program import Code, Program
from startile.runtime.cluster.resident import Input, Residents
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
