"""What the scheduler knows of a device."""

from dataclasses import dataclass

from startile.runtime.codelet import Work

HOST = "host"
"""The memory node on which registered data lives."""


@dataclass(frozen=True, slots=True)
class Link:
    """The path between the host's memory and a device's."""

    latency_seconds: float
    bytes_per_second: float

    def seconds(self, nbytes: int) -> float:
        return self.latency_seconds + nbytes / self.bytes_per_second if nbytes else 0.0


@dataclass(frozen=True, slots=True, eq=False)
class Device:
    """Identical workers that share a memory node. Rates are one worker's, and nominal."""

    name: str
    kind: str
    model: str
    workers: int
    flops_per_second: float
    bytes_per_second: float
    node: str = HOST
    link: Link | None = None

    def prior_seconds(self, work: Work) -> float:
        return work.flops / self.flops_per_second + work.bytes / self.bytes_per_second


@dataclass(frozen=True, slots=True, eq=False)
class Worker:
    name: str
    device: Device
    index: int
