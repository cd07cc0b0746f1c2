"""`TaskGraph`: recorded tasks, with all that submitting them would work out.

A graph holds no data and never changes, so threads can share it. Its tasks use numbered *slots*,
each of which stands for one array.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.base.modes import COMMUTE, READ_WRITE
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.tasks.dependencies import Graph
from startile.runtime.tasks.job import Job, TaskJob
from startile.runtime.tasks.signature import Signature

_GUESS_SECONDS = 1e-4


class Slot(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_owned: bool
    """Whether its memory is the runtime's."""
    is_temporary: bool
    """Whether only the graph's tasks use it, so that it lives for one run."""
    is_zeroed: bool = False
    """Whether it is a temporary that each run must start with zeros."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Operand(NamedTuple):
    """A view of a slot."""

    slot: int
    layout: Layout
    broadcast_strides: tuple[int, ...] | None = None
    """If the slot's array is broadcast, a number for each axis that is 0 where the view repeats."""
    starts: tuple[int, ...] = ()
    """The index in the slot of the view's first element. Only of a slot that each run binds."""
    axes: tuple[tuple[int, int], ...] = ()
    """Likewise, for each axis of the view: the slot's axis that it runs along, and the step. An
    added axis has step 0."""


class GraphTask(NamedTuple):
    signature: Signature
    operands: Sequence[int]
    """Indices into the graph's operands, with lists laid flat."""
    args: dict[str, Any] | None
    label: str | None
    priority: int
    group: Hashable
    tag: str | None
    dependencies: tuple[int, ...]
    """The indices of the earlier tasks that it waits for."""
    after: tuple[int, ...] = ()
    """Those of them that it was told to follow."""


class TaskGraph(NamedTuple):
    slots: Sequence[Slot]
    operands: Sequence[Operand]
    tasks: Sequence[GraphTask]

    def predicted_seconds(self) -> list[float]:
        """The duration of each task, where it is fastest."""
        seconds = {
            signature: min([o.predict()[0] or _GUESS_SECONDS for o in signature.options])
            for signature in {task.signature for task in self.tasks}
        }
        return [seconds[task.signature] for task in self.tasks]

    def critical_seconds(self, seconds: Sequence[float]) -> list[float]:
        """For each task, the longest chain that starts with it, if tasks last so many `seconds`."""
        chains = [0.0] * len(seconds)
        for index in reversed(range(len(seconds))):
            chain = chains[index] = chains[index] + seconds[index]
            for earlier in self.tasks[index].dependencies:
                if chains[earlier] < chain:
                    chains[earlier] = chain
        return chains

    def users_of_temporaries(self) -> dict[int, list[int]]:
        """For each temporary slot, in order of first use, the indices of its tasks."""
        users: dict[int, list[int]] = {}
        if any(slot.is_temporary for slot in self.slots):
            for index, task in enumerate(self.tasks):
                for slot in dict.fromkeys([self.operands[n].slot for n in task.operands]):
                    if self.slots[slot].is_temporary:
                        users.setdefault(slot, []).append(index)
        return users


def graph_of(
    jobs: Sequence[TaskJob], is_temporary: Callable[[Root], bool], first: Sequence[Root] = ()
) -> tuple[TaskGraph, list[View]]:
    """The graph of jobs that have not been submitted, and the view behind each of its operands.

    The roots in `first` get the first slots. `commute` tasks keep the order of the jobs.
    """
    slots = {root: n for n, root in enumerate(first)}
    operands: dict[View, int] = {}
    for job in jobs:
        for view in job.views:
            operands.setdefault(view, len(operands))
            slots.setdefault(view.root, len(slots))

    # Dependencies are found on new roots, since the real ones may have other users.
    roots = {root: Root(n, root.shape, root.dtype) for root, n in slots.items()}
    views = [View(roots[view.root], view.layout, None) for view in operands]
    order, tasks = Graph(), []
    for index, job in enumerate(jobs):
        used = [operands[view] for view in job.views]
        modes = [READ_WRITE if mode is COMMUTE else mode for mode in job.modes]
        after = tuple([other.id for other in job.after])
        order.add(node := Job(index, [views[n] for n in used], modes, None, 0.0), after)
        hints = job.label, job.priority, job.group_key, job.tag
        tasks.append(GraphTask(job.signature, used, job.args, *hints, node.dependencies, after))

    graph = TaskGraph(
        [_slot(root, is_temporary(root)) for root in slots],
        [Operand(slots[view.root], view.layout, view.region[-1]) for view in operands],
        tasks,
    )
    return graph, [*operands]


def _slot(root: Root, is_temporary: bool) -> Slot:
    is_zeroed = is_temporary and root.initial is not None
    return Slot(root.shape, root.dtype, root.owned, is_temporary, is_zeroed)
