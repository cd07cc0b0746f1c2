"""What a policy sees of a cluster: where the data will be, and what it would cost to bring it."""

from startile.runtime.cluster.occupancy import Occupancy
from startile.runtime.cluster.replica_maps import ReplicaMaps
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState
from startile.runtime.devices import Device
from startile.runtime.tasks.job import TaskJob

_Piece = tuple[WorkerState | None, bool, frozenset[WorkerState | RemoteDevice]]
"""Of part of a task's input: the worker that has it, whether it has yet to be computed, and the
other workers and the devices that have it or are going to."""


class ClusterView:
    """The `DataLocations` of a cluster."""

    def __init__(self, replica_maps: ReplicaMaps, occupancy: Occupancy) -> None:
        self._uses, self._occupancy = replica_maps.uses, occupancy
        self._pieces: tuple[int, float, dict[_Piece, int]] = -1, 0.0, {}
        """The id of the task that was last asked about, the time, and the bytes of its inputs."""
        self._sole_holder: WorkerState | None = None
        """The one worker that has all the inputs of that task, if there is one."""

    def missing(self, task: TaskJob, device: Device, now: float) -> tuple[int, float]:
        """The bytes that the device lacks, and the seconds until they could be there.

        Data that an earlier round has planned cannot leave until its worker has finished its
        batches.
        """
        assert isinstance(device, RemoteDevice)
        ws, pieces = device.ws, self._pieces_of(task, now)
        if ws is self._sole_holder and not device.has_own_memory:
            return 0, 0.0
        by_source: dict[WorkerState | None, int] = {}
        ready = now
        for (source, is_pending, present), nbytes in pieces.items():
            if source is not ws and ws not in present:
                by_source[source] = by_source.get(source, 0) + nbytes
                if is_pending:
                    ready = max(ready, self._occupancy.clear_at.get(source, 0.0))
        seconds = ready - now + sum(map(ws.seconds_from, by_source, by_source.values()))
        if device.link is not None and device.has_own_memory:
            seconds += device.link.seconds(
                sum([n for x, n in pieces.items() if device not in x[2]])
            )
        return sum(by_source.values()), seconds

    def has_arrived(self, task: TaskJob) -> bool:
        return True

    def prefetch(self, task: TaskJob, device: Device, rank: tuple[float, ...], now: float) -> None:
        """Note that the device's worker will get the task's inputs. Nothing moves yet, since
        batches are sent ahead of time anyway."""
        assert isinstance(device, RemoteDevice)
        ws, pieces = device.ws, self._pieces_of(task, now)
        if ws is self._sole_holder:
            return
        if any(source is not ws and ws not in there for source, _, there in pieces):
            for use in self._uses[task]:
                if use is not None and not use.writes:
                    use.replica_map.expect(use.box, ws)
            self._pieces = -1, 0.0, {}

    def sole_holder(self, task: TaskJob, now: float) -> WorkerState | None:
        """The worker on which all the task's inputs were written, if there is one."""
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
            for part, (holding, is_home, replicas, present, _) in use.replica_map.states.items(
                use.box
            ):
                if replicas:
                    present = present.union([replica.ws for replica in replicas])
                if holding is not None or is_home:
                    piece = (
                        (holding.ws, holding.is_pending, present)
                        if holding
                        else (None, False, present)
                    )
                    pieces[piece] = pieces.get(piece, 0) + use.replica_map.nbytes(part)
        self._pieces, sources = (task.id, now, pieces), {piece[0] for piece in pieces}
        self._sole_holder = sources.pop() if len(sources) == 1 else None
        return pieces
