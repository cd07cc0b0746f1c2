"""The replica maps of all a runtime's roots, and the fetches that bring data back to the
program."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from startile.runtime.base.modes import READ_WRITE, SCRATCH, Mode
from startile.runtime.cluster.program import Value, blank, view_in, within
from startile.runtime.cluster.replica_map import ReplicaMap, State, Use
from startile.runtime.cluster.versions import Load
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.overlap import aliases
from startile.runtime.data.root import Root, View
from startile.runtime.tasks.job import HostJob, Job, WriteBack

_WRITE_BACK = Mode("rw", reads=False, writes=True)
"""The mode of a write-back. It is ordered as a write, but neither fails on spoiled elements nor
repairs them."""


@dataclass(slots=True, eq=False)
class Fetch:
    """An instruction to download the versions that a job needs, `into` an array that holds
    `box`."""

    job: Job
    loads: list[Load]
    into: np.ndarray
    box: Box
    reason: str

    def deliver(self, part: Box, value: Value) -> None:
        elements, spoiled = value
        where = True if spoiled is None else ~spoiled
        np.copyto(self.into[within(part, self.box)], elements, where=where)


@dataclass(slots=True)
class ReplicaMaps:
    of: dict[Root, ReplicaMap] = field(default_factory=dict)
    uses: dict[Job, list[Use | None]] = field(default_factory=dict)
    """For each job that has yet to be bound to versions, a use for each of its views. That is None
    for scratch, and for a view of no elements."""
    _written: dict[Root, None] = field(default_factory=dict)
    """Registered roots that tasks have been submitted to write since their last `WriteBack`."""
    _buffers: dict[Job, np.ndarray] = field(default_factory=dict)
    """The client's copy of the runtime-owned data that each thread borrows."""

    def get(self, view: View) -> ReplicaMap:
        if view.root not in self.of:
            self.of[view.root] = ReplicaMap(view.root, view.layout)
        return self.of[view.root]

    def enlist(self, job: Job) -> None:
        """Record which boxes a job uses. This must come before the graph adds the job, so that both
        see each root in the same frame."""
        uses: list[Use | None] = []
        is_host_job = type(job) is HostJob
        for view, mode in zip(job.views, job.modes):  # noqa: B905, since the keyword is slow.
            root = view.root
            if mode is SCRATCH or 0 in view.layout.shape:
                uses.append(None)
                continue
            replica_map = self.of.get(root) or self.get(view)
            # What a thread leaves unwritten, as when it raises, must keep its value.
            uses.append(
                replica_map.use(view.layout, READ_WRITE if is_host_job and mode.writes else mode)
            )
            replica_map.users += 1
            if mode.writes and not root.owned and not is_host_job and mode is not _WRITE_BACK:
                self._written[root] = None
        self.uses[job] = uses

    def note_write(self, root: Root) -> None:
        """Something other than a task has given the root a new version on a worker."""
        if not root.owned:
            self._written[root] = None

    def drop(self, view: View) -> None:
        """Forget the values of a view that no task is using."""
        replica_map = self.get(view)
        replica_map.set(replica_map.box_of(view.layout), State())

    def forget(self, job: Job) -> None:
        """Forget a job's uses, and any released root that it was the last to use."""
        for use in self.uses.pop(job, ()):
            if use is not None:
                use.replica_map.users -= 1
                if use.replica_map.is_released:
                    self._tidy(use.replica_map)

    def release(self, root: Root) -> None:
        if (replica_map := self.of.get(root)) is not None:
            replica_map.is_released = True
            self._tidy(replica_map)

    def write_backs(self, ids: Iterator[int], roots: list[Root] | None = None) -> list[WriteBack]:
        """Make a `WriteBack` for each of these roots, by default all, that tasks have written."""
        away = [
            root for root in (self._written if roots is None else roots) if root in self._written
        ]
        for root in away:
            del self._written[root]
        views = [View(root, Layout.whole(root.shape), root.array) for root in away]
        return [WriteBack(next(ids), [view], [_WRITE_BACK], None, 0.0) for view in views]

    def written_aliases(self, job: Job) -> list[Root]:
        """The other registrations of the memory that a job uses, if any root has been written."""
        shared = [view.root for view in job.views if view.root.shared] if self._written else []
        return [*{alias: None for root in shared for alias in aliases(root, writes=False)}]

    def fetch_for(self, job: Job) -> Fetch | None:
        """The download that a thread's job or a `WriteBack` must wait for. None if it needs
        none."""
        if not (uses := self.uses.get(job)) or (use := uses[0]) is None or _leaves_data(job):
            return None
        replica_map, box, root = use.replica_map, use.box, use.replica_map.root
        borrows = isinstance(job, HostJob) and job.borrows
        if not root.owned:
            into = replica_map.home(box)
        elif borrows:
            into = self._buffers[job] = blank(box, root.dtype, root.initial)
        else:
            return None
        away = [
            (part, state.holding)
            for part, state in replica_map.states.items(box)
            if not state.is_home
        ]
        loads = [Load(holding, part) for part, holding in away if holding is not None]
        return Fetch(job, loads, into, box, "fetch" if borrows else "write back") if loads else None

    def fetched(self, fetch: Fetch) -> None:
        for use in filter(None, self.uses[fetch.job]):
            if not use.replica_map.root.owned:
                use.replica_map.written_back(use.box)

    def lend(self, job: HostJob) -> None:
        """Give a thread that borrows runtime-owned data its array."""
        if (buffer := self._buffers.get(job)) is not None and (
            use := self.uses[job][0]
        ) is not None:
            (view,), (mode,) = job.views, job.modes
            array = view_in(buffer, use.box, use.replica_map.frame, view.layout)[1].view(
                view.root.dtype
            )
            array.flags.writeable = mode.writes
            job.array = array

    def take_back(self, job: Job, was_lent: bool) -> None:
        """Drop a job's copy of the data. If that `was_lent` to a thread, what the thread wrote
        becomes the current version."""
        buffer = self._buffers.pop(job, None)
        for use in self.uses[job] if was_lent and not _leaves_data(job) else ():
            if use is not None and use.writes and buffer is None:
                use.replica_map.set(use.box, State(is_home=True))
            elif use is not None and use.writes and buffer is not None:
                version = use.replica_map.version(use.box)
                version.value = buffer.copy(), None
                use.replica_map.set(use.box, State(version.hold()))

    def clear(self) -> None:
        self.uses.clear()
        while self.of:
            self.of.popitem()[1].dissolve()

    def _tidy(self, replica_map: ReplicaMap) -> None:
        if not replica_map.users:
            del self.of[replica_map.root]
            replica_map.dissolve()


def _leaves_data(job: Job) -> bool:
    return type(job) is HostJob and job.leaves_data
