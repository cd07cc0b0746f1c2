"""The scheduler, as a synchronous state machine: events in, actions out.

An engine reports what happened (`submit`, `wait`, `finish`, `arrive`, `release`, `cancel`) and then
calls `dispatch`, which returns the tasks and transfers to start and the threads to wake. The core
holds no thread, lock or clock: the engine says what time it is, and never calls from two threads
at once.

The core orders jobs, admits their memory, wakes threads and ends jobs. Which worker runs a ready
task, and how its data gets there, is up to the core's `Placement`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from startile.runtime.base.errors import Disabled, StateError
from startile.runtime.base.failure import Failure
from startile.runtime.data.root import Root
from startile.runtime.devices import Device
from startile.runtime.memory.transfer import Transfer
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.scheduler.placement import Action, Placement
from startile.runtime.scheduler.reservation import Reservation
from startile.runtime.tasks.dependencies import Graph
from startile.runtime.tasks.job import Callback, Group, HostJob, Job, Released, TaskJob
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.states import DONE, RUNNING, STAGING, STARTED

__all__ = ["Action", "Core"]

_FEW_VIEWS = 16


class Core:
    def __init__(
        self,
        placement: Placement,
        budget: Budget,
        window: int,
        observe: Callable[[list[TaskJob] | Job | Transfer | Released], None],
        joins: bool = False,
    ) -> None:
        """`window` is how many jobs may be unfinished before a submitter has to wait. `observe` is
        called with each list of tasks that end together, and with each other job and transfer as it
        ends. `joins` is as in `Graph`. It does not suit a placement that plans ahead, which cannot
        plan past a join until that has ended."""
        self.placement, self.budget, self.window = placement, budget, window
        self.graph = Graph(joins)
        self.failures, self.staging = self.graph.failures, placement.staging
        self.topology = None if self.staging is None else self.staging.topology
        self.sleepers: dict[HostJob, None] = {}
        """The threads that wait, as an ordered set."""
        self.borrowers: dict[HostJob, None] = {}
        """The threads that hold data, as an ordered set."""
        self.reservations: dict[Reservation, None] = {}
        """The workers that are set aside for compiled graphs, as an ordered set."""
        self.callbacks: list[Callback] = []
        """Those that are due. The engine takes them from here."""
        self.progress = 0
        """Grows whenever a task, a transfer or a borrow ends."""
        self.bar: Callable[[Option, str], None] = lambda option, reason: None
        """Called with each option that has disabled itself, and the reason."""
        self._throttled: list[HostJob] = []
        self._fence: HostJob | None = None
        """A thread that has borrowed all data. Every later job waits for it."""
        self._observe, self._moves_data = observe, placement.view.moves_data
        self._add = placement.add if self._moves_data else self.graph.add
        self._groups: dict[Hashable, Group] = {}
        self._refused = 0
        """How many jobs at the head of the budget's queue have been refused memory."""
        self._actions: list[Action] = []
        self._released: list[int] = []
        """Ids of the roots that were released since the last `dispatch`, for the trace."""
        placement.attach(self.graph, budget, self._actions)

    @property
    def view(self) -> MachineState:
        return self.placement.view

    @property
    def running(self) -> int:
        return self.placement.running

    # Events

    def submit(self, job: Job, after: Sequence[int] = ()) -> None:
        if type(job) is TaskJob and job.after:
            after = (*after, *[other.id for other in job.after])
        if self._fence is not None:
            after = (*after, self._fence.id)
        self._add(job, after)
        if self.reservations and _follows_reservations(job):
            for reservation in self.reservations:
                reservation.blocked.append(job)
                job.blockers += 1
        if job.owned and self.budget.enlist(job):
            job.blockers += 1
        if not job.blockers:
            self.graph.ready.append(job)
        if type(job) is TaskJob and job.group_key is not None:
            job.group = self._groups[job.group_key] = self._groups.get(job.group_key) or Group()
            job.group.add(job.signature)

    def reserve(self, reservation: Reservation, device: Device, most: int) -> bool:
        """If no job is unfinished, take a device's first `most` idle workers. True if any were.

        This and `end_reservation` may be interrupted by Ctrl-C wherever Python allows that, which
        is at a call or at the end of a loop's body. Each leaves the core consistent there.
        """
        if self.graph.unfinished:
            return False
        idle, taken = self.placement.view.idle, reservation.workers
        self.reservations[reservation] = None
        for worker in self.placement.view.workers[device]:
            if worker in idle:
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
            self.placement.view.idle |= reservation.workers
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
        """A worker is through with a task, which raised `error` if that is not None."""
        self.progress += 1
        if error is not None and isinstance(error, Disabled) and job.option is not None:
            self.bar(job.option, str(error))
        if self.placement.finish(job, error):
            self._complete([job])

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
            self._complete([job])
        elif job.state is STAGING and self.staging is not None:
            self.staging.reconsider()

    def stop_waiting(self, job: HostJob) -> None:
        """A thread's wait for some tasks has timed out. It leaves nothing behind, since a program
        may poll."""
        if job in self.sleepers:
            del self.sleepers[job]
            for id in job.dependencies:
                if (other := self.graph.unfinished.get(id)) is not None and other.successors:
                    other.successors.remove(job)
            job.dependencies, job.blockers = (), 0
            self.graph.ready.append(job)

    def release(self, root: Root) -> None:
        if root.owned or self.staging is not None:
            self._released.append(root.identity[0])
        if root.owned:
            self.budget.release(root)
        self.placement.release(root)

    def cancel(self) -> None:
        """Nothing that has yet to start will run, and every waiting thread is told so."""
        failure = self.failures.cancellation()
        for job in self.graph.unfinished.values():
            if job.state not in STARTED and job.failure is None and not self.failures.spares(job):
                job.failure = failure
        for sleeper in list(self.sleepers):
            self._wake(sleeper, failure)
        self.placement.cancel()

    # Actions

    def dispatch(self, now: float) -> list[Action]:
        """Start each `TaskJob` on its `worker`, perform each `Transfer`, wake each `HostJob`."""
        placement, ready, budget = self.placement, self.graph.ready, self.budget
        placement.view.now = now
        if self._released:
            self._observe(Released((*self._released,), now))
            self._released.clear()
        while True:
            if budget.waiting:
                self._admit()
            while ready:
                job = ready.popleft()
                if (not job.turns or self.graph.take_turns(job)) and not placement.accept(job, now):
                    self._conclude(job, now)
            again = placement.advance(now)
            if placement.returned:
                self._conclude_returned(now)
            elif not ready and not again and (placement.running or not self._break_stall()):
                break
        placement.view.last_finisher = None
        if self._throttled and len(self.graph.unfinished) <= self.window // 2:
            self._unthrottle()
        actions = self._actions[:]
        self._actions.clear()
        return actions

    def _admit(self) -> None:
        for place, job in enumerate(self.budget.admitted()):
            self._let_in(job, was_refused=place < self._refused)
        self._refused = len(self.budget.waiting)

    def _let_in(self, job: Job, was_refused: bool) -> None:
        self.graph.unblock(job)
        if was_refused and type(job) is TaskJob and not job.blockers:
            job.note(waited_for_memory=True)

    def _conclude_returned(self, now: float) -> None:
        for item in self.placement.returned:
            self.progress += 1
            if isinstance(item, list):
                self._complete(item)
            else:
                self._conclude(item, now)
        self.placement.returned.clear()

    def _conclude(self, job: Job, now: float) -> None:
        """End a job that has no more to wait for, or wake its thread if that is to borrow data."""
        if type(job) is not TaskJob or job.worker is None:
            job.start = job.end = now
        if type(job) is Job:
            job.submitted = now
        elif type(job) is Callback:
            self.callbacks.append(job)
        elif type(job) is HostJob:
            self._wake(job)
            if job.borrows and job.failure is None:
                job.state = RUNNING
                self.borrowers[job] = None
                return
        self._complete([job])

    def _break_stall(self) -> bool:
        """Nothing runs. If some job or thread would wait for ever, act, and return True."""
        if self.reservations or not self.placement.is_stalled():
            return False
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

    def _complete(self, jobs: list[Any]) -> None:
        """End some tasks, in this order, or one job of another kind."""
        graph, are_tasks = self.graph, type(jobs[0]) is TaskJob
        unfinished, moves_data = graph.unfinished, self._moves_data
        for job in jobs:
            if are_tasks:
                job.args, job.context, job.after = None, None, ()
                if job.failure is not None:
                    graph.spoil_outputs(job, job.failure)
                if job.group is not None:
                    self._leave_group(job)
            if graph.ever_spoiled and job.failure is None:
                graph.mend_outputs(job)
            if moves_data:
                self.placement.retire(job)
            if job.owned:
                self.budget.retire(job)
        self._observe(jobs if are_tasks else jobs[0])
        for job in jobs:
            job.views = job.owned = ()  # The user may keep the task, which must not keep the data.
            job.state = DONE
            del unfinished[job.id]
            if job.turns:
                graph.pass_turns(job)
            if job.successors is not None:
                for successor in job.successors:
                    successor.blockers -= 1
                    if not successor.blockers:
                        graph.ready.append(successor)
                job.successors = None

    def _leave_group(self, job: TaskJob) -> None:
        if job.group is not None and not job.group.remove(job.signature):
            del self._groups[job.group_key]
        job.group = None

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


def _runs_tasks(job: Job) -> bool:
    return type(job) is TaskJob or (type(job) is HostJob and job.replays)


def _follows_reservations(job: Job) -> bool:
    """Whether the job writes a registered array, or waits for everything."""
    if type(job) is HostJob and job.takes_all_back:
        return True
    pairs = zip(job.views, job.modes, strict=True)
    return any(mode.writes and not view.root.owned for view, mode in pairs)
