"""What a plan may know of a runtime: nominal figures that are the same in every run."""

import math
from typing import NamedTuple

from startile.codelets.declarations import flash
from startile.runtime import ArgumentError, Runtime


class Resources(NamedTuple):
    workers: int
    flops_per_second: float
    """Of the average worker."""
    room_bytes: float = math.inf
    """What one task's data may take, so that each worker can hold a second while it runs one."""
    node_speeds: tuple[tuple[str, float], ...] = ()
    """The flops per second of each memory node's workers together."""

    @staticmethod
    def of(runtime: Runtime, on: str | None = None) -> "Resources":
        able = [d for d in runtime.devices if on in (None, d.kind) and flash.kind_for(d)]
        if not able:
            kinds = sorted({device.kind for device in runtime.devices if flash.kind_for(device)})
            wanted = "no worker" if on is None else f"on={on!r}, but no such worker"
            raise ArgumentError(f"{wanted} of this runtime can run attention: it has {kinds}")
        sharing: dict[str, int] = {}
        speeds: dict[str, float] = {}
        for device in able:
            speed = device.workers * device.flops_per_second
            speeds[device.node] = speeds.get(device.node, 0.0) + speed
            sharing[device.node] = sharing.get(device.node, 0) + device.workers
        host_bytes, workers = runtime.memory_limit or math.inf, sum(sharing.values())
        rate = sum([device.workers / workers * device.flops_per_second for device in able])
        rooms = [
            (device.memory_bytes or host_bytes) / (2 * sharing[device.node]) for device in able
        ]
        return Resources(workers, rate, min(rooms), (*speeds.items(),))
