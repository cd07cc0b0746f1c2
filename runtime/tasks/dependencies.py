"""The task graph: dependencies from access modes, and the spread of failures along them.

A job waits for the last writer of each region that it uses, and a writer also for the readers
since. So any order that the graph allows gives the result of the sequential program, with each
round of `commute` tasks in some serial order.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from startile.runtime.base.failure import Failure
from startile.runtime.base.modes import COMMUTE, SCRATCH, WRITE, Mode
from startile.runtime.data.overlap import aliases
from startile.runtime.data.root import View
from startile.runtime.data.spoilage import Spoilage
from startile.runtime.tasks.failure import Failures
from startile.runtime.tasks.job import Job, TaskJob
from startile.runtime.tasks.states import WAITING

MANY = 32
"""In a graph with joins, more tasks or cells than this are waited for through a join."""


class Graph:
    def __init__(self, joins: bool = False) -> None:
        """Without `joins`, only `commute` rounds add jobs that are not tasks, and n tasks may have
        n * n edges."""
        self.many = MANY if joins else math.inf
        self.unfinished: dict[int, Job] = {}
        self.ready: deque[Job] = deque()
        """Jobs that have nothing left to wait for. The core takes them from here."""
        self.negative_ids = itertools.count(-1, -1)
        """For the jobs that are not tasks."""
        self.failures = Failures()
        self.ever_spoiled = False
        """Until this is set, there is no need to ask about failures."""

    def add(self, job: Job, after: Sequence[int] = ()) -> None:
        """Link the job to those it waits for, and note the owned roots that it uses."""
        unfinished, id, modes = self.unfinished, job.id, job.modes
        unfinished[id], job.state, dependencies = job, WAITING, [*after]
        owned = dict.fromkeys(job.owned) if job.owned else {}
        for view, mode in zip(job.views, modes):  # noqa: B905, since the keyword is slow.
            if mode is SCRATCH:
                continue
            root = view.root
            if mode is not COMMUTE:
                root.usage.add(view, id, mode.writes, dependencies, self)
            if root.shared:
                for alias in aliases(root, mode.writes):
                    alias.usage.add_aliasing(id, mode.writes, dependencies, self)
            if root.owned:
                owned[root] = None
        if owned:
            job.owned = (*owned,)
        if COMMUTE in modes:
            self._add_commuting(job, dependencies)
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

    def join(self, ids: Sequence[int]) -> int:
        """The id of a job that ends once all of these have."""
        if len({*ids}) == 1:
            return ids[0]
        job = Job(next(self.negative_ids), (), (), None, 0.0)
        self.add(job, ids)
        if not job.blockers:
            self.ready.append(job)
        return job.id

    def unblock(self, job: Job) -> None:
        job.blockers -= 1
        if not job.blockers:
            self.ready.append(job)

    def take_turns(self, job: Job) -> bool:
        """Take all the turns that the job needs, or none and queue for one that is taken."""
        if busy := next((turn for turn in job.turns if turn.holder not in (None, job.id)), None):
            busy.waiting.append(job.id)
            return False
        for turn in job.turns:
            turn.holder = job.id
        return True

    def pass_turns(self, job: Job) -> None:
        turns, job.turns = job.turns, ()
        for turn in turns:
            turn.holder = None
        for turn in turns:
            while turn.waiting and turn.holder is None:
                if self.take_turns(waiter := self.unfinished[turn.waiting.popleft()]):
                    self.ready.append(waiter)

    def downstream(self, jobs: Iterable[Job]) -> set[Job]:
        """Every job that cannot start before one of `jobs` has ended."""
        reached: set[Job] = set()
        frontier = list(jobs)
        while frontier:
            new = {*(frontier.pop().successors or ())} - reached
            reached |= new
            frontier += new
        return reached

    def is_doomed(self, job: Job) -> bool:
        """Whether the job has a failure. One that would read spoiled data gets its failure here."""
        if self.ever_spoiled and job.failure is None:
            job.failure = self.spoiled_input(job)
            self.failures.note_skipped(job)
        return job.failure is not None

    def spoiled_input(self, job: Job) -> Failure | None:
        """The failure, if any, that left unwritten something that `job` reads, or else that of a
        task which it was to follow."""
        for view, mode in _accesses(job):
            spoilage = view.root.spoilage
            if spoilage is not None and mode.reads and (failure := spoilage.cause(view.layout)):
                return failure
        earlier = job.after if type(job) is TaskJob else ()
        return next((other.failure for other in earlier if other.failure is not None), None)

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

    def _add_commuting(self, job: Job, dependencies: list[int]) -> None:
        turns = []
        for view, mode in _accesses(job):
            if mode is COMMUTE:
                turns += view.root.usage.add_commuting(view, job.id, dependencies, self)
        job.turns = (*dict.fromkeys(turns),)


def _accesses(job: Job) -> Iterator[tuple[View, Mode]]:
    return zip(job.views, job.modes, strict=True)
