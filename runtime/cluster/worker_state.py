"""A cluster's worker processes as the client knows them: their devices, speeds, clocks and links.

As in Dask's scheduler, a `WorkerState` is called `ws`. It describes one process, from its handshake
until it is given up, and a process that comes back gets a new one. A `Worker`, elsewhere in the
runtime, is one thread of a device.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from startile.runtime.devices import HOST, NETWORK, Device, Link, Worker
from startile.runtime.models import Models
from startile.runtime.tasks.option import Prediction
from startile.runtime.tasks.signature import Signatures

HOP_SECONDS = 5e-3
"""What Dask adds to a link's latency: a task that cuts the data out, and its scheduling."""
GUESS_SECONDS = 0.025
"""The duration that is assumed for a task with no prediction. It keeps the first batches short."""

_SMOOTHING = 0.5


@dataclass(eq=False, repr=False)
class WorkerState:
    name: str
    address: str
    session: str
    """The key of this runtime's agent in that process."""
    capacity_bytes: int
    """The memory allowed for each of three uses: replicas, temporaries, and running batches."""
    clock_offset: float
    """Its `perf_counter` minus the client's, in seconds."""
    links: dict["WorkerState | None", Link]
    """The measured links into it, by their source. None means the client."""
    devices: tuple["RemoteDevice", ...] = ()
    paces: dict[int, float] = field(default_factory=dict)
    """For each device's index, its durations as a multiple of those that its model predicts."""
    loss: str | None = None
    """Why it was given up. None while it is in use."""
    is_retired: bool = False
    """Whether it was asked to leave, so that no task is to blame."""
    _typical_link: Link | None = None

    def adopt(self, reported: Sequence[Device]) -> None:
        """Describe its devices as a machine file would those of a host on a network."""
        devices = []
        for index, device in enumerate(reported):
            given = {one.name: getattr(device, one.name) for one in fields(Device)}
            given |= {"name": f"{self.name}/{device.name}", "node": self.node(device.node)}
            if device.node == HOST:
                given |= {"upstream": NETWORK, "link": self.links[None]}
                given["memory_bytes"] = self.capacity_bytes
            else:
                given["upstream"] = self.name
            devices.append(RemoteDevice(**given, ws=self, index=index))
            self.paces[index] = 1.0
        self.devices = tuple(devices)

    def node(self, own_name: str) -> str:
        """What the client calls one of its memory nodes."""
        return self.name if own_name == HOST else f"{self.name}/{own_name}"

    def link_from(self, source: "WorkerState | None") -> Link:
        """The link from `source`. One that has not been measured is the median of those that
        have."""
        if (link := self.links.get(source, self._typical_link)) is None:
            peers = [x for other, x in self.links.copy().items() if other] or [self.links[None]]
            link = self._typical_link = Link(
                statistics.median([one.latency_seconds for one in peers]),
                statistics.median([one.bytes_per_second for one in peers]),
            )
        return link

    def seconds_from(self, source: "WorkerState | None", nbytes: int) -> float:
        return HOP_SECONDS + self.link_from(source).seconds(nbytes)

    def learn_link(self, source: "WorkerState | None", nbytes: int, seconds: float) -> None:
        """Correct a link's bandwidth, if this transfer was large enough to show it."""
        link = self.link_from(source)
        if nbytes >= 1 << 20 and seconds > 2 * link.latency_seconds:
            ratio = nbytes / (seconds - link.latency_seconds) / link.bytes_per_second
            rate = link.bytes_per_second * ratio**_SMOOTHING
            self.links[source] = Link(link.latency_seconds, rate)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteDevice(Device):
    ws: WorkerState
    index: int
    """Its position among its worker's devices."""

    @property
    def threads(self) -> list[Worker]:
        return [Worker(f"{self.name}:{n}", self, n) for n in range(self.workers)]

    @property
    def has_own_memory(self) -> bool:
        return self.upstream != NETWORK

    def at_its_pace(self, prediction: Prediction) -> Prediction:
        """Scale a model's prediction to this device.

        Devices of one model share its samples, so a large cluster calibrates as quickly as one
        machine. What differs between them, such as other users' load, is in their paces.
        """
        seconds, source = prediction
        if seconds is None:
            return GUESS_SECONDS, "guess"
        return seconds * self.ws.paces[self.index], source


def signatures_for(devices: Sequence[RemoteDevice], models: Models) -> Signatures:
    """A cache of signatures whose options predict at the pace of their devices."""
    return Signatures(devices, models, corrections={d: d.at_its_pace for d in devices})


def learn_pace(device: RemoteDevice, lateness: float, devices: Sequence[RemoteDevice]) -> None:
    """Correct a device's pace. `lateness` is the actual time over the predicted time. The paces of
    all devices of one model keep a geometric mean of 1."""
    device.ws.paces[device.index] *= min(max(lateness, 0.25), 4.0) ** _SMOOTHING
    alike = [other for other in devices if other.model == device.model] or [device]
    mean = math.exp(statistics.fmean([math.log(d.ws.paces[d.index]) for d in alike]))
    for other in alike:
        other.ws.paces[other.index] /= mean
