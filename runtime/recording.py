"""Collecting the tasks that a thread submits inside `capture()`, and what data they keep alive.

A *temporary* of the graph is data that was made inside the block, and had no handle left at its
end. The graph keeps all its other data alive.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from startile.runtime.base.modes import SCRATCH
from startile.runtime.data.root import Root, View
from startile.runtime.graphs.graph import TaskGraph, graph_of
from startile.runtime.lease import Lease
from startile.runtime.reads import Access
from startile.runtime.tasks.job import TaskJob


class RunHook(NamedTuple):
    """Work for the calling thread around each run. Ctrl-C never leaves only some hooks ended."""

    begin: Callable[[], None] = lambda: None
    """It may refuse the run."""
    end: Callable[[bool], None] = lambda has_succeeded: None
    """It is called even if `begin` raised."""
    lock: Any = None
    """Held from before any hook begins until all have ended."""


class Recording:
    def __init__(self) -> None:
        self.tasks = 0
        """How many have been recorded."""
        self.graph: TaskGraph | None = None
        """None until the block has ended without an error."""
        self.views: Sequence[View] = ()
        """The data of each of the graph's operands."""
        self.leases: dict[Root, Lease] = {}
        """What keeps each root alive, other than the temporaries."""
        self.written: dict[Root, dict[View, None]] = {}
        """The views of those roots that tasks write."""
        self.accesses: list[Access] = []
        """The uses of data that had unwritten elements, in order. The first run checks them."""
        self.hooks: list[RunHook] = []
        self._jobs: list[TaskJob] = []
        self._created: dict[Root, weakref.ref[Lease]] = {}

    def created(self, lease: Lease) -> None:
        self._created[lease.root] = weakref.ref(lease)

    def add(self, job: TaskJob, leases: Iterable[Lease]) -> None:
        job.id, job.needs, job.context = self.tasks, None, None
        self._jobs.append(job)
        self.tasks += 1
        for lease in leases:
            if lease.root not in self._created:
                self.leases[lease.root] = lease

    def finish(self) -> None:
        for root, reference in self._created.items():
            if (lease := reference()) is not None and root.referenced:
                self.leases[root] = lease
        temporaries = set()
        for job in self._jobs:
            for view, mode in zip(job.views, job.modes, strict=True):
                if view.root not in self.leases and mode is not SCRATCH:
                    temporaries.add(view.root)
                elif mode.writes:
                    self.written.setdefault(view.root, {})[view] = None
        graph, self.views = graph_of(self._jobs, temporaries.__contains__)
        # The `fill` tasks that were recorded give a temporary its first values.
        slots = [slot._replace(is_zeroed=False) for slot in graph.slots]
        self.graph, self._jobs, self._created = graph._replace(slots=slots), [], {}
