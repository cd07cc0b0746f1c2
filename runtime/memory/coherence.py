"""The coherence protocol: which transfers make a box valid in a copy, and what a write undoes.

Validity changes only when a transfer has ended, so one that fails loses nothing. A writer first
waits for the transfers of its box, and the graph keeps every other job away from it meanwhile.
"""

from collections.abc import Iterator

from startile.runtime.data.boxes import Box
from startile.runtime.memory.directory import Copy, Directory, State
from startile.runtime.memory.disk import Extents
from startile.runtime.memory.needs import Need
from startile.runtime.memory.nodes import Node, Topology
from startile.runtime.memory.transfer import Transfer


class Coherence:
    def __init__(self, topology: Topology) -> None:
        self.started: list[Transfer] = []
        """Transfers that have just started. The core takes them from here for the engine to
        perform."""
        self.in_flight = 0
        self._topology, self._extents = topology, Extents()

    def bring(self, copy: Copy, box: Box, reason: str, job: int | None) -> Iterator[Transfer]:
        """Start making `box` valid in `copy`, and yield the transfers to wait for before asking
        again. Yields nothing once the box is valid."""
        directory = copy.directory
        if copy.last_valid == (box, directory.version):
            return
        states = directory.states.items(box)
        lacking = [(part, state) for part, state in states if copy not in state.valid]
        if not lacking:
            copy.last_valid = box, directory.version
        for part, state in lacking:
            coming = {transfer.destination: transfer for transfer in state.moving}
            if copy in coming:
                yield coming[copy]
            elif state.valid:
                source = self._nearest(state.valid, coming, copy.node, directory.nbytes(part))
                if source in coming:
                    yield coming[source]
                elif (
                    self._topology.route(source.node, copy.node).direct or directory.root.residence
                ):
                    yield self._start(source, copy, part, reason, job)
                else:
                    yield from self.bring(directory.home, part, reason, job)
            elif directory.root.initial is not None and copy is not directory.home:
                yield self._start(None, copy, part, reason, job)

    def send(self, copy: Copy, box: Box, reason: str, job: int | None) -> None:
        """Start making `box` valid in `copy`, without waiting for the transfers."""
        for _ in self.bring(copy, box, reason, job):
            pass

    def arrived(self, transfer: Transfer, succeeded: bool) -> None:
        gained = {transfer.destination} if succeeded and not transfer.is_stale else set()
        transfer.destination.directory.update(
            transfer.box, lambda s: State(s.valid | gained, s.moving - {transfer}, s.expected)
        )
        self._count(transfer, -1)

    def expect(self, need: Need, node: Node) -> None:
        """A task that will bring the box to `node` has been placed there."""
        directory, box = need.directory, need.box
        present = [n for nodes, n in directory.bytes_by_holders(box).items() if node in nodes]
        if sum(present) < directory.nbytes(box):
            directory.update(box, lambda s: State(s.valid, s.moving, s.expected | {node}))

    def invalidate(self, need: Need) -> None:
        """Mark every copy of the box invalid, because a write to it begins."""
        need.directory.update(need.box, lambda _: State())

    def written(self, need: Need, copy: Copy) -> None:
        need.directory.update(need.box, lambda _: State(frozenset((copy,))))

    def forget(self, copy: Copy) -> None:
        copy.directory.update(
            copy.box, lambda s: State(s.valid - {copy}, s.moving, s.expected - {copy.node})
        )

    def drop(self, directory: Directory, box: Box) -> list[Copy]:
        """Leave the box with no value anywhere. Returns the idle copies that then hold nothing."""
        holders: set[Copy] = set()
        for _, state in directory.states.items(box):
            holders |= state.valid
            for transfer in state.moving:
                transfer.is_stale = True
        directory.update(box, lambda s: State(moving=s.moving))
        idle = [x for x in holders - {directory.home} if not x.users and not x.transfers]
        return [x for x in idle if all(x not in s.valid for _, s in directory.states.items(x.box))]

    def trust_only_home(self, directory: Directory) -> None:
        """Wherever the home is valid, invalidate the other copies and the transfers to them."""
        home = frozenset((directory.home,))
        for _, state in directory.states.items(directory.whole) if directory.transfers else ():
            for transfer in state.moving:
                transfer.is_stale |= transfer.destination is not directory.home
        directory.update(directory.whole, lambda s: State(home, s.moving) if home <= s.valid else s)

    def free_extent(self, directory: Directory) -> None:
        if directory.extent is not None:
            self._extents.give_back(directory.extent, directory.root.nbytes)

    def _nearest(
        self, valid: frozenset[Copy], coming: dict[Copy, Transfer], node: Node, nbytes: int
    ) -> Copy:
        """The copy to transfer from: within direct reach, on the same host, and then the quickest
        given the backlog of its route, so that a broadcast fans out. Ties go to one that is valid
        now and least busy. The rest of the key breaks them alike in every run."""

        def distance(copy: Copy) -> tuple[bool, bool, float, bool, int, str, Box]:
            route = self._topology.route(copy.node, node)
            seconds = self._topology.seconds(route, nbytes)
            far = not route.direct, copy.node.site is not node.site, seconds
            return *far, copy in coming, copy.transfers, copy.node.name, copy.box

        return min((*valid, *coming), key=distance)

    def _start(
        self, source: Copy | None, destination: Copy, box: Box, reason: str, job: int | None
    ) -> Transfer:
        directory = destination.directory
        if destination.node is self._topology.disk and directory.extent is None:
            directory.extent = self._extents.take(directory.root.nbytes)
        route = self._topology.route((source or destination).node, destination.node)
        transfer = Transfer(source, destination, box, route, reason, job)
        directory.update(box, lambda s: State(s.valid, s.moving | {transfer}, s.expected))
        self._count(transfer, +1)
        self.started.append(transfer)
        return transfer

    def _count(self, transfer: Transfer, sign: int) -> None:
        self.in_flight += sign
        self._topology.load(transfer.route, sign * transfer.predicted_seconds)
        transfer.destination.directory.transfers += sign
        for copy in filter(None, (transfer.source, transfer.destination)):
            copy.transfers += sign
