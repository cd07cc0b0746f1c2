"""`CompiledGraph`: a graph in the form that the executor runs. `tables.py` describes that form."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from startile.runtime.data.root import View, aligned
from startile.runtime.devices import Device
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs import schedule
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.log import Description
from startile.runtime.graphs.lowering import Lowering
from startile.runtime.graphs.parameters import Parameters, Values
from startile.runtime.graphs.tables import FIRST_PARAMETER, LINE, ONE, Row, State, Thread

NO_PARAMETERS = Parameters()


class Tables(NamedTuple):
    """The tasks, laid out for one assignment of them to threads."""

    words: np.ndarray
    initial_state: np.ndarray
    """What each run's state is a copy of."""
    tasks: np.ndarray
    """The index of each row's task."""
    planned_threads: Sequence[int]
    """The thread on whose list each task is."""
    threads: int
    parameters: slice
    """Where their values go in the state."""
    scratch: Sequence[np.ndarray]


class CompiledGraph:
    """Raises `NotCompilable` if the executor cannot call some task's implementation."""

    def __init__(
        self,
        graph: TaskGraph,
        engine: ThreadEngine,
        device: Device,
        views: Sequence[View] | None = None,
        parameters: Parameters = NO_PARAMETERS,
    ) -> None:
        """With `views`, one for each operand, it is a captured graph, which keeps its data.
        Without, each run binds new arrays."""
        self.engine, self.device, self._parameters = engine, device, parameters
        budget = engine.core.budget
        self.graph, self.arena = schedule.place_temporaries(graph, budget.nbytes, device.workers)
        self.lowering = Lowering(self.graph, self.arena, views, parameters, engine.cache)
        self.executor = self.lowering.executor
        options = self.lowering.options.values()
        self.may_call_blas = not all(option.implementation.compiles for option in options)
        self.root_ids: list[int] | None = None
        """The id of each slot's root, if the graph is a captured one."""
        if views is not None:
            self.root_ids = [0] * len(graph.slots)
            for operand, view in zip(graph.operands, views, strict=True):
                self.root_ids[operand.slot] = view.root.identity[0]
        self._described: tuple[Values, Tables, Description] | None = None
        self.plan(self.graph.predicted_seconds())

    def plan(self, seconds: Sequence[float]) -> None:
        """Deal the tasks to threads, as is best if each takes so many `seconds`."""
        self.tables = self._lay_out(schedule.plan(self.graph, seconds, self.device))

    def describe(self, values: Values, tables: Tables) -> Description:
        """What the trace and the cost models need to know of a run. The latest answer is kept."""
        known = self._described
        if known is None or known[0] != values or known[1] is not tables:
            graph, options = self.graph, self.lowering.options
            if values != self._parameters.recorded:
                graph = self._parameters.substitute(graph, values, self.engine.signatures)
            chosen = [options[task.signature].index for task in self.graph.tasks]
            described = Description.of(graph, chosen, tables.tasks, tables.planned_threads)
            known = self._described = values, tables, described
        return known[2]

    def _lay_out(self, lists: list[list[int]]) -> Tables:
        order = [*itertools.chain(*lists)]
        words, pending = self._rows(order), [len(self.graph.tasks[n].dependencies) for n in order]
        lowering, state = self.lowering, [0] * (2 * LINE * (len(lists) + 1))
        state[State.THREADS] = len(lists)
        state[State.RANKS] = len(words)
        words += lowering.ranks
        state[State.BOUNDS] = len(words)
        words += lowering.bounds
        state[State.BOUNDS_END] = len(words)
        tables = np.array(words, np.int64)
        state[State.TABLES] = tables.ctypes.data

        state[State.VALUES] = values = len(state)
        state += [0] * FIRST_PARAMETER
        state[values + ONE] = 1
        parameters = slice(len(state), len(state) + len(self._parameters.recorded))
        state += self._parameters.recorded
        state[State.ARRAY_VALUES] = len(state)
        state += [0] * (len(lowering.ranks) + sum(lowering.ranks) + LINE)
        state[State.PENDING] = len(state)
        state += pending

        frame_words = max([len(f.words) for f in lowering.frames if f.relocations], default=0)
        scratch = [aligned(lowering.scratch_bytes) for _ in lists if lowering.scratch_bytes]
        planned_threads, first_row = [0] * len(order), 0
        for thread, tasks in enumerate(lists):
            own = 2 * LINE * (thread + 1)
            state[own + Thread.CURSOR] = first_row
            state[own + Thread.END] = first_row = first_row + len(tasks)
            state[own + Thread.FRAME] = len(state) + LINE
            state[own + Thread.SCRATCH] = scratch[thread].ctypes.data if scratch else 0
            state += [0] * (LINE + frame_words)
            for task in tasks:
                planned_threads[task] = thread
        arrays = tables, np.array(state, np.int64), np.array(order, np.int64)
        return Tables(*arrays, planned_threads, len(lists), parameters, scratch)

    def _rows(self, order: list[int]) -> list[int]:
        """A row for each task in this order, and then the lists that the rows point to."""
        successors: list[list[int]] = [[] for _ in order]
        for row, task in enumerate(order):
            for earlier in self.graph.tasks[task].dependencies:
                successors[earlier].append(row)
        rows: list[int] = []
        words = [0] * (len(Row) * len(order))
        for task in order:
            frame = self.lowering.frames[task]
            rows.append(frame.function)
            for part in (frame.words, itertools.chain(*frame.relocations), successors[task]):
                rows.append(len(words))
                words += part
                rows.append(len(words))
        words[: len(rows)] = rows
        return words
