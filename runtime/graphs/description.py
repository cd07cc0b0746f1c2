"""What the trace and the cost models need to know of a compiled graph's tasks."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.parameters import Parameters, Values
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.signature import Signatures
from startile.runtime.trace.replays import PlannedGraph, PlannedTask


class Kind(NamedTuple):
    """What some tasks of a graph have in common, so that they can be counted together."""

    label: str | None
    codelet: str
    option: Option
    task: int
    """The index of the first such task."""


class Description:
    def __init__(
        self,
        graph: TaskGraph,
        options: Sequence[Option],
        order: np.ndarray,
        threads: Sequence[int | None],
        parameters: Parameters,
        signatures: Signatures,
    ) -> None:
        """`options` and `threads` have each task's, and `order` the task in each row of a log."""
        self.kinds: list[Kind] = []
        numbers: dict[object, int] = {}
        kinds = []
        for index, (task, option) in enumerate(zip(graph.tasks, options, strict=True)):
            key = task.label, option.history, option.size, option.joules(None)
            kinds.append(numbers.setdefault(index if parameters.work else key, len(numbers)))
            if kinds[-1] == len(self.kinds):
                self.kinds.append(Kind(task.label, task.signature.codelet.name, option, index))
        self.row_kinds = np.array(kinds)[order]
        """For each row of a log, an index into `kinds`."""
        self.work = parameters.work

        plan = functools.partial(_planned, [x.index for x in options], kinds, threads, order)
        self._graph, self._plan, self._substitute = graph, plan, parameters.substitute
        self._signatures = signatures
        recorded = plan(graph)
        self._latest = self._recorded = parameters.recorded, lambda: recorded

    def planned(self, values: Values) -> Callable[[], PlannedGraph]:
        """A function that gives the tasks as they are with these values of the parameters.

        Working that out takes far longer than a short task, so it waits until the trace is read.
        """
        for known, answer in (self._latest, self._recorded):
            if values == known:
                return answer
        substitute = functools.partial(self._substitute, self._graph, values, self._signatures)
        self._latest = values, _Later(self._plan, substitute)
        return self._latest[1]


class _Later:
    __slots__ = ("_graph", "_plan", "_planned")

    def __init__(
        self, plan: Callable[[TaskGraph], PlannedGraph], graph: Callable[[], TaskGraph]
    ) -> None:
        self._plan, self._graph = plan, graph
        self._planned: PlannedGraph | None = None

    def __call__(self) -> PlannedGraph:
        self._planned = self._planned or self._plan(self._graph())
        return self._planned


def _planned(
    options: Sequence[int],
    kinds: Sequence[int],
    threads: Sequence[int | None],
    order: np.ndarray,
    graph: TaskGraph,
) -> PlannedGraph:
    regions = [(x.slot, *x.layout, x.broadcast_strides) for x in graph.operands]
    tasks = []
    for task, option, kind, thread in zip(graph.tasks, options, kinds, threads, strict=True):
        signature, group = task.signature, task.group
        tasks.append(
            PlannedTask(
                signature.outline, option, kind, thread, task.label, task.priority,
                group if group is None or type(group) is int else str(group), task.tag,
                signature.options[option].joules(None), task.dependencies,
                tuple([regions[n] for n in task.operands]),
            )
        )  # fmt: skip
    roots = [(slot.shape, slot.dtype.itemsize, slot.is_owned) for slot in graph.slots]
    return PlannedGraph(tasks, roots, order)
