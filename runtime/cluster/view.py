"""What a policy sees of a cluster: where the data will be, and what it would cost to bring it."""

from startile.runtime.cluster.occupancy import Backlog
from startile.runtime.cluster.replica_maps import Atlases
from startile.runtime.cluster.worker_state import Member, RemoteDevice
from startile.runtime.devices import Device
from startile.runtime.tasks.job import TaskJob

_Piece = tuple[Member | None, bool, frozenset[Member]]
"""Who holds it, whether that is yet to be computed, and who else has it or is going to."""


class Outlook:
    """The `DataLocations` of a cluster."""

    def __init__(self, atlases: Atlases, backlog: Backlog) -> None:
        self._uses, self._backlog = atlases.uses, backlog
        self._pieces: tuple[int, float, dict[_Piece, int]] = -1, 0.0, {}
        """The id of the task that was last asked about, the time, and the bytes of its inputs."""
        self._sole_holder: Member | None = None
        """The one member that has all the inputs of that task, if there is one."""

    def missing(self, task: TaskJob, device: Device, now: float) -> tuple[int, float]:
        """Data that an earlier round has planned cannot leave before its worker has got there."""
        assert isinstance(device, RemoteDevice)
        member, pieces = device.member, self._pieces_of(task, now)
        if member is self._sole_holder and not device.has_own_memory:
            return 0, 0.0
        by_source: dict[Member | None, int] = {}
        ready = now
        for (source, is_pending, present), nbytes in pieces.items():
            if source is not member and member not in present:
                by_source[source] = by_source.get(source, 0) + nbytes
                if is_pending:
                    ready = max(ready, self._backlog.clear_at.get(source, 0.0))
        seconds = ready - now + sum(map(member.seconds_from, by_source, by_source.values()))
        if device.link is not None and device.has_own_memory:  # Each batch brings it anew.
            seconds += device.link.seconds(sum(pieces.values()))
        return sum(by_source.values()), seconds

    def has_arrived(self, task: TaskJob) -> bool:
        return True

    def prefetch(self, task: TaskJob, device: Device, rank: tuple[float, ...], now: float) -> None:
        """Batches are sent ahead of their time, which is all the prefetching there is."""
        assert isinstance(device, RemoteDevice)
        member, pieces = device.member, self._pieces_of(task, now)
        if member is self._sole_holder:
            return
        if any(source is not member and member not in there for source, _, there in pieces):
            for use in self._uses[task]:
                if use is not None and not use.writes:
                    use.atlas.expect(use.box, member)
            self._pieces = -1, 0.0, {}

    def sole_holder(self, task: TaskJob, now: float) -> Member | None:
        """The member on which all the task's inputs were written, if there is one."""
        self._pieces_of(task, now)
        return self._sole_holder

    def _pieces_of(self, task: TaskJob, now: float) -> dict[_Piece, int]:
        id, when, pieces = self._pieces
        if id == task.id and when == now:
            return pieces
        pieces = {}
        for use in self._uses[task]:
            if use is None or not use.reads:
                continue
            for part, (holding, is_home, replicas, present) in use.atlas.states.items(use.box):
                if replicas:
                    present = present.union([replica.member for replica in replicas])
                if holding is not None or is_home:
                    piece = (
                        (holding.member, holding.is_pending, present)
                        if holding
                        else (None, False, present)
                    )
                    pieces[piece] = pieces.get(piece, 0) + use.atlas.nbytes(part)
        self._pieces, sources = (task.id, now, pieces), {piece[0] for piece in pieces}
        self._sole_holder = sources.pop() if len(sources) == 1 else None
        return pieces
