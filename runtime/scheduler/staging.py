"""Staging: getting each job's data onto the memory node where it will run.

Like the core, it only takes events and returns actions. The request of a job that a worker has
taken is *urgent*. That of a job which a policy has merely queued is a prefetch. A node has only a
few of those at once, and they give up their memory to any urgent request.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any

from startile.runtime.data.overlap import aliases
from startile.runtime.data.root import Root, View
from startile.runtime.memory import eviction
from startile.runtime.memory.coherence import Coherence
from startile.runtime.memory.directory import Directory
from startile.runtime.memory.needs import Need, Needs
from startile.runtime.memory.nodes import Node, Topology
from startile.runtime.memory.request import DataRequest
from startile.runtime.memory.transfer import Transfer
from startile.runtime.tasks.job import HostJob, Job, TaskJob

_PREFETCHED = 2
"""The most tasks that are prefetched for each worker. More would hold the link while an urgent
request waits."""


@dataclass(slots=True)
class _NodeQueue:
    """The requests on one node that have not begun, and those of threads that have."""

    urgent: dict[DataRequest, None] = field(default_factory=dict)
    """Urgent requests that have no memory yet, as an ordered set."""
    placed: list[tuple[Any, int, DataRequest]] = field(default_factory=list)
    """A heap, by rank, of the prefetches that have no memory yet."""
    prefetched: dict[DataRequest, None] = field(default_factory=dict)
    """The prefetches that have their memory."""
    borrowers: int = 0
    """How many users' threads hold data on the node."""


class Staging:
    def __init__(self, topology: Topology) -> None:
        self.topology, self.coherence = topology, Coherence(topology)
        self._queues: dict[Node, _NodeQueue] = defaultdict(_NodeQueue)
        self._jobs: dict[DataRequest, Job] = {}
        """The job of each open request."""
        self._waiters: dict[Transfer, list[DataRequest]] = defaultdict(list)
        self._changed: dict[Node, None] = {}
        self._due: dict[DataRequest, None] = {}
        self._away: dict[Directory, None] = {}
        """Registered roots that have been on a device since they were last handed back."""
        self._arrivals = itertools.count()

    # Events

    def enlist(self, needs: Needs) -> None:
        for need in needs.all:
            need.directory.users += 1

    def prefetch(self, job: TaskJob, node: Node, rank: Any) -> None:
        if job.data_request is None or job.data_request.node is not node:
            request = self._open_request(job, node, urgent=False)
            heappush(self._queues[node].placed, (rank, next(self._arrivals), request))

    def demand(self, job: Job, node: Node) -> None:
        """Make the job's request urgent. `advance` yields it once its data is there, or cannot
        be."""
        request, queue = job.data_request, self._queues[node]
        if request is None or request not in queue.prefetched:
            queue.urgent[self._open_request(job, node, urgent=True)] = None
            return
        del queue.prefetched[request]
        request.urgent, self._changed[node] = True, None
        if not request.waits:
            self._due[request] = None

    def serve(self, job: HostJob) -> bool:
        """`demand` on the host the data that a thread waits for. Return False if it waits for
        none."""
        if job.takes_all_back and self._away:
            job.needs = Needs((), [Need(d, d.whole, True, False, d.whole) for d in self._away])
            self.enlist(job.needs)
        if job.needs is not None:
            self.demand(job, self.topology.host)
        return job.needs is not None

    def retire(self, job: Job) -> None:
        assert job.needs is not None
        request, needs = job.data_request, job.needs.all
        if request is not None and request.begun:
            self._queues[request.node].borrowers -= isinstance(job, HostJob)
            failed = isinstance(job, TaskJob) and job.failure is not None
            for need, copy in zip(needs, request.copies or (), strict=True):
                if need.writes and (need.reads or not failed):
                    self.coherence.written(need, copy)
                    if not need.directory.root.owned and _only_awaited(job):
                        self.coherence.send(need.directory.home, need.box, "write back", job.id)
        self._close_request(job)
        job.needs = None
        for need in needs:
            need.directory.users -= 1
            if isinstance(job, HostJob) and job.takes_all_back and job.failure is None:
                self._hand_back(need.directory)
            self._tidy(need.directory)

    def withdraw(self, job: TaskJob) -> None:
        """Release the copies of a task that was declined, and that will run elsewhere."""
        if (request := job.data_request) is not None:
            for need, copy in zip(request.needs.all, request.copies or (), strict=True):
                if need.writes and need.reads:
                    self.coherence.written(need, copy)
        self._close_request(job)

    def release(self, root: Root) -> None:
        if (directory := self.topology.directories.get(root)) is not None:
            directory.released = True
            self._tidy(directory)

    def drop(self, view: View) -> None:
        """Forget the values of a view that no job is using, and free the copies of nothing else."""
        if (directory := self.topology.directories.get(view.root)) is not None:
            for copy in self.coherence.drop(directory, directory.box_of(view.layout)):
                self._changed[copy.node] = None
                eviction.vacate(copy)

    def arrived(self, transfer: Transfer, error: BaseException | None) -> None:
        self.coherence.arrived(transfer, succeeded=error is None)
        source, destination = transfer.source or transfer.destination, transfer.destination
        self._changed[source.node] = self._changed[destination.node] = None
        if error is not None and transfer.reason == "evict":
            queue = self._queues[source.node]
            for request in (*queue.urgent, *(request for *_, request in queue.placed)):
                request.eviction_error = error
        for request in self._waiters.pop(transfer, ()):
            request.waits, request.error = request.waits - 1, request.error or error
            if not request.waits:
                self._due[request] = None
        if error is None:  # Otherwise the next wait for everything tries again, and tells of it.
            self._tidy(destination.directory)

    def reconsider(self) -> None:
        """Look at every waiting request again, since some jobs have been cancelled."""
        self._changed |= dict.fromkeys(self._queues)

    # Actions

    def advance(self) -> Iterator[tuple[Job, DataRequest]]:
        """Start transfers, and yield each urgent request that has begun or never will."""
        while self._changed or self._due:
            if self._due:
                request, _ = self._due.popitem()
                if request in self._jobs and self._fetch(request):
                    yield self._jobs[request], request
            else:
                yield from self._admit(self._changed.popitem()[0])

    def _admit(self, node: Node) -> Iterator[tuple[Job, DataRequest]]:
        queue = self._queues[node]
        for request in list(queue.urgent):
            if (
                self._jobs[request].failure is not None
                or self._reserve(request)
                or request.error is not None
            ):
                del queue.urgent[request]
                if self._fetch(request):
                    yield self._jobs[request], request
            elif not queue.borrowers:  # A thread may keep its memory until a later job has run.
                break
        for request in queue.urgent:
            if isinstance(job := self._jobs[request], TaskJob) and not job.details.waited_for_room:
                job.note(waited_for_room=True)
        while queue.placed and not queue.urgent:
            request = queue.placed[0][-1]
            if request in self._jobs:
                if len(queue.prefetched) >= _PREFETCHED * node.workers:
                    return
                if self._reserve(request):
                    queue.prefetched[request] = None
                    self._fetch(request)
                elif request.error is None:
                    return
            heappop(queue.placed)

    def _reserve(self, request: DataRequest) -> bool:
        prefetched = self._queues[request.node].prefetched
        while True:
            if (copies := eviction.choose_copies(request)) is not None:
                if not eviction.evict_for(request, copies, self.coherence):
                    return False
                if eviction.allocate(request, copies, self.coherence):
                    break
            if not request.urgent or not prefetched:
                return False
            self._close_request(self._jobs[next(reversed(prefetched))])
        eviction.pin(request, copies)
        for copy in copies:
            if copy is not copy.directory.home and not copy.directory.root.owned:
                self._away[copy.directory] = None
        return True

    def _fetch(self, request: DataRequest) -> bool:
        """Start the request's next transfers. Return True if it is urgent, and all its data is
        there or never will be."""
        if request.error is not None or self._jobs[request].failure is not None:
            return request.urgent
        for transfers in (self._from_aliases, self._inputs, self._in_the_way):
            for transfer in dict.fromkeys(transfers(request)):
                self._waiters[transfer].append(request)
                request.waits += 1
            if request.waits:
                return False
        if request.urgent:
            request.begun = True
            self._queues[request.node].borrowers += isinstance(self._jobs[request], HostJob)
            for need in request.needs.all:
                if need.writes:
                    self.coherence.invalidate(need)
        return request.urgent

    def _from_aliases(self, request: DataRequest) -> Iterator[Transfer]:
        """What was written through another registration of the same memory must go home first."""
        for need in request.needs.all:
            root = need.directory.root
            for alias in aliases(root, writes=False) if root.shared else ():
                if (other := self.topology.directories.get(alias)) is not None and other.copies:
                    yield from self.coherence.bring(
                        other.home, other.whole, "write back", request.job
                    )

    def _inputs(self, request: DataRequest) -> Iterator[Transfer]:
        reason = "write back" if request.writes_back else "fetch" if request.urgent else "prefetch"
        for need, copy in zip(request.needs.all, request.copies or (), strict=True):
            if need.reads:
                yield from self.coherence.bring(copy, need.box, reason, request.job)

    def _in_the_way(self, request: DataRequest) -> Iterable[Transfer]:
        writes = [need for need in request.needs.all if need.writes and need.directory.transfers]
        states = (state for need in writes for _, state in need.directory.states.items(need.box))
        return (transfer for state in states for transfer in state.moving)

    # Requests and copies

    def _open_request(self, job: Job, node: Node, urgent: bool) -> DataRequest:
        assert job.needs is not None
        self._close_request(job)
        writes_back = isinstance(job, HostJob) and not job.borrows
        request = DataRequest(job.id, job.views, job.modes, job.needs, node, urgent, writes_back)
        job.data_request, self._jobs[request], self._changed[node] = request, job, None
        if len(self.topology.nodes) > 1:
            for need in job.needs.all:
                if not need.writes:
                    self.coherence.expect(need, node)
        return request

    def _close_request(self, job: Job) -> None:
        if (request := job.data_request) is not None:
            job.data_request, self._changed[request.node] = None, None
            del self._jobs[request]
            self._queues[request.node].prefetched.pop(request, None)
            if request.copies is not None:
                eviction.unpin(request)

    def _hand_back(self, directory: Directory) -> None:
        """Invalidate a registered array's copies, since the user may now change it unseen.

        That holds for a read-only array too: its memory may be written through another view, or its
        file.
        """
        is_idle = not directory.users and not directory.transfers and directory.is_home()
        self.coherence.trust_only_home(directory)
        if is_idle:
            self._away.pop(directory, None)
            self._vacate(directory)

    def _tidy(self, directory: Directory) -> None:
        """Free a root that no task will use again, once the user's array is up to date."""
        if not directory.released or directory.users or directory.transfers:
            return
        if not directory.root.owned and not directory.is_home():
            self.coherence.send(directory.home, directory.whole, "write back", None)
            return
        self._vacate(directory)
        self.coherence.free_extent(directory)
        self._away.pop(directory, None)
        self.topology.directories.pop(directory.root, None)
        directory.free()

    def _vacate(self, directory: Directory) -> None:
        for copy in list(directory.copies.values()):
            self._changed[copy.node] = None
            eviction.vacate(copy)
            if copy.node.device is not None and not copy.node.copies:
                copy.node.device.trim()


def _only_awaited(job: Job) -> bool:
    """Whether all that follows the job is threads that want its results. Those can then come home
    while other tasks still run."""
    return job.successors is not None and all(
        isinstance(other, HostJob) and (other.takes_all_back or other.needs is not None)
        for other in job.successors
    )
