"""A cluster's worker processes as the client knows them: their devices, speeds, clocks and links.

A *member* is one process from its greeting to its loss. If it comes back, it is a new member.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from startile.runtime.devices import HOST, NETWORK, Device, Link
from startile.runtime.models import Models
from startile.runtime.tasks.option import Prediction
from startile.runtime.tasks.signature import Signatures

HOP_SECONDS = 5e-3
"""What Dask adds to a link's latency: a task that cuts the data out, and its scheduling."""
GUESS_SECONDS = 0.025
"""What a task of unknown duration is taken to need. It keeps the first batches short."""

_SMOOTHING = 0.5


@dataclass(eq=False, repr=False)
class Member:
    name: str
    address: str
    session: str
    """Names its agent."""
    room_bytes: int
    """For each of replicas, temporaries and the tasks in hand."""
    clock_offset: float
    """Its `perf_counter`, less the client's."""
    links: dict["Member | None", Link]
    """Into it, from the client (None) and from the members that have been measured."""
    devices: tuple["RemoteDevice", ...] = ()
    paces: dict[int, float] = field(default_factory=dict)
    """By device: its durations, as a multiple of those of its model."""
    loss: str | None = None
    """Why it was given up."""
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
                given["memory_bytes"] = self.room_bytes
            else:
                given["upstream"] = self.name
            devices.append(RemoteDevice(**given, member=self, index=index))
            self.paces[index] = 1.0
        self.devices = tuple(devices)

    def node(self, own_name: str) -> str:
        """What the client calls one of its memory nodes."""
        return self.name if own_name == HOST else f"{self.name}/{own_name}"

    def link_from(self, source: "Member | None") -> Link:
        """One that has not been measured is like the median of those that have."""
        if (link := self.links.get(source, self._typical_link)) is None:
            peers = [x for other, x in self.links.copy().items() if other] or [self.links[None]]
            link = self._typical_link = Link(
                statistics.median([one.latency_seconds for one in peers]),
                statistics.median([one.bytes_per_second for one in peers]),
            )
        return link

    def seconds_from(self, source: "Member | None", nbytes: int) -> float:
        return HOP_SECONDS + self.link_from(source).seconds(nbytes)

    def learn_link(self, source: "Member | None", nbytes: int, seconds: float) -> None:
        """From a transfer that was large enough to show the bandwidth."""
        link = self.link_from(source)
        if nbytes >= 1 << 20 and seconds > 2 * link.latency_seconds:
            ratio = nbytes / (seconds - link.latency_seconds) / link.bytes_per_second
            rate = link.bytes_per_second * ratio**_SMOOTHING
            self.links[source] = Link(link.latency_seconds, rate)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteDevice(Device):
    member: Member
    index: int
    """Among the member's devices."""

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
        return seconds * self.member.paces[self.index], source


def signatures_for(devices: Sequence[RemoteDevice], models: Models) -> Signatures:
    """A cache of signatures whose options predict at the pace of their devices."""
    return Signatures(devices, models, corrections={d: d.at_its_pace for d in devices})


def learn_pace(device: RemoteDevice, lateness: float, devices: Sequence[RemoteDevice]) -> None:
    """`lateness` is actual over predicted time. The paces of a model keep a geometric mean of 1."""
    device.member.paces[device.index] *= min(max(lateness, 0.25), 4.0) ** _SMOOTHING
    alike = [other for other in devices if other.model == device.model] or [device]
    mean = math.exp(statistics.fmean([math.log(d.member.paces[d.index]) for d in alike]))
    for other in alike:
        other.member.paces[other.index] /= mean
