"""Running a captured graph through the core, by making a job of each task.

That serves whatever the executor cannot run: Python codelets, other devices, `memory_limit`, the
virtual clock and clusters. It also takes over when a compiled run stops early, so that failures
spread in one way only.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.base.failure import Failure
from startile.runtime.data.root import Root, View
from startile.runtime.engines.engine import Engine
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.memory.needs import Needs
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.failure import describe
from startile.runtime.tasks.job import TaskJob


@dataclass(slots=True)
class Remainder:
    """What is left of a run. By default, all of it."""

    first_id: int | None = None
    """The id of the graph's first task, if ids have been given out."""
    done: frozenset[int] = frozenset()
    errors: Mapping[int, BaseException] = field(default_factory=dict)
    """By the index of each task that raised."""
    contents: dict[int, np.ndarray] = field(default_factory=dict)
    """By slot, the bytes of the temporaries that tasks have begun to use."""
    cancellation: Failure | None = None
    """If it is given, the tasks that are left fail with it and do not run."""
    interruption: BaseException | None = None
    """What a signal's handler raised, for the caller to raise again."""


class Progress(NamedTuple):
    """How far a replayer has got with some runs. It may do fewer than it was asked for."""

    runs: int
    """How many are complete."""
    left: Remainder | None = None
    """What the core is to do of the next one."""
    is_over: bool = False
    """Whether `until` was true after the last."""


def submit(
    graph: TaskGraph,
    views: Sequence[View],
    engine: Engine,
    label: str | None,
    left: Remainder,
    copy_args: Callable[[Mapping[str, Any]], dict[str, Any]],
) -> list[TaskJob]:
    """Submit the tasks that are `left`. `views` has one for each of the graph's operands."""
    critical = graph.critical_seconds(graph.predicted_seconds())
    temporaries, jobs = _Temporaries(graph, views, left.contents), dict[int, TaskJob]()
    try:
        for index, task in enumerate(graph.tasks):
            if index in left.done:
                continue
            signature, operands, args, own_label, priority, group, tag, _, after = task
            id = next(engine.ids) if left.first_id is None else left.first_id + index
            job = TaskJob(
                id, [*map(temporaries.view, operands)], signature.modes, own_label or label,
                engine.now(), signature, args and copy_args(args), priority, group, tag,
            )  # fmt: skip
            job.critical_seconds, job.context = critical[index], task_context()
            job.after = [jobs[n] for n in after if n in jobs]
            job.needs = Needs.of(job.views, job.modes, engine.core.topology)
            if (error := left.errors.get(index)) is not None:
                add = engine.core.failures.add
                engine.atomically(partial(add, job, f"raised {describe(error)}", error))
            else:
                job.failure = left.cancellation
            engine.submit(job)
            jobs[index] = job
            for root in temporaries.ending_with(index):
                engine.release(root)
    finally:
        for root in temporaries.roots.values():
            engine.release(root)
    return [*jobs.values()]


class _Temporaries:
    """The new roots that stand for a graph's temporaries in one run."""

    def __init__(
        self, graph: TaskGraph, views: Sequence[View], contents: Mapping[int, np.ndarray]
    ) -> None:
        self._graph, self._recorded, self._contents = graph, views, contents
        self.roots: dict[int, Root] = {}
        """By slot, those that have been used and have users to come."""
        self._views: dict[int, View] = {}
        self._ends: dict[int, list[int]] = {}
        for slot, users in graph.users_of_temporaries().items():
            self._ends.setdefault(users[-1], []).append(slot)

    def view(self, operand: int) -> View:
        """This run's view for an operand, of a temporary or of other data."""
        recorded, slot = self._recorded[operand], self._graph.operands[operand].slot
        if not self._graph.slots[slot].is_temporary:
            return recorded
        if slot not in self.roots:
            like = recorded.root
            self.roots[slot] = root = Root(like.identity[0], like.shape, like.dtype)
            if slot in self._contents:
                np.copyto(root.buffer(), self._contents[slot])
        if operand not in self._views:
            self._views[operand] = View(self.roots[slot], recorded.layout, None)
        return self._views[operand]

    def ending_with(self, task: int) -> Iterable[Root]:
        """The roots whose last user is this task. They are forgotten."""
        return [self.roots.pop(slot) for slot in self._ends.get(task, ())]
