"""Computing chunks of a `dask.array` again, when a worker that was given up is holding them up.

Dask would wait for that worker for minutes, and Startile may not remove it, since others may be
using it. So the tasks behind such a chunk are copied under new keys, for workers that answer.
This module runs on the scheduler, which has those tasks. It changes nothing there.
"""

import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dask.task_spec import Alias
from distributed.metrics import monotonic
from distributed.protocol.pickle import dumps
from distributed.shuffle._core import P2PBarrierTask


class Workers(NamedTuple):
    """The workers' addresses, sorted by what `Membership` knows of them."""

    usable: set[str]
    stuck: set[str]
    """The workers that run no tasks."""
    unreachable: set[str]
    """The stuck workers whose data cannot be fetched either."""


class Plan(NamedTuple):
    names: dict[Any, Any]
    """The key that is to stand in for each chunk that is held up."""
    obstacles: dict[Any, str]
    """For each chunk that is held up and can have no substitute, the reason."""
    tasks: dict[Any, Any]
    restrictions: dict[Any, list[str]]
    resources: dict[Any, dict[str, float]]


def plan(
    originals: dict[Any, Any], workers: Workers, timeout_seconds: float, dask_scheduler: Any
) -> bytes:
    """A pickled `Plan`. `originals` maps each awaited key to the chunk's own, which is the same
    unless it has a substitute already."""
    if not (workers.stuck or dask_scheduler.unrunnable):  # The usual case, while an array computes.
        originals = {}
    graph = _Graph(dask_scheduler, workers, timeout_seconds)
    known = dask_scheduler.tasks
    awaited = {known[n]: known[o] for n, o in originals.items() if n in known and o in known}
    delays = _spread(graph.missing(awaited), graph.delay)
    held_up = {task: awaited[task] for task in awaited if task in delays}
    refusals = _spread(graph.to_copy(held_up.values()), graph.refusal)
    obstacles = {
        task.key: f"{delays[task]}, and {refusals[original]}"
        for task, original in held_up.items()
        if original in refusals
    }
    held_up = {task: original for task, original in held_up.items() if original not in refusals}

    copied, token = graph.to_copy(held_up.values()), uuid.uuid4().hex
    everything = enumerate(copied | set(held_up.values()))
    renamed = {task: ("startile-substitute", token, i) for i, task in everything}
    names = {task.key: renamed[original] for task, original in held_up.items()}
    made = Plan(names, obstacles, {}, {}, {})
    for task, name in renamed.items():
        if task in copied:
            inputs = {x.key: renamed[x] for x in task.dependencies if x in renamed}
            made.tasks[name] = task.run_spec.substitute(inputs, key=name)
        else:  # An earlier substitute is held up, and the chunk itself no longer is.
            made.tasks[name] = Alias(name, task.key)
        made.restrictions[name] = sorted(graph.allowed(task) or workers.usable)
        made.resources[name] = (task in copied and task.resource_restrictions) or {}
    return bytes(dumps(made))


class _Graph:
    """Questions about the scheduler's `TaskState`s."""

    def __init__(self, scheduler: Any, workers: Workers, timeout_seconds: float) -> None:
        self._scheduler, self._workers = scheduler, workers
        self._timeout_seconds = timeout_seconds

    def missing(self, tasks: Iterable[Any], skip: Callable[[Any], bool] | None = None) -> set[Any]:
        """Those of the tasks whose values cannot be fetched now, and all that they wait for."""
        found, stack = set(), list(tasks)
        while stack:
            task = stack.pop()
            if task not in found and not self._is_fetchable(task) and not (skip and skip(task)):
                found.add(task)
                runner = task.processing_on
                is_running = runner is not None and runner.address not in self._workers.stuck
                stack += [
                    x for x in task.dependencies if not (is_running and runner in (x.who_has or ()))
                ]
        return found

    def to_copy(self, tasks: Iterable[Any]) -> set[Any]:
        """The missing tasks behind these, less those that are running and will end."""
        tasks = list(tasks)
        delays = _spread(self.missing(tasks), self.delay)
        return self.missing(tasks, lambda task: task.state == "processing" and task not in delays)

    def delay(self, task: Any) -> str | None:
        """Why this missing task will not be delivered, apart from its dependencies."""
        holders = {worker.address for worker in task.who_has or ()}
        if silent := holders & self._workers.unreachable:
            return f"{task.key!r} lies on the worker at {min(silent)}, which does not answer"
        if task.processing_on and (address := task.processing_on.address) in self._workers.stuck:
            return f"{task.key!r} was sent to the worker at {address}, which was given up"
        since = self._scheduler.unrunnable.get(task)
        if since is not None and monotonic() - since > self._timeout_seconds:
            return f"{task.key!r} has had no worker for {self._timeout_seconds:g} s"
        return None

    def refusal(self, task: Any) -> str | None:
        """Why this task cannot be copied."""
        if task.run_spec is None or task.has_lost_dependencies:
            return f"{task.key!r} cannot be computed again, since its data was scattered"
        if task.actor or any(isinstance(x.run_spec, P2PBarrierTask) for x in task.dependencies):
            return f"{task.key!r} cannot be computed twice, since it is of an actor or a shuffle"
        if not self.allowed(task):
            return f"the restrictions of {task.key!r} allow no other worker"
        return None

    def allowed(self, task: Any) -> set[str]:
        valid = None if task.loose_restrictions else self._scheduler.valid_workers(task)
        usable = self._workers.usable
        return usable if valid is None else usable & {worker.address for worker in valid}

    def _is_fetchable(self, task: Any) -> bool:
        """Whether every usable worker can get the task's value. Dask fetches from any holder, so
        one silent holder can block each worker that lacks the value."""
        holders = {worker.address for worker in task.who_has or ()}
        is_safe = holders.isdisjoint(self._workers.unreachable) or holders >= self._workers.usable
        return bool(holders) and is_safe


def _spread(tasks: set[Any], problem: Callable[[Any], str | None]) -> dict[Any, str]:
    """The problem of each of the tasks that has one, or depends on one that has."""
    found = {task: text for task in tasks if (text := problem(task))}
    stack = list(found)
    while stack:
        task = stack.pop()
        for dependent in (task.dependents & tasks) - found.keys():
            found[dependent] = found[task]
            stack.append(dependent)
    return found
