"""The task graph: dependencies from access modes, and the spread of failures along them.

A job waits for the last writer of each region that it uses, and a writer also for the readers
since. So any order that the graph allows gives the result of the sequential program.
"""

from collections.abc import Iterable, Iterator, Sequence

from startile.runtime.codelet import SCRATCH, WRITE, Mode
from startile.runtime.data.overlap import aliases
from startile.runtime.data.root import View
from startile.runtime.data.spoilage import Spoilage
from startile.runtime.failure import Failure
from startile.runtime.job import Job


class Graph:
    def __init__(self) -> None:
        self.unfinished: dict[int, Job] = {}
        self.ever_spoiled = False
        """Until this is set, there is no need to ask about failures."""

    def add(self, job: Job, after: Sequence[int] = ()) -> None:
        """Link the job to those it waits for, and note the owned roots that it uses."""
        unfinished, id, modes = self.unfinished, job.id, job.modes
        unfinished[id] = job
        dependencies = [*after] if after else []
        for i, view in enumerate(job.views):
            mode = modes[i]
            if mode is SCRATCH:
                continue
            root = view.root
            root.usage.add(view, id, mode.writes, dependencies, unfinished)
            if root.shared:
                for alias in aliases(root, mode.writes):
                    dependencies += alias.usage.everyone(readers_too=mode.writes)
            if root.owned and root not in job.owned:
                job.owned += (root,)
        if not dependencies:
            return
        if len(dependencies) > 1 or dependencies[0] == id:  # A job may use a region twice.
            dependencies = [*{*dependencies} - {id}]
        job.dependencies = tuple(dependencies)
        for other in dependencies:
            if other in unfinished:
                predecessor = unfinished[other]
                if predecessor.successors is None:
                    predecessor.successors = [job]
                else:
                    predecessor.successors.append(job)
                job.blockers += 1

    def downstream(self, jobs: Iterable[Job]) -> set[Job]:
        """Every job that cannot start before one of `jobs` has ended."""
        reached: set[Job] = set()
        frontier = list(jobs)
        while frontier:
            new = {*(frontier.pop().successors or ())} - reached
            reached |= new
            frontier += new
        return reached

    def spoiled_input(self, job: Job) -> Failure | None:
        """The failure, if any, that left unwritten something that `job` reads."""
        for view, mode in _accesses(job):
            spoilage = view.root.spoilage
            if spoilage is not None and mode.reads and (failure := spoilage.cause(view.layout)):
                return failure
        return None

    def spoil_outputs(self, job: Job, failure: Failure) -> None:
        self.ever_spoiled = True
        for view, mode in _accesses(job):
            if mode.writes:
                root = view.root
                root.spoilage = root.spoilage or Spoilage(root.size)
                root.spoilage.spoil(view.layout, failure)

    def mend_outputs(self, job: Job) -> None:
        for view, mode in _accesses(job):
            root = view.root
            if root.spoilage is not None and mode is WRITE and root.spoilage.overwrite(view.layout):
                root.spoilage = None


def _accesses(job: Job) -> Iterator[tuple[View, Mode]]:
    return zip(job.views, job.modes, strict=True)
