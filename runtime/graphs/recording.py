"""The tasks submitted inside `capture()`, as jobs that never run and that each run copies.

A *temporary* of the graph is data that was made inside the block, and had no handle left at its
end. The graph keeps all its other data alive.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from startile.runtime.arguments import handle_list
from startile.runtime.base.modes import COMMUTE, READ_WRITE, SCRATCH
from startile.runtime.data.root import Root, View
from startile.runtime.handle import Handle, Lease
from startile.runtime.reads import Access
from startile.runtime.tasks.dependencies import Graph
from startile.runtime.tasks.job import Job, TaskJob

_GUESS_SECONDS = 1e-4


class Recording:
    def __init__(self) -> None:
        self.jobs: list[TaskJob] = []
        self.finished = False
        self.leases: dict[Root, Lease] = {}
        self.written: dict[Root, dict[View, None]] = {}
        """Neither has the temporaries."""
        self.users: dict[Root, list[int]] = {}
        """Of each temporary, the places of its tasks."""
        self.dependencies: list[tuple[int, ...]] = []
        """By place. `commute` tasks keep the order in which they were submitted."""
        self.accesses: list[Access] = []
        """To data that had unwritten elements, in order. The first run checks them."""
        self.before_run: list[Callable[[], None]] = []
        """Each may refuse a run by raising."""
        self.after_run: list[Callable[[], None]] = []
        """Called after each run in which no task failed."""
        self._created: dict[Root, weakref.ref[Lease]] = {}

    def created(self, handle: Handle) -> None:
        self._created[handle._lease.root] = weakref.ref(handle._lease)

    def add(self, job: TaskJob, arguments: Sequence[Any]) -> None:
        job.id, job.needs, job.context = len(self.jobs), None, None
        self.jobs.append(job)
        for argument in arguments:
            for handle in [argument] if type(argument) is Handle else handle_list(argument):
                if (root := handle._lease.root) not in self._created:
                    self.leases[root] = handle._lease

    def finish(self) -> None:
        for root, reference in self._created.items():
            if (lease := reference()) is not None and root.referenced:
                self.leases[root] = lease
        for job in self.jobs:
            for view, mode in zip(job.views, job.modes, strict=True):
                if view.root not in self.leases and mode is not SCRATCH:
                    self.users.setdefault(view.root, []).append(job.id)
                elif mode.writes:
                    self.written.setdefault(view.root, {})[view] = None
        self.dependencies = self._find_dependencies()
        self._created, self.finished = {}, True

    def _find_dependencies(self) -> list[tuple[int, ...]]:
        graph, twin = Graph(), twins(lambda root: True)
        for job in self.jobs:
            modes = [READ_WRITE if mode is COMMUTE else mode for mode in job.modes]
            graph.add(Job(job.id, [*map(twin, job.views)], modes, None, 0.0))
        return [job.dependencies for job in graph.unfinished.values()]

    def predicted_seconds(self) -> list[float]:
        """Of each task, where it is fastest."""
        signatures = {job.signature for job in self.jobs}
        seconds = {
            signature: min([o.predict()[0] or _GUESS_SECONDS for o in signature.options])
            for signature in signatures
        }
        return [seconds[job.signature] for job in self.jobs]


def critical_seconds(
    dependencies: Sequence[Sequence[int]], seconds: Sequence[float]
) -> list[float]:
    """The longest chain that starts with each task."""
    chains = [0.0] * len(seconds)
    for place in reversed(range(len(seconds))):
        chain = chains[place] = chains[place] + seconds[place]
        for earlier in dependencies[place]:
            if chains[earlier] < chain:
                chains[earlier] = chain
    return chains


def twins(
    wanted: Callable[[Root], Any], roots: dict[Root, Root] | None = None
) -> Callable[[View], View]:
    """A function that gives, for a view of a wanted root, the same view of a new root like it.
    `roots` takes the new ones."""
    made: dict[View, View] = {}
    new_roots = {} if roots is None else roots

    def twin(view: View) -> View:
        root = view.root
        if not wanted(root):
            return view
        if view not in made:
            if root not in new_roots:
                new_roots[root] = Root(root.identity[0], root.shape, root.dtype)
            made[view] = View(new_roots[root], view.layout, None)
        return made[view]

    return twin
