"""A recorded run with one cause of lost time removed, for `trace/diagnosis.py` to simulate."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from startile.runtime.devices import Device, Link

_FREE_LINK = Link(0.0, 1e30)
_ANY_BYTES = 1 << 60


class Remedy(NamedTuple):
    """What a simulation does differently from the run. By default, nothing."""

    policy: str | None = None
    transfers_are_free: bool = False
    has_no_overhead: bool = False
    program_never_waits: bool = False
    skips_compiling: bool = False
    skips_declined: bool = False
    predicts_exactly: bool = False
    skips_probes: bool = False
    has_any_memory: bool = False
    overlaps_commutes: bool = False
    has_no_dependencies: bool = False
    shares_tasks: bool = False
    """Each device is one worker with the speed of all."""

    def devices(self, recorded: Sequence[Device]) -> tuple[Device, ...]:
        def changed(device: Device) -> Device:
            if self.shares_tasks:
                return dataclasses.replace(device, workers=1)
            if self.transfers_are_free and device.link is not None:
                peer_link = device.peer_link and _FREE_LINK
                return dataclasses.replace(device, link=_FREE_LINK, peer_link=peer_link)
            if self.has_any_memory and device.memory_bytes is not None:
                return dataclasses.replace(device, memory_bytes=_ANY_BYTES)
            return device

        return tuple(map(changed, recorded))


BY_NAME = {
    None: Remedy(),
    "free transfers": Remedy(transfers_are_free=True),
    "no overhead": Remedy(has_no_overhead=True),
    "a program that never pauses or waits": Remedy(program_never_waits=True),
    "nothing to compile": Remedy(skips_compiling=True),
    "no declined attempts": Remedy(skips_declined=True),
    "exact predictions": Remedy(predicts_exactly=True),
    "no probes": Remedy(skips_probes=True),
    "unlimited memory": Remedy(has_any_memory=True),
    "commuting tasks at the same time": Remedy(overlaps_commutes=True),
    "no dependencies": Remedy(has_no_dependencies=True),
    "each task shared among its device's workers": Remedy(shares_tasks=True),
    "dmdas": Remedy("dmdas"),
    "eager": Remedy("eager"),
}
