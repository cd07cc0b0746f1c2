"""The memory nodes of a machine, as a tree of links, and what it costs to cross them.

Two nodes with the same parent that both have a peer link bypass the tree.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from startile.runtime.data.root import Root
from startile.runtime.devices import DISK, HOST, NETWORK, Device, Link
from startile.runtime.devices.device import SIMULATED, holds_ndarrays

if TYPE_CHECKING:
    from startile.runtime.memory.directory import Copy, Directory

DISK_LINK = Link(latency_seconds=1e-4, bytes_per_second=1e9)
"""The disk's assumed speed, until `startile calibrate` has measured it."""
_HOST_BYTES_PER_SECOND = 10e9

Lane = tuple[str, str]
"""A node's name and "in", "out", "peer in", "peer out" or "within". A lane carries one transfer at
a time."""


@dataclass(slots=True, eq=False)
class Node:
    name: str
    capacity_bytes: float = math.inf
    link: Link | None = None
    parent: "Node | None" = None
    device: Device | None = None
    """The device whose methods allocate and copy this memory. None for the host and the disk."""
    workers: int = 0
    children: int = 0
    """How many devices' memories are attached to this node."""
    used_bytes: int = 0
    peak_bytes: int = 0
    pinned_bytes: int = 0
    """The part of `used_bytes` that jobs have reserved, and that cannot be evicted."""
    copies: OrderedDict["Copy", None] = field(default_factory=OrderedDict)
    """The copies on this node, least recently used first. A plain dict would be slow to give its
    oldest entry after many evictions."""
    site: "Node" = field(init=False)
    """The host that this node is attached to, or the node itself if it is a host."""

    def __post_init__(self) -> None:
        parent = self.parent
        self.site = self if parent is None or parent.name == NETWORK else parent.site

    @property
    def peer_link(self) -> Link | None:
        return None if self.device is None else self.device.peer_link

    def ancestry(self) -> Iterator["Node"]:
        yield self
        if self.parent is not None:
            yield from self.parent.ancestry()

    def rounded_bytes(self, nbytes: int) -> int:
        """How much of the node's memory a buffer of this size takes up."""
        return nbytes if self.device is None else nbytes + -nbytes % self.device.granule_bytes

    def take(self, nbytes: int) -> None:
        self.used_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)


class Route(NamedTuple):
    link: Link
    """One link with the total latency and energy of those on the way, and their lowest rate."""
    lanes: tuple[Lane, ...]
    direct: bool
    """Whether one copy suffices. False between two devices that can each reach only the host."""
    sharers: int = 1
    """The sum over its lanes of the memories that depend on each. A device's lane serves its own
    memory, and a host's lane to the network serves those of all the host's devices."""


class Topology:
    def __init__(
        self, devices: Sequence[Device], limit_bytes: int | None, links: dict[str, Link]
    ) -> None:
        """`links` are the measured links by device model. They replace those that devices
        declare."""
        self.host = Node(HOST, math.inf if limit_bytes is None else limit_bytes)
        self.disk = Node(DISK, link=links.get(DISK, DISK_LINK), parent=self.host)
        self.nodes = {HOST: self.host}
        network = Node(NETWORK)
        for device in devices:
            if device.node not in self.nodes:
                assert device.memory_bytes is not None
                parent = network if device.upstream == NETWORK else self.nodes[device.upstream]
                link = device.link
                if link and device.model in links and SIMULATED not in device.features:
                    link = replace(links[device.model], joules_per_byte=link.joules_per_byte)
                self.nodes[device.node] = Node(
                    device.node, device.memory_bytes, link, parent, device
                )
                parent.children += 1
                if parent is network:
                    self.host.link, self.host.parent = link, network
            self.nodes[device.node].workers += device.workers
        self.smallest_bytes = min(node.capacity_bytes for node in self.nodes.values())
        self.largest_granule_bytes = max(node.rounded_bytes(1) for node in self.nodes.values())
        self.directories: dict[Root, Directory] = {}
        """Where the copies of each root are, from the root's first use until its release."""
        self._routes: dict[tuple[Node, Node], Route] = {}
        self._backlog_ns: dict[Lane, int] = {}
        """The predicted length of the transfers that have been started on each lane and have not
        ended. It is an integer, so that it returns to exactly 0."""

    def peak_bytes(self) -> dict[str, int]:
        counted = (node for node in self.nodes.values() if node.capacity_bytes < math.inf)
        return {node.name: node.peak_bytes for node in counted}

    def clear(self) -> None:
        """Free every copy, when the runtime closes."""
        self.directories.clear()
        for node in self.nodes.values():
            while node.copies:
                node.copies.popitem()[0].free()
            if node.device is not None:
                node.device.trim()

    def route(self, source: Node, destination: Node) -> Route:
        key = source, destination
        return self._routes.get(key) or self._routes.setdefault(key, _route(*key))

    def load(self, route: Route, seconds: float) -> None:
        """Add a transfer's predicted seconds to the backlog of its lanes, or remove them if
        negative."""
        for lane in route.lanes:
            self._backlog_ns[lane] = self._backlog_ns.get(lane, 0) + round(seconds * 1e9)

    def backlog_seconds(self, route: Route) -> float:
        """How long a transfer that started now would wait for the busiest of its lanes."""
        return max([self._backlog_ns.get(lane, 0) for lane in route.lanes]) / 1e9

    def seconds(self, route: Route, nbytes: int) -> float:
        """How long until a transfer that started now would end."""
        return self.backlog_seconds(route) + route.link.seconds(nbytes)


def _route(source: Node, destination: Node) -> Route:
    if source is destination:
        rate = source.device.bytes_per_second if source.device else _HOST_BYTES_PER_SECOND
        return Route(Link(0.0, rate), ((source.name, "within"),), direct=True)
    one, other = source.peer_link, destination.peer_link
    if one is not None and other is not None and source.parent is destination.parent:
        link = Link(
            max(one.latency_seconds, other.latency_seconds),
            min(one.bytes_per_second, other.bytes_per_second),
            max(one.joules_per_byte, other.joules_per_byte),
        )
        peer_lanes = (source.name, "peer out"), (destination.name, "peer in")
        return Route(link, peer_lanes, direct=True, sharers=2)
    above_source, above_destination = [*source.ancestry()], [*destination.ancestry()]
    up = [node for node in above_source if node not in above_destination]
    down = [node for node in above_destination if node not in above_source]
    links = [node.link for node in up + down if node.link is not None]
    link = Link(
        sum(one.latency_seconds for one in links),
        min(one.bytes_per_second for one in links),
        sum(one.joules_per_byte for one in links),
    )
    lanes = [(node.name, "out") for node in up] + [(node.name, "in") for node in down]
    if DISK in (source.name, destination.name):  # Writes read around themselves, so never overlap.
        lanes = [(DISK, "within"), *(lane for lane in lanes if lane[0] != DISK)]
    ends = source.device, destination.device
    direct = any(end is None or holds_ndarrays(end) for end in ends)
    return Route(link, tuple(lanes), direct, sum(node.children or 1 for node in up + down))
