"""Where a task's inputs are now, and so what it would cost to bring them to each node."""

from collections import Counter, defaultdict
from typing import NamedTuple

from startile.runtime.data.boxes import Box
from startile.runtime.memory.directory import Directory
from startile.runtime.memory.needs import Needs
from startile.runtime.memory.nodes import Node, Topology

InputCost = tuple[int, float, float, float]
"""Of bringing a task's inputs to a node: the bytes that it lacks, the seconds until they could be
there, the toll in seconds, and the joules."""


class _Piece(NamedTuple):
    """The part of a task's inputs that one set of nodes holds."""

    nbytes: int
    holders: frozenset[Node]
    by_site: dict[Node, list[Node]]
    anywhere: list[Node]
    """The one source for a site that has none. That keeps pricing linear in the nodes."""
    trips: int


class Locality:
    """Where a task's inputs are. Data counts as on a node if it is on its way there, or if a task
    that is placed there will bring it."""

    def __init__(self, needs: Needs, topology: Topology) -> None:
        self._topology = topology
        self._pieces: list[_Piece] = []
        nbytes: Counter[tuple[frozenset[Node], bool]] = Counter()
        inputs: dict[tuple[Directory, Box], bool] = defaultdict(bool)
        for need in needs.all:
            if need.reads:
                inputs[need.directory, need.box] |= need.writes
        for (directory, box), writes in inputs.items():
            for holders, count in directory.bytes_by_holders(box).items():
                nbytes[holders, writes and directory.home.node not in holders] += count
        for (holders, is_taken_away), count in nbytes.items():
            ordered = sorted(holders, key=lambda node: (node.site is node, node.name))
            by_site: dict[Node, list[Node]] = {}
            for node in reversed(ordered):
                by_site.setdefault(node.site, []).append(node)
            trips = 2 if is_taken_away else 1
            self._pieces.append(_Piece(count, holders, by_site, ordered[-1:], trips))

    def cost(self, node: Node) -> InputCost:
        """What it would take to bring the inputs that `node` lacks.

        The toll is what that costs the rest of the run. Each piece adds

            its seconds on the route * the route's sharers * its trips + the route's backlog

        A piece counts for two trips if the task updates it, and its home has no valid copy. A read
        leaves one more copy for later tasks, but an update takes the only one away from the data
        that it has been used with.
        """
        topology = self._topology
        nbytes, seconds, longest_wait, toll, joules = 0, 0.0, 0.0, 0.0, 0.0
        for count, holders, by_site, anywhere, trips in self._pieces:
            if node in holders:
                continue
            routes = [topology.route(source, node) for source in by_site.get(node.site, anywhere)]
            route = routes[0]
            if len(routes) > 1:
                route = min(routes, key=lambda r: (not r.direct, topology.seconds(r, count)))
            crossing, wait = route.link.seconds(count), topology.backlog_seconds(route)
            nbytes += count
            seconds += crossing
            longest_wait = max(longest_wait, wait)
            toll += crossing * route.sharers * trips + wait
            joules += count * route.link.joules_per_byte
        return nbytes, longest_wait + seconds, toll, joules
