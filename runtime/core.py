"""The scheduler, as a synchronous state machine: events in, actions out.

An engine reports what happened (`submit`, `wait`, `finish`, `release`, `cancel`) and then calls
`dispatch`, which returns the jobs to start and the threads to wake. The core holds no thread, lock
or clock: the engine says what time it is, and never calls from two threads at once.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakSet

from startile.runtime.data.budget import Budget
from startile.runtime.data.root import Root
from startile.runtime.devices import Device
from startile.runtime.errors import StateError
from startile.runtime.failure import Failure
from startile.runtime.graph import Graph
from startile.runtime.job import DONE, QUEUED, RUNNING, WAITING, Group, HostJob, Job, TaskJob
from startile.runtime.models import Models
from startile.runtime.policies.policy import MachineView, Policy


class Core:
    def __init__(
        self,
        devices: Sequence[Device],
        policy: Policy,
        models: Models,
        budget: Budget,
        window: int,
        observe: Callable[[Job], None],
    ) -> None:
        """`observe` is called with each job as it ends."""
        self.graph = Graph()
        self.view = MachineView(devices)
        self.budget, self.window = budget, window
        self.failures: deque[Failure] = deque()
        """Those that `Runtime.wait` has yet to raise."""
        self.sleepers: dict[HostJob, None] = {}
        """Threads that wait. An ordered set."""
        self._last_failure: Failure | None = None
        self._unreported: WeakSet[Failure] = WeakSet()
        self._throttled: list[HostJob] = []
        self._borrowers: set[HostJob] = set()
        self._policy, self._unsaved_models, self._observe = policy, models.unsaved, observe
        self._groups: dict[Hashable, Group] = {}
        self._queued = self._running = 0
        self._ready: deque[Job] = deque()
        self._actions: list[Job] = []

    # Events

    def submit(self, job: Job, after: Sequence[int] = ()) -> None:
        job.state = WAITING
        self.graph.add(job, after)
        if job.owned and self.budget.enlist(job):
            job.blockers += 1
        if not job.blockers:
            self._ready.append(job)
        if isinstance(job, TaskJob) and job.group_key is not None:
            self._join_group(job)

    def wait(self, job: HostJob, after: Sequence[int] = ()) -> None:
        """A thread waits for the jobs `after`, and for its turn at the data in `job.views`."""
        self.sleepers[job] = None
        self.submit(job, after)

    def wait_for_all(self, job: HostJob) -> None:
        """A thread waits for the tasks submitted so far."""
        self.wait(
            job, [id for id, other in self.graph.unfinished.items() if isinstance(other, TaskJob)]
        )

    def throttle(self, job: HostJob) -> None:
        """A thread waits for the window to half empty."""
        self.sleepers[job] = None
        self._throttled.append(job)

    def finish(self, job: TaskJob, error: BaseException | None) -> None:
        worker, option, view = job.worker, job.option, self.view
        assert worker is not None
        assert option is not None
        self._running -= 1
        view.idle.append(worker)
        view.busy_until[worker.device][worker.index] = 0.0
        model = option.model
        model.in_flight -= 1
        if error is not None:
            self._fail(job, f"raised {_describe(error)}", error)
        elif not job.compiled:
            model.learn(option.size, job.end - job.start)
            self._unsaved_models.add(model)
        self._complete(job)

    def give_back(self, job: HostJob, completed: bool) -> None:
        """A thread is through with what it borrowed, or has stopped waiting for it."""
        if not completed and job.failure is None:
            job.failure = Failure("the thread gave up")
        self.sleepers.pop(job, None)
        if job in self._borrowers:
            self._borrowers.remove(job)
            self._complete(job)

    def release(self, root: Root) -> None:
        self.budget.release(root)

    def cancel(self) -> None:
        """Nothing that has yet to start will run, and every waiting thread is told so."""
        failure = Failure("the run was cancelled")
        self._unreported.add(failure)
        for job in self.graph.unfinished.values():
            if job.state is not RUNNING and job.failure is None:
                job.failure = failure
        for sleeper in list(self.sleepers):
            self._wake(sleeper, failure)

    # Actions

    def dispatch(self, now: float) -> list[Job]:
        """Each `TaskJob` returned is to start on its `worker`, and each `HostJob` to be woken."""
        view, ready, budget = self.view, self._ready, self.budget
        view.now = now
        while True:
            if budget.waiting:
                for job in budget.admitted():
                    self._unblock(job)
            while ready:
                self._route(ready.popleft(), now)
            while self._queued and view.idle and self._assign(now):
                pass
            if not ready and (self._running or not self._break_stall()):
                break
        if self._throttled and len(self.graph.unfinished) <= self.window // 2:
            self._unthrottle()
        actions, self._actions = self._actions, []
        return actions

    def _route(self, job: Job, now: float) -> None:
        """Send on a job whose dependencies are met: to the policy, its thread, or its end."""
        job.ready = now
        if self.graph.ever_spoiled and job.failure is None:
            self._check_inputs(job)
        if isinstance(job, TaskJob) and job.failure is None:
            job.state = QUEUED
            self._queued += 1
            self._policy.push(job, self.view)
            return
        job.start = job.end = now
        if isinstance(job, HostJob):
            self._wake(job)
            if job.borrows and job.failure is None:
                job.state = RUNNING
                self._borrowers.add(job)
                return
        self._complete(job)

    def _assign(self, now: float) -> bool:
        """Give a task to an idle worker, trying first the one that finished last."""
        view, i = self.view, len(self.view.idle)
        while True:
            i -= 1
            worker = view.idle[i]
            if (choice := self._policy.pop(worker, view)) is not None:
                break
            if not i:
                return False
        job, option = choice
        self._queued -= 1
        if job.failure is not None:  # Cancelled while it was queued.
            job.start = job.end = now
            self._complete(job)
            return True
        job.state, job.worker, job.option = RUNNING, worker, option
        option.model.in_flight += 1
        self._running += 1
        del view.idle[i]
        view.busy_until[worker.device][worker.index] = now + (job.scores[option.index][0] or 0.0)
        self._actions.append(job)
        return True

    def _break_stall(self) -> bool:
        """No task runs. If some job or thread would wait for ever, act, and return True."""
        if self._queued:
            raise RuntimeError(f"the policy holds {self._queued} tasks while every worker is idle")
        if not self.sleepers and not self.budget.waiting:
            return False
        asleep = {job.thread for job in self.sleepers}
        deadlocked = self._borrowers and all(job.thread in asleep for job in self._borrowers)
        if deadlocked and self._throttled:
            self._unthrottle()
            return True
        if self.budget.waiting and self._memory_would_help():
            if job := self.budget.force():
                self._unblock(job)
                return True
            if deadlocked or not self._borrowers:
                self._refuse_memory(self.budget.waiting[0])
                return True
        if deadlocked:
            borrowing = {job.thread for job in self._borrowers}
            message = "this would wait for data that the thread has acquired: end that block first"
            victim = next(job for job in self.sleepers if job.thread in borrowing)
            self._wake(victim, Failure(message, error_type=StateError))
            return True
        return False

    def _memory_would_help(self) -> bool:
        """While data is borrowed, tasks behind it cannot free theirs. Going past the budget is
        then worth it only for a thread that is not itself behind the borrower."""
        if not self._borrowers:
            return True
        waiting = self.sleepers.keys() - self._throttled
        return bool(waiting and waiting - self.graph.downstream(self._borrowers))

    # Transitions

    def _refuse_memory(self, job: Job) -> None:
        budget = self.budget
        message = (
            f"needs {budget.missing_bytes(job):,} bytes beside the {budget.reserved_bytes:,} that "
            f"handles hold, and memory_limit is {budget.limit_bytes:,}: raise the limit, "
            "use smaller tiles, or discard handles"
        )
        job.failure = self.graph.spoiled_input(job)
        if job.failure is None and isinstance(job, TaskJob):
            self._fail(job, message, MemoryError(message))
        elif job.failure is None:
            job.failure = Failure(f"this handle {message}", error_type=StateError)

    def _unblock(self, job: Job) -> None:
        job.blockers -= 1
        if not job.blockers:
            self._ready.append(job)

    def _fail(self, job: TaskJob, what: str, cause: BaseException) -> None:
        job.failure = Failure(f"{job} {what}", cause, job.id)
        self.failures.append(job.failure)
        if self._last_failure is not None:  # Only the latest keeps its data, for a debugger.
            self._last_failure.forget_locals()
        self._last_failure = job.failure

    def _check_inputs(self, job: Job) -> None:
        job.failure = self.graph.spoiled_input(job)
        # Whoever cancelled knows of the tasks dropped then, but not of later ones that this stops.
        if isinstance(job, TaskJob) and job.failure and job.failure in self._unreported:
            self._unreported.discard(job.failure)
            what = "did not run: a cancelled task left its input unwritten, so overwrite that first"
            self.failures.append(Failure(f"{job} {what}"))

    def _complete(self, job: Job) -> None:
        graph = self.graph
        if isinstance(job, TaskJob):
            job.args = None
            if job.failure is not None:
                graph.spoil_outputs(job, job.failure)
            if job.group is not None:
                self._leave_group(job, job.group)
        if graph.ever_spoiled and job.failure is None:
            graph.mend_outputs(job)
        if job.owned:
            self.budget.retire(job)
        self._observe(job)
        job.views = job.owned = ()  # The user may keep the task, which must not keep the data.
        job.state = DONE
        del graph.unfinished[job.id]
        if job.successors is not None:
            for successor in job.successors:
                self._unblock(successor)
            job.successors = None

    def _join_group(self, job: TaskJob) -> None:
        job.group = group = self._groups.get(job.group_key) or Group()
        self._groups[job.group_key] = group
        group.unfinished[job.signature] = group.unfinished.get(job.signature, 0) + 1
        group.size += 1

    def _leave_group(self, job: TaskJob, group: Group) -> None:
        job.group = None
        group.size -= 1
        group.unfinished[job.signature] -= 1
        if not group.unfinished[job.signature]:
            del group.unfinished[job.signature]
            if not group.unfinished:
                del self._groups[job.group_key]

    def _wake(self, job: HostJob, failure: Failure | None = None) -> None:
        if job in self.sleepers:
            del self.sleepers[job]
            job.failure = failure or job.failure
            self._actions.append(job)

    def _unthrottle(self) -> None:
        while self._throttled:
            self._wake(self._throttled.pop())


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # The user's exception has a broken __str__.
        return type(error).__name__
