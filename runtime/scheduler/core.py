"""The scheduler, as a synchronous state machine: events in, actions out.

An engine reports what happened (`submit`, `wait`, `finish`, `arrive`, `release`, `cancel`) and then
calls `dispatch`, which returns the tasks and transfers to start and the threads to wake. The core
holds no thread, lock or clock: the engine says what time it is, and never calls from two threads
at once.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from startile.runtime.base.errors import ArgumentError, Declined, Disabled, StateError
from startile.runtime.base.failure import Failure
from startile.runtime.data.root import Root
from startile.runtime.devices import Device, Worker
from startile.runtime.memory.nodes import Topology
from startile.runtime.memory.transfer import Transfer
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.scheduler.policies.policy import Policy
from startile.runtime.scheduler.reservation import Reservation
from startile.runtime.scheduler.staging import Staging
from startile.runtime.tasks.dependencies import Graph
from startile.runtime.tasks.failure import Failures, describe
from startile.runtime.tasks.job import (
    DONE,
    QUEUED,
    RUNNING,
    STAGING,
    WAITING,
    Group,
    HostJob,
    Job,
    Released,
    TaskJob,
)
from startile.runtime.tasks.option import Option

Action = Job | Transfer

_FEW_VIEWS = 16


class Core:
    def __init__(
        self,
        devices: Sequence[Device],
        policy: Policy,
        models: Models,
        budget: Budget,
        window: int,
        observe: Callable[[Action | Released], None],
        topology: Topology | None = None,
        overhead_seconds: float = 0.0,
    ) -> None:
        """`observe` is called with each job and transfer as it ends. Without a `topology` there is
        one memory, and no data ever moves."""
        self.graph, self.failures = Graph(), Failures()
        self.topology = topology
        self.staging = None if topology is None else Staging(topology)
        self.view = MachineState(devices, self.staging, overhead_seconds)
        self.budget, self.window = budget, window
        self.sleepers: dict[HostJob, None] = {}
        """Threads that wait. An ordered set."""
        self.borrowers: dict[HostJob, None] = {}
        self.reservations: dict[Reservation, None] = {}
        self.running = self.progress = 0
        """Tasks on workers, and how many tasks and transfers have ended."""
        self.bar: Callable[[Option, str], None] = lambda option, reason: None
        """Told of each option that has been disabled."""
        self._throttled: list[HostJob] = []
        self._fence: HostJob | None = None
        self._policy, self._models, self._observe = policy, models, observe
        self._groups: dict[Hashable, Group] = {}
        self._queued = self._staged = 0
        self._refused = 0
        """How many jobs at the head of the budget's queue have been refused memory."""
        self._actions: list[Action] = []
        self._released: list[int] = []

    # Events

    def submit(self, job: Job, after: Sequence[int] = ()) -> None:
        if self._fence is not None:
            after = (*after, self._fence.id)
        self.graph.add(job, after)
        if self.reservations and _follows_reservations(job):
            for reservation in self.reservations:
                reservation.blocked.append(job)
                job.blockers += 1
        if job.needs is not None and self.staging is not None:
            self.staging.enlist(job.needs)
        if job.owned and self.budget.enlist(job):
            job.blockers += 1
        if not job.blockers:
            self.graph.ready.append(job)
        if type(job) is TaskJob and job.group_key is not None:
            job.group = self._groups[job.group_key] = self._groups.get(job.group_key) or Group()
            job.group.add(job.signature)

    def reserve(self, reservation: Reservation, device: Device, most: int) -> bool:
        """If no job is unfinished, take up to `most` idle workers of a device. True if any were.

        This and `end_reservation` may be interrupted by Ctrl-C wherever Python allows that, which
        is at a call or at the end of a loop's body. Each leaves the core consistent there.
        """
        if self.graph.unfinished:
            return False
        idle, taken = self.view.idle, reservation.workers
        self.reservations[reservation] = None
        for worker in [*reversed(idle)]:
            if worker.device is device:
                del idle[worker]
                taken[worker] = None
                if len(taken) == most:
                    break
        if not taken:
            del self.reservations[reservation]
        return bool(taken)

    def end_reservation(self, reservation: Reservation) -> None:
        """It does nothing a second time. If any job is unfinished, it must not be interrupted."""
        if reservation in self.reservations:
            del self.reservations[reservation]
            self.view.idle |= reservation.workers
            self.progress += 1
            for job in reservation.blocked:
                self.graph.unblock(job)

    def wait(self, job: HostJob, after: Sequence[int] = ()) -> None:
        """A thread waits for the jobs `after`, and for its turn at the data in `job.views`."""
        self.sleepers[job] = None
        self.submit(job, after)

    def wait_for_all(self, job: HostJob) -> None:
        """A thread waits for the tasks submitted so far, and for their results to come home."""
        tasks = [id for id, other in self.graph.unfinished.items() if _runs_tasks(other)]
        job.takes_all_back = True
        self.wait(job, tasks)

    def take_over(self, job: HostJob) -> None:
        """A thread borrows the data in `job.views` to run tasks of its own. If the views are
        many and nothing else is going on, it borrows everything instead, which takes no time."""
        job.replays = True
        is_busy = self.graph.unfinished or self.reservations
        if is_busy or job.needs is not None or len(job.views) <= _FEW_VIEWS:
            self.wait(job)
        else:
            job.views = job.modes = ()
            self.wait(job)
            self._fence = job

    def throttle(self, job: HostJob) -> None:
        """A thread waits for the window to half empty."""
        self.sleepers[job], job.is_throttled = None, True
        self._throttled.append(job)

    def finish(self, job: TaskJob, error: BaseException | None) -> None:
        self.running -= 1
        self.progress += 1
        self.view.last_finisher = job.worker
        option = self._free_worker(job)
        job.held_bytes = self.budget.reserved_bytes
        if job.data_request is not None and job.data_request.node.capacity_bytes < math.inf:
            job.held_bytes = job.data_request.node.used_bytes
        elif option.device.link is not None:
            job.held_bytes = None
        if error is not None:
            if isinstance(error, Declined) and self._place_again(job, option, error):
                return
            self.failures.add(job, f"raised {describe(error)}", error)
        elif not (job.compiled or self._models.frozen or (job.report and job.report.more)):
            self._learn(job, option, job.end - job.start)
        self._complete(job)

    def arrive(self, transfer: Transfer, error: BaseException | None) -> None:
        assert self.staging is not None
        self.progress += 1
        if error is None:
            self._observe(transfer)
        self.staging.arrived(transfer, error)

    def give_back(self, job: HostJob, completed: bool) -> None:
        """A thread is through with what it borrowed, or has stopped waiting for it."""
        if not completed and job.failure is None:
            job.failure = Failure("the thread gave up")
        self.sleepers.pop(job, None)
        if job is self._fence:
            self._fence = None
        if job in self.borrowers:
            del self.borrowers[job]
            if job.failure is not None and job.must_finish:
                self.graph.spoil_outputs(job, job.failure)
            self.progress += 1
            self._complete(job)
        elif job.state is STAGING and self.staging is not None:
            self.staging.reconsider()

    def release(self, root: Root) -> None:
        if root.owned or self.staging is not None:
            self._released.append(root.identity[0])
        if root.owned:
            self.budget.release(root)
        if self.staging is not None:
            self.staging.release(root)

    def cancel(self) -> None:
        """Nothing that has yet to start will run, and every waiting thread is told so."""
        failure = self.failures.cancellation()
        for job in self.graph.unfinished.values():
            if job.state is not RUNNING and job.failure is None:
                job.failure = failure
        for sleeper in list(self.sleepers):
            self._wake(sleeper, failure)
        if self.staging is not None:
            self.staging.reconsider()

    # Actions

    def dispatch(self, now: float) -> list[Action]:
        """Start each `TaskJob` on its `worker`, perform each `Transfer`, wake each `HostJob`."""
        view, ready, budget, staging = self.view, self.graph.ready, self.budget, self.staging
        view.now = now
        if self._released:
            self._observe(Released((*self._released,), now))
            self._released.clear()
        while True:
            if budget.waiting:
                self._admit()
            while ready:
                job = ready.popleft()
                if not job.turns or self.graph.take_turns(job):
                    self._route(job, now)
            again = self._assign(now) if self._queued and view.idle else False
            if staging is not None:
                again |= self._stage(staging, now)
            if (
                not ready
                and not again
                and (self.running or self.reservations or not self._break_stall())
            ):
                break
        view.last_finisher = None
        if self._throttled and len(self.graph.unfinished) <= self.window // 2:
            self._unthrottle()
        actions, self._actions = self._actions, []
        return actions

    def _admit(self) -> None:
        for place, job in enumerate(self.budget.admitted()):
            self._let_in(job, was_refused=place < self._refused)
        self._refused = len(self.budget.waiting)

    def _let_in(self, job: Job, was_refused: bool) -> None:
        self.graph.unblock(job)
        if was_refused and type(job) is TaskJob:
            job.waited_for_memory = not job.blockers

    def _is_doomed(self, job: Job) -> bool:
        """Whether it has failed already, or would read what a failed task spoiled."""
        if self.graph.ever_spoiled and job.failure is None:
            job.failure = self.graph.spoiled_input(job)
            self.failures.note_skipped(job)
        return job.failure is not None

    def _route(self, job: Job, now: float) -> None:
        """Send on a job whose dependencies are met: to the policy, its thread, or its end."""
        job.ready = now
        if job.failure is None and not (self.graph.ever_spoiled and self._is_doomed(job)):
            if type(job) is TaskJob:
                job.state = QUEUED
                self._queued += 1
                self._policy.push(job, self.view)
                return
            if self.staging is not None and type(job) is HostJob and self.staging.serve(job):
                job.state = STAGING
                return
        self._conclude(job, now)

    def _conclude(self, job: Job, now: float) -> None:
        """For a job that no worker is to run."""
        job.start = job.end = now
        if type(job) is Job:
            job.submitted = now
        elif type(job) is HostJob:
            self._wake(job)
            if job.borrows and job.failure is None:
                job.state = RUNNING
                self.borrowers[job] = None
                return
        self._complete(job)

    def _assign(self, now: float) -> bool:
        """Offer each idle worker a task, starting with the one that finished last. True if that
        is worth doing again."""
        view, taken = self.view, False
        for worker in [*reversed(view.idle)]:
            choice: Any = self._policy.pop(worker, view)
            if choice is None:
                continue
            job, option = choice if type(choice) is tuple else (choice, None)
            if type(job) is not TaskJob or job.state is not QUEUED:
                raise ArgumentError(f"the policy popped {job}, which it did not hold")
            if not job.scores:
                job.scores = view.plain_scores(job)
            self._queued, taken = self._queued - 1, True
            if job.failure is None:
                self._occupy(worker, job, option or _fastest(job, worker), now)
            else:  # Cancelled while it was queued.
                self._conclude(job, now)
            if not self._queued:
                return False
        return taken and bool(view.idle)

    def _occupy(self, worker: Worker, job: TaskJob, option: Option, now: float) -> None:
        view, device = self.view, worker.device
        if option.device is not device or job.signature.options[option.index] is not option:
            raise ArgumentError(f"the policy gave {worker.name} an option of {job} that it lacks")
        job.worker, job.option = worker, option
        option.history.in_flight += 1
        del view.idle[worker]
        seconds = (job.scores[option.index][0] or 0.0) + view.overhead_seconds
        if job.needs is None or self.staging is None:
            self._start(job)
        else:
            seconds += view.missing(job, device)[1]
            job.state = STAGING
            self._staged += 1
            self.staging.demand(job, self.staging.topology.nodes[device.node])
        view.busy_until[device][worker.index] = now + seconds

    def _stage(self, staging: Staging, now: float) -> bool:
        """Start the jobs whose data has come, and the transfers. True if any job ended instead."""
        ended = False
        for job, request in staging.advance():
            error = request.error
            if type(job) is TaskJob:
                self._staged -= 1
                if request.begun:
                    self._start(job)
                    continue
                self._free_worker(job)
                job.worker = job.option = None
                if job.failure is None and error is not None:
                    self.failures.add(job, f"could not get its data: {describe(error)}", error)
            elif job.failure is None and error is not None:
                message = f"the data could not be brought to the host: {describe(error)}"
                job.failure = Failure(message, error, error_type=StateError)
            self._conclude(job, now)
            ended = True
        self._actions += staging.coherence.started
        staging.coherence.started.clear()
        return ended

    def _break_stall(self) -> bool:
        """No task runs. If some job or thread would wait for ever, act, and return True."""
        if self.staging is not None and self.staging.coherence.in_flight:
            return False
        if self._queued and not self._staged:
            raise withholding(self._queued)
        if not self.sleepers and not self.budget.waiting:
            return False
        asleep = {job.thread for job in self.sleepers}
        deadlocked = self.borrowers and all(job.thread in asleep for job in self.borrowers)
        if deadlocked and self._throttled:
            self._unthrottle()
            return True
        if self.budget.waiting and self._memory_would_help():
            self._let_in(self.budget.force(), was_refused=True)
            return True
        if deadlocked:
            borrowing = {job.thread for job in self.borrowers}
            held = "data" if self.staging is None else "data, or room under memory_limit,"
            message = (
                f"this would wait for {held} that the thread has acquired: end that block first"
            )
            victim = next(job for job in self.sleepers if job.thread in borrowing)
            self._wake(victim, Failure(message, error_type=StateError))
            return True
        return False

    def _memory_would_help(self) -> bool:
        """While data is borrowed, tasks behind it cannot free theirs. Going past the budget is
        then worth it only for a thread that is not itself behind the borrower."""
        if not self.borrowers:
            return True
        waiting = self.sleepers.keys() - self._throttled
        return bool(waiting and waiting - self.graph.downstream(self.borrowers))

    # Transitions

    def _start(self, job: TaskJob) -> None:
        job.state = RUNNING
        self.running += 1
        self._actions.append(job)

    def _free_worker(self, job: TaskJob) -> Option:
        worker, option, view = job.worker, job.option, self.view
        assert worker is not None
        assert option is not None
        view.idle[worker] = None
        view.busy_until[worker.device][worker.index] = 0.0
        option.history.in_flight -= 1
        return option

    def _place_again(self, job: TaskJob, declined: Option, error: Declined) -> bool:
        if isinstance(error, Disabled):
            self.bar(declined, str(error))
        job.wasted_joules += error.joules
        job.declined_seconds += job.end - job.start
        if len(job.options) == 1:
            return False
        old, job.signature = job.signature, job.signature.without(declined, str(error))
        if job.group is not None:
            job.group.add(job.signature)
            job.group.remove(old)
        if self.staging is not None:
            self.staging.withdraw(job)
        job.worker = job.option = job.reason = None
        job.state, job.scores, job.start = WAITING, (), 0.0
        self.graph.ready.append(job)
        return True

    def _learn(self, job: TaskJob, option: Option, seconds: float) -> None:
        option.history.learn(option.size, seconds)
        self._models.unsaved.add(option.history)
        if job.metered_joules is not None and option.energy_history is not None:
            option.energy_history.learn(option.size, job.metered_joules)
            self._models.unsaved.add(option.energy_history)
        if len(job.scores) > 1:
            for model in {other.history for other in job.options} - {option.history}:
                model.neglected_seconds += seconds

    def _complete(self, job: Job) -> None:
        graph = self.graph
        if type(job) is TaskJob:
            job.args = job.context = None
            if job.failure is not None:
                graph.spoil_outputs(job, job.failure)
            if job.group is not None:
                if not job.group.remove(job.signature):
                    del self._groups[job.group_key]
                job.group = None
        if graph.ever_spoiled and job.failure is None:
            graph.mend_outputs(job)
        if job.needs is not None and self.staging is not None:
            self.staging.retire(job)
        if job.owned:
            self.budget.retire(job)
        self._observe(job)
        job.views = job.owned = ()  # The user may keep the task, which must not keep the data.
        job.state = DONE
        del graph.unfinished[job.id]
        if job.turns:
            graph.pass_turns(job)
        if job.successors is not None:
            for successor in job.successors:
                successor.blockers -= 1
                if not successor.blockers:
                    graph.ready.append(successor)
            job.successors = None

    def _wake(self, job: HostJob, failure: Failure | None = None) -> None:
        if job in self.sleepers:
            del self.sleepers[job]
            job.failure = failure or job.failure
            self._actions.append(job)

    def _unthrottle(self) -> None:
        while self._throttled:
            self._wake(job := self._throttled.pop())
            job.start = job.end = self.view.now
            self._observe(job)


def withholding(tasks: int) -> ArgumentError:
    return ArgumentError(f"the policy holds {tasks} tasks, and every worker is idle")


def _runs_tasks(job: Job) -> bool:
    return type(job) is TaskJob or (type(job) is HostJob and job.replays)


def _follows_reservations(job: Job) -> bool:
    """Whether the job writes a registered array, or waits for everything."""
    if type(job) is HostJob and job.takes_all_back:
        return True
    pairs = zip(job.views, job.modes, strict=True)
    return any(mode.writes and not view.root.owned for view, mode in pairs)


def _fastest(job: TaskJob, worker: Worker) -> Option:
    options = [option for option in job.options if option.device is worker.device]
    if not options:
        raise ArgumentError(f"the policy gave {job} to {worker.name}, which cannot run it")
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda option: (option.samples_wanted <= 0, option.predict()[0] or 0.0))
