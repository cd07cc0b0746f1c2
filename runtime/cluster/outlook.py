"""What a policy sees of a cluster: when each worker will be free, and where the data will be."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from startile.runtime.cluster.batch import Order
from startile.runtime.cluster.members import Member, RemoteDevice
from startile.runtime.devices import Device, Worker
from startile.runtime.job import TaskJob
from startile.runtime.machine_state import MachineState

TASK_OVERHEAD_SECONDS = 40e-6
"""What a worker spends around each task of a batch."""

_Piece = tuple[Member | None, bool, frozenset[Member]]
"""Who holds it, whether that is yet to be computed, and who else has it or is going to."""


class Outlook(MachineState):
    def __init__(self, devices: Sequence[Device], backlog: "Backlog") -> None:
        super().__init__(devices, None, TASK_OVERHEAD_SECONDS)
        self.moves_data, self._backlog = True, backlog
        self.idle.clear()  # Workers are idle only within a round of planning.
        self._pieces: tuple[int, float, dict[_Piece, int]] = -1, 0.0, {}

    def missing(self, task: TaskJob, device: Device) -> tuple[int, float]:
        """Data that an earlier round has planned cannot leave before its worker has got there."""
        assert isinstance(device, RemoteDevice)
        member, pieces = device.member, self._pieces_of(task)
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

    def has_arrived(self, task: TaskJob) -> bool:
        return True

    def prefetch(self, task: TaskJob, device: Device, rank: tuple[float, ...] = ()) -> None:
        """Batches are sent ahead of their time, which is all the prefetching there is."""
        assert isinstance(device, RemoteDevice)
        member, pieces = device.member, self._pieces_of(task)
        if any(source is not member and member not in there for source, _, there in pieces):
            for use in task.uses:
                if use is not None and not use.writes:
                    use.atlas.expect(use.box, member)
            self._pieces = -1, 0.0, {}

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
        self._pieces = task.id, self.now, pieces
        return pieces


class Backlog:
    """The orders that have yet to report. Each report corrects the predictions of the others."""

    def __init__(self) -> None:
        self._orders: dict[Device, dict[Order, None]] = defaultdict(dict)
        self.clear_at: dict[Member | None, float] = {}
        """As of the last `free_at`."""

    def __iter__(self) -> Iterator[Order]:
        return (order for orders in self._orders.values() for order in orders)

    def add(self, order: Order) -> None:
        self._orders[order.batch.device][order] = None

    def remove(self, order: Order, now: float) -> None:
        others = self._orders[order.batch.device]
        del others[order]
        lateness = now - max(order.ends.values())
        for other in others:
            if other.batch.number > order.batch.number:
                for worker in other.ends.keys() & order.ends.keys():
                    other.ends[worker] += lateness
        if not others:
            del self._orders[order.batch.device]

    def free_at(self, now: float) -> dict[Worker, float]:
        """For the workers that have orders. One that is overdue is taken to need as long again."""
        free_at: dict[Worker, float] = {}
        delays: dict[Worker, float] = {}
        self.clear_at = {}
        for order in self:
            overdue, member = max(0.0, now - max(order.ends.values())), order.batch.device.member
            for worker, end in order.ends.items():
                free_at[worker] = end = end + delays.setdefault(worker, 2 * overdue)
                self.clear_at[member] = max(end, self.clear_at.get(member, 0.0))
        return free_at

    def lead_seconds(self) -> float:
        """How much earlier orders should go out, for their data to arrive in time."""
        return max([order.transfer_seconds for order in self], default=0.0)
