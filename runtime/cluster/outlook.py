"""What a policy sees of a cluster: where the data will be, and what it would cost to bring it."""

from collections.abc import Sequence

from startile.runtime.cluster.backlog import Backlog
from startile.runtime.cluster.members import Member, RemoteDevice
from startile.runtime.devices import Device
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.tasks.job import Near, TaskJob

TASK_OVERHEAD_SECONDS = 40e-6
"""What a worker spends around each task of a batch."""

_Piece = tuple[Member | None, bool, frozenset[Member]]
"""Who holds it, whether that is yet to be computed, and who else has it or is going to."""


class Outlook(MachineState):
    def __init__(self, devices: Sequence[Device], backlog: Backlog) -> None:
        super().__init__(devices, None, TASK_OVERHEAD_SECONDS)
        self.moves_data, self._backlog = True, backlog
        self.idle.clear()  # Workers are idle only within a round of planning.
        self._pieces: tuple[int, float, dict[_Piece, int]] = -1, 0.0, {}
        self._sole_holder: Member | None = None
        """Those two are of the task that was last asked about."""

    def missing(self, task: TaskJob, device: Device) -> tuple[int, float]:
        """Data that an earlier round has planned cannot leave before its worker has got there."""
        assert isinstance(device, RemoteDevice)
        member, pieces = device.member, self._pieces_of(task)
        if member is self._sole_holder and not device.has_own_memory:
            return 0, 0.0
        by_source: dict[Member | None, int] = {}
        ready = self.now
        for (source, is_pending, present), nbytes in pieces.items():
            if source is not member and member not in present:
                by_source[source] = by_source.get(source, 0) + nbytes
                if is_pending:
                    ready = max(ready, self._backlog.clear_at.get(source, 0.0))
        seconds = ready - self.now + sum(map(member.seconds_from, by_source, by_source.values()))
        if device.link is not None and device.has_own_memory:  # Each batch brings it anew.
            seconds += device.link.seconds(sum(pieces.values()))
        return sum(by_source.values()), seconds

    def group_seconds(self, task: TaskJob, device: Device) -> float:
        """A group that was given its home has no use for a price."""
        return 0.0 if type(task.group_key) is Near else super().group_seconds(task, device)

    def has_arrived(self, task: TaskJob) -> bool:
        return True

    def prefetch(self, task: TaskJob, device: Device, rank: tuple[float, ...] = ()) -> None:
        """Batches are sent ahead of their time, which is all the prefetching there is."""
        assert isinstance(device, RemoteDevice)
        member, pieces = device.member, self._pieces_of(task)
        if member is self._sole_holder:
            return
        if any(source is not member and member not in there for source, _, there in pieces):
            for use in task.uses:
                if use is not None and not use.writes:
                    use.atlas.expect(use.box, member)
            self._pieces = -1, 0.0, {}

    def sole_holder(self, task: TaskJob) -> Member | None:
        """The member on which all the task's inputs were written, if there is one."""
        self._pieces_of(task)
        return self._sole_holder

    def _pieces_of(self, task: TaskJob) -> dict[_Piece, int]:
        id, when, pieces = self._pieces
        if id == task.id and when == self.now:
            return pieces
        pieces = {}
        for use in task.uses:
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
        self._pieces, sources = (task.id, self.now, pieces), {piece[0] for piece in pieces}
        self._sole_holder = sources.pop() if len(sources) == 1 else None
        return pieces
