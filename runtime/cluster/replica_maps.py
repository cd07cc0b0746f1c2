"""The atlases of a runtime's roots, and the ways by which their data comes back to the program."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from startile.runtime.base.modes import READ_WRITE, SCRATCH, Mode
from startile.runtime.cluster.program import Value, blank, view_in, within
from startile.runtime.cluster.replica_map import Atlas, State, Use
from startile.runtime.cluster.versions import Load
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.overlap import aliases
from startile.runtime.data.root import Root, View
from startile.runtime.tasks.job import HostJob, Job, WriteBack

_HOMECOMING = Mode("rw", reads=False, writes=True)
"""It neither minds spoiled elements nor mends them."""


@dataclass(slots=True, eq=False)
class Fetch:
    """Versions that a job wants on the client, in an array that holds `box`."""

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
class Atlases:
    of: dict[Root, Atlas] = field(default_factory=dict)
    uses: dict[Job, list[Use | None]] = field(default_factory=dict)
    """For each job that has yet to be bound to versions, a use for each of its views. That is None
    for scratch, and for a view of no elements."""
    _written: dict[Root, None] = field(default_factory=dict)
    """Registered roots that tasks have been submitted to write since their last `WriteBack`."""
    _buffers: dict[Job, np.ndarray] = field(default_factory=dict)
    """Of the threads that borrow owned data."""

    def get(self, view: View) -> Atlas:
        if view.root not in self.of:
            self.of[view.root] = Atlas(view.root, view.layout)
        return self.of[view.root]

    def enlist(self, job: Job) -> None:
        """Before the graph hears of the job, so that both see a root in the same frame."""
        uses: list[Use | None] = []
        is_host_job = type(job) is HostJob
        for view, mode in zip(job.views, job.modes):  # noqa: B905, since the keyword is slow.
            root = view.root
            if mode is SCRATCH or 0 in view.layout.shape:
                uses.append(None)
                continue
            atlas = self.of.get(root) or self.get(view)
            # What a thread leaves unwritten, as when it raises, must keep its value.
            uses.append(atlas.use(view.layout, READ_WRITE if is_host_job and mode.writes else mode))
            atlas.users += 1
            if mode.writes and not root.owned and not is_host_job and mode is not _HOMECOMING:
                self._written[root] = None
        self.uses[job] = uses

    def dismiss(self, job: Job) -> None:
        """The job will not look at its atlases again."""
        for use in self.uses.pop(job, ()):
            if use is not None:
                use.atlas.users -= 1
                if use.atlas.is_released:
                    self._tidy(use.atlas)

    def release(self, root: Root) -> None:
        if (atlas := self.of.get(root)) is not None:
            atlas.is_released = True
            self._tidy(atlas)

    def write_backs(self, ids: Iterator[int], roots: list[Root] | None = None) -> list[WriteBack]:
        """For those of the roots, by default all, that need one."""
        away = [
            root for root in (self._written if roots is None else roots) if root in self._written
        ]
        for root in away:
            del self._written[root]
        views = [View(root, Layout.whole(root.shape), root.array) for root in away]
        return [WriteBack(next(ids), [view], [_HOMECOMING], None, 0.0) for view in views]

    def written_aliases(self, job: Job) -> list[Root]:
        shared = [view.root for view in job.views if view.root.shared] if self._written else []
        return [*{alias: None for root in shared for alias in aliases(root, writes=False)}]

    def fetch_for(self, job: Job) -> Fetch | None:
        """What must come before a thread's job, or a `WriteBack`, can go on. If anything."""
        if not (uses := self.uses.get(job)) or (use := uses[0]) is None:
            return None
        atlas, box, root = use.atlas, use.box, use.atlas.root
        borrows = isinstance(job, HostJob) and job.borrows
        if not root.owned:
            into = atlas.home(box)
        elif borrows:
            into = self._buffers[job] = blank(box, root.dtype, root.initial)
        else:
            return None
        away = [
            (part, state.holding) for part, state in atlas.states.items(box) if not state.is_home
        ]
        loads = [Load(holding, part) for part, holding in away if holding is not None]
        return Fetch(job, loads, into, box, "fetch" if borrows else "write back") if loads else None

    def fetched(self, fetch: Fetch) -> None:
        for use in filter(None, self.uses[fetch.job]):
            if not use.atlas.root.owned:
                use.atlas.came_home(use.box)

    def lend(self, job: HostJob) -> None:
        if (buffer := self._buffers.get(job)) is not None and (
            use := self.uses[job][0]
        ) is not None:
            (view,), (mode,) = job.views, job.modes
            loan = view_in(buffer, use.box, use.atlas.frame, view.layout)[1].view(view.root.dtype)
            loan.flags.writeable = mode.writes
            job.array = loan

    def take_back(self, job: Job, was_lent: bool) -> None:
        buffer = self._buffers.pop(job, None)
        for use in self.uses[job] if was_lent else ():
            if use is not None and use.writes and buffer is None:
                use.atlas.set(use.box, State(is_home=True))
            elif use is not None and use.writes and buffer is not None:
                version = use.atlas.version(use.box)
                version.value = buffer.copy(), None
                use.atlas.set(use.box, State(version.hold()))

    def clear(self) -> None:
        self.uses.clear()
        while self.of:
            self.of.popitem()[1].dissolve()

    def _tidy(self, atlas: Atlas) -> None:
        if not atlas.users:
            del self.of[atlas.root]
            atlas.dissolve()
