"""The ready tasks, which a policy holds. Each of the policy's choices is checked here."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

from startile.runtime.base.errors import ArgumentError
from startile.runtime.devices import Worker
from startile.runtime.scheduler.machine_state import MachineState
from startile.runtime.scheduler.policies.policy import Policy
from startile.runtime.tasks.job import Job, TaskJob
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.states import QUEUED, WAITING

Returned = list[Job | list[TaskJob]]


class ReadyTasks:
    def __init__(self, policy: Policy, cancelled: Returned) -> None:
        """A task that was cancelled while the policy held it is appended to `cancelled`."""
        self._policy, self._cancelled = policy, cancelled
        self.count = 0
        """How many tasks the policy holds, with those that are pinned."""
        self._pinned: dict[Worker, list[tuple[int, int, TaskJob]]] = {}
        """The tasks that only one worker may run, as a heap by priority. It takes them first, and
        the policy is not asked."""

    def push(self, job: TaskJob, view: MachineState) -> None:
        job.state = QUEUED
        self.count += 1
        if (index := job.signature.pinned) is None:
            self._policy.push(job, view)
        else:
            worker, job.reason = view.workers[job.options[0].device][index], "pinned"
            heappush(self._pinned.setdefault(worker, []), (-job.priority, job.id, job))

    def assign(self, view: MachineState, start: Callable[[TaskJob, Worker, Option], None]) -> bool:
        """Offer each idle worker a task, beginning with the worker that finished last, and `start`
        each task that is taken. Return True if another round of offers might start more."""
        was_taken = False
        for worker in [*reversed(view.idle)]:
            choice: Any = (
                self._pop(worker, view) if self._pinned else self._policy.pop(worker, view)
            )
            if choice is None:
                continue
            job, option = choice if type(choice) is tuple else (choice, None)
            if type(job) is not TaskJob or job.state is not QUEUED:
                raise ArgumentError(f"the policy popped {job}, which it did not hold")
            if not job.scores:
                job.scores = view.plain_scores(job)
            self.count, was_taken = self.count - 1, True
            if job.failure is not None:
                self._cancelled.append(job)
            else:
                if option is None:
                    option = _fastest(job, worker)
                elif (
                    option.device is not worker.device
                    or job.signature.options[option.index] is not option
                ):
                    raise ArgumentError(
                        f"the policy gave {worker.name} an option of {job} that it lacks"
                    )
                job.worker, job.option = worker, option
                option.history.in_flight += 1
                del view.idle[worker]
                start(job, worker, option)
            if not self.count:
                return False
        return was_taken and bool(view.idle)

    def take_back(self, view: MachineState) -> list[TaskJob]:
        """Return every task that the policy holds. A policy cannot be reset, so every worker is
        shown as idle, and is offered tasks until none is left."""
        everyone = [worker for workers in view.workers.values() for worker in workers]
        idle, view.idle = view.idle, dict.fromkeys(everyone)
        view.busy_until = {device: [0.0] * device.workers for device in view.workers}
        jobs: list[TaskJob] = []
        while held := self.count:
            for worker in everyone:
                choice: Any = self._pop(worker, view) if self.count else None
                if choice is not None:
                    jobs.append(job := choice[0] if type(choice) is tuple else choice)
                    job.state, job.scores = WAITING, ()
                    self.count -= 1
            if self.count == held:
                raise self.withheld()
        view.idle = idle
        return jobs

    def _pop(self, worker: Worker, view: MachineState) -> Any:
        if (queue := self._pinned.get(worker)) is None:
            return self._policy.pop(worker, view)
        if len(queue) == 1:
            del self._pinned[worker]
        return heappop(queue)[-1]

    def withheld(self) -> ArgumentError:
        """The error for a policy that gives its tasks to no worker."""
        return ArgumentError(f"the policy holds {self.count} tasks, and every worker is idle")


def _fastest(job: TaskJob, worker: Worker) -> Option:
    options = [option for option in job.options if option.device is worker.device]
    if not options:
        raise ArgumentError(f"the policy gave {job} to {worker.name}, which cannot run it")
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda option: (option.samples_wanted <= 0, option.predict()[0] or 0.0))
