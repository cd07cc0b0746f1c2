"""The core, for workers that are too far away to be asked for one task at a time.

It places tasks *ahead*: a round of planning runs the policy on a modelled clock, a little way past
the present, and a task is ready as soon as those that it depends on have been placed. A task still
ends only when it has been reported and those have ended. So waiting, failures and the trace work as
they do on one machine.

A plan is never undone. The courier makes good what a lost worker had, and workers skip the readers
of a failed task themselves. Only a task that might read data which is known to be spoiled is not
placed ahead.
"""

import itertools
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from startile.runtime.base.errors import ClusterError
from startile.runtime.base.failure import Failure
from startile.runtime.base.modes import COMMUTE, READ_WRITE
from startile.runtime.cluster.atlases import Atlases, Fetch, WriteBack
from startile.runtime.cluster.backlog import Backlog
from startile.runtime.cluster.batch import Drafts, Order
from startile.runtime.cluster.fitting import Fitter, drain
from startile.runtime.cluster.members import RemoteDevice, learn_pace
from startile.runtime.cluster.outlook import Outlook
from startile.runtime.cluster.program import Execution
from startile.runtime.data.root import Root
from startile.runtime.devices import Worker
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Action, Core, withholding
from startile.runtime.scheduler.policies import Policy
from startile.runtime.tasks.failure import describe
from startile.runtime.tasks.job import (
    QUEUED,
    RUNNING,
    STAGING,
    WAITING,
    HostJob,
    Job,
    Released,
    TaskJob,
)
from startile.runtime.tasks.option import Option

_LOW, _HIGH = 1.0, 2.0
"""Once some worker has less than the first in hand, all are given up to the second. In spans."""
_LATENCY_SECONDS = 0.04
"""From the end of a round until its batches can start."""
_UNPROVEN_SECONDS = 5e-3
"""The least that a plan allows for a task that has never been measured, whatever it declares."""
_DISAGREEMENT = "a task before it failed on one worker and not on another"
"""Why a worker skipped a task, if the client knows of no spoiled input."""


class Outcome(NamedTuple):
    """How an order went."""

    order: Order
    device: RemoteDevice
    options: dict[Option, Option]
    """Where the device is not the planned one, what it used in place of each option."""
    executions: list[Execution | None]
    errors: dict[int, BaseException]


class Cancel(NamedTuple):
    orders: list[Order]


Errand = Order | Fetch | Cancel


class ClusterCore(Core):
    view: Outlook

    def __init__(
        self, policy: Policy, models: Models, observe: Callable[[Action | Released], None]
    ) -> None:
        super().__init__((), policy, models, Budget(0, 0), 0, observe)
        self.errands: list[Errand] = []
        """For the courier. The engine takes them from here."""
        self.atlases = Atlases()
        self.unplaced = 0
        self.stranded: list[tuple[TaskJob, str]] = []
        """Tasks that no present worker can run, each with the reason."""
        self._devices: tuple[RemoteDevice, ...] = ()
        self._drafts, self._backlog = Drafts(), Backlog()
        self.view = Outlook((), self._backlog)
        self._fitter = Fitter((), self.view, models)
        self._unpushed: list[TaskJob] = []
        self._ends: list[tuple[float, int, Worker]] = []
        self._last: dict[Worker, TaskJob] = {}
        """Placed, but not ended by the planner's clock, so its successors still wait."""
        self._ahead: set[int] = set()
        """Ended by that clock, but not in fact."""
        self._errors: dict[int, BaseException | Failure | None] = {}
        """Of the tasks that have been reported, until their dependencies have ended."""
        self._turns = itertools.count()
        self._now = 0.0

    # Events

    def regroup(self, devices: tuple[RemoteDevice, ...]) -> None:
        """Workers have come or gone. Whatever the policy holds is placed anew."""
        self._take_back_from_policy()
        for worker in list(self._last):
            self._pass_ahead(self._last.pop(worker))
        self._unpushed += [job for job, _ in self.stranded]
        self.stranded = []
        for group in self._groups.values():
            group.home = None
        self._devices, self.view = devices, Outlook(devices, self._backlog)
        self._fitter = Fitter(devices, self.view, self._models)
        workers = sum(device.workers for device in devices)
        self.budget.resize(sum(m.room_bytes for m in {d.member for d in devices}), workers)
        self.window = max(4096, 512 * workers)

    def submit(self, job: Job, after: Sequence[int] = ()) -> None:
        if aliases := self.atlases.written_aliases(job):
            self._write_back(aliases)
        if COMMUTE in job.modes:  # The order of submission is as good a serial order as any.
            job.modes = [READ_WRITE if mode is COMMUTE else mode for mode in job.modes]
        self.atlases.enlist(job)
        super().submit(job, after)
        if type(job) is TaskJob:
            self.unplaced += 1
            for id in job.dependencies:
                if id in self._ahead:
                    self.graph.unfinished[id].successors.pop()  # type: ignore[union-attr]
                    self.graph.unblock(job)

    def wait(self, job: HostJob, after: Sequence[int] = ()) -> None:
        if job.takes_all_back:
            self._write_back(None)
            others = self.graph.unfinished.items()
            after = [*after, *(id for id, other in others if type(other) is WriteBack)]
        super().wait(job, after)

    def report(self, outcome: Outcome, now: float) -> None:
        order, device, options, executions, errors = outcome
        self._backlog.remove(order, now)
        for reference in order.outputs:
            if (holding := reference()) is not None:
                holding.is_pending = False
        # Its member may have been lost since.
        view = self.view if device in self.view.workers else Outlook([device], self._backlog)
        actual = predicted = 0.0
        for step, (job, ran) in enumerate(zip(order.jobs, executions, strict=True)):
            assert job.option is not None
            job.option.history.in_flight -= 1
            error: BaseException | Failure | None = errors.get(step)
            if ran is None:
                job.worker = job.option = None
                job.start = job.end = now
                error = error or order.cancellation or ClusterError(_DISAGREEMENT)
            else:
                _fill_in(job, ran, view.workers[device], device.member.clock_offset)
                if device is not order.batch.device:
                    job.option = options[job.option]
                    job.reason = f"moved, since {order.batch.device.member.name} was lost"
                elif error is None and not (job.compiled or (job.report and job.report.more)):
                    seconds, source = job.option.predict()
                    if source == "history":
                        actual, predicted = actual + job.end - job.start, predicted + (seconds or 0)
                    pace = device.member.paces[device.index]
                    self._learn(job, job.option, (job.end - job.start) / pace)
            self._errors[job.id] = error
            self.graph.ready.append(job)
        self._backlog.learn(device, [x.end - x.start for x in executions if x and not x.compiled])
        if predicted > _UNPROVEN_SECONDS:
            learn_pace(device, actual / predicted, self._devices)

    def fetched(self, fetch: Fetch) -> None:
        self.running -= 1
        self.progress += 1
        self.atlases.fetched(fetch)
        self._conclude(fetch.job, self._now)

    def give_back(self, job: HostJob, completed: bool) -> None:
        if job in self.borrowers:
            self.atlases.take_back(job, was_lent=True)
        super().give_back(job, completed)

    def release(self, root: Root) -> None:
        super().release(root)
        self._write_back([root])
        self.atlases.release(root)

    def cancel(self) -> None:
        super().cancel()
        if orders := [order for order in self._backlog if order.cancellation is None]:
            failure = self.failures.cancellation()
            for order in orders:
                order.cancellation = failure
            self.errands.append(Cancel(orders))
        self._take_back_from_policy()
        self.graph.ready += [*self._unpushed, *(job for job, _ in self.stranded)]
        self._unpushed, self.stranded = [], []

    # Actions

    def dispatch(self, now: float) -> list[Action]:
        """Only wakes threads. Tasks go out by `plan`."""
        self._now = now
        return super().dispatch(now)

    def plan(self, now: float) -> None:
        """A round of planning, unless every worker has enough in hand."""
        self._now, view = now, self.view
        if not self.unplaced or not self._devices:
            return
        free_at, start = self._backlog.free_at(now), now + self._backlog.lead_seconds()
        everyone = (worker for workers in view.workers.values() for worker in workers)
        ends = self._ends = [
            (max(now, free_at.get(w, 0.0)), next(self._turns), w) for w in everyone
        ]
        heapify(ends)
        span = self._backlog.span_seconds(self.unplaced / len(ends))
        self._drafts.batch_seconds = _HIGH * span
        if ends[0][0] > start + _LOW * span + _LATENCY_SECONDS:
            return
        for when, _, worker in ends:
            view.busy_until[worker.device][worker.index] = when
        while ends and (clock := ends[0][0]) <= start + _HIGH * span + _LATENCY_SECONDS:
            view.now = clock
            while ends and ends[0][0] <= clock:
                self._set_idle(heappop(ends)[2])
            self._place(clock)
        view.idle.clear()
        view.last_finisher = None
        self._drafts.seal_all()
        for order in self._drafts.sealed:
            self._backlog.add(order)
        self.errands += self._drafts.sealed
        self._drafts.sealed.clear()
        if self._queued and not self.running:
            raise withholding(self._queued)

    def _place(self, clock: float) -> None:
        ready, view = self.graph.ready, self.view
        if self.budget.waiting:
            self._admit()
        while ready:
            self._route(ready.popleft(), self._now)
        jobs, self._unpushed = self._unpushed, []
        for job in jobs:
            if (problem := self._fitter.fit(job)) is not None:
                self.stranded.append((job, problem))
            else:
                job.state = QUEUED
                self._queued += 1
                self._policy.push(job, view)
        while self._queued and view.idle and self._assign(clock):
            pass

    def _route(self, job: Job, now: float) -> None:
        """A task comes here when it may be placed, and again when it has been reported."""
        if type(job) is not TaskJob:
            self._route_to_host(job, now)
        elif job.state is RUNNING:
            if not self._waits(job):
                self._settle(job)
        elif job.failure is None and not (self.graph.ever_spoiled and _is_in_doubt(job)):
            job.ready = now
            self._unpushed.append(job)
        elif not self._waits(job):
            job.ready = now
            if self._is_doomed(job):
                self._conclude(job, now)
            else:
                self._unpushed.append(job)

    def _route_to_host(self, job: Job, now: float) -> None:
        job.ready = now
        if type(job) is WriteBack:
            job.submitted, job.failure = now, None
        if not self._is_doomed(job) and (fetch := self.atlases.fetch_for(job)):
            job.state = STAGING
            self.running += 1
            self.errands.append(fetch)
        else:
            self._conclude(job, now)

    def _break_stall(self) -> bool:
        return not (self._queued or self._unpushed or self.stranded) and super()._break_stall()

    # Transitions

    def _start(self, job: TaskJob) -> None:
        worker, view = job.worker, self.view
        assert worker is not None
        assert job.option is not None
        assert isinstance(worker.device, RemoteDevice)
        seconds, source = job.option.predict()
        seconds = (seconds or 0.0) + view.overhead_seconds
        seconds = max(seconds, _UNPROVEN_SECONDS) if source == "prior" else seconds
        end = self._drafts.add(job, worker.device, view.now, seconds)
        view.busy_until[worker.device][worker.index] = end
        heappush(self._ends, (end, next(self._turns), worker))
        self.atlases.dismiss(job)
        self._last[worker], job.state = job, RUNNING
        self.running += 1
        self.unplaced -= 1

    def _set_idle(self, worker: Worker) -> None:
        view = self.view
        view.idle[worker] = None
        view.busy_until[worker.device][worker.index] = 0.0
        if (job := self._last.pop(worker, None)) is not None:
            view.last_finisher = worker
            self._pass_ahead(job)

    def _pass_ahead(self, job: TaskJob) -> None:
        if job.state is RUNNING:
            self._ahead.add(job.id)
            successors, job.successors = job.successors or (), None
            for successor in successors:
                if type(successor) is TaskJob:
                    self.graph.unblock(successor)
                else:
                    _follow(job, successor)

    def _waits(self, job: TaskJob) -> bool:
        """Make the job wait for those of its dependencies that it was let ahead of. True if any."""
        for id in job.dependencies:
            if id in self._ahead:
                _follow(self.graph.unfinished[id], job)
                job.blockers += 1
        return job.blockers > 0

    def _settle(self, job: TaskJob) -> None:
        error = self._errors.pop(job.id)
        self._ahead.discard(job.id)
        self.running -= 1
        self.progress += 1
        if isinstance(error, Failure):
            job.failure = error
        elif not self._is_doomed(job) and error is not None:
            verb = "raised" if job.worker is not None else "could not run:"
            self.failures.add(job, f"{verb} {describe(error)}", error)
        self._complete(job)

    def _conclude(self, job: Job, now: float) -> None:
        if type(job) is TaskJob:
            self.unplaced -= 1
        elif type(job) is HostJob and job.failure is None:
            self.atlases.lend(job)
        super()._conclude(job, self._now)

    def _complete(self, job: Job) -> None:
        if job.uses:
            self.atlases.take_back(job, was_lent=False)
            self.atlases.dismiss(job)
        if type(job) is TaskJob:
            job.cargo = None
        super()._complete(job)

    def _write_back(self, roots: list[Root] | None) -> None:
        for job in self.atlases.write_backs(self.graph.negative_ids, roots):
            self.atlases.enlist(job)
            Core.submit(self, job)

    def _take_back_from_policy(self) -> None:
        for job in drain(self._policy, self.view, self._queued):
            job.state, job.scores = WAITING, ()
            self._unpushed.append(job)
        self._queued = 0
        self._unpushed.sort(key=lambda job: job.id)


def _fill_in(job: TaskJob, ran: Execution, workers: list[Worker], clock_offset: float) -> None:
    job.worker = workers[ran.thread]
    job.start, job.end = ran.start - clock_offset, ran.end - clock_offset
    job.ready = min(job.ready, job.start)
    job.compiled, job.compile_seconds = ran.compiled, ran.compile_seconds
    job.metered_joules, job.report, job.held_bytes = ran.metered_joules, ran.report, ran.held_bytes


def _follow(job: Job, successor: Job) -> None:
    if job.successors is None:
        job.successors = []
    job.successors.append(successor)


def _is_in_doubt(job: Job) -> bool:
    return any(view.root.spoilage is not None for view in job.views)
