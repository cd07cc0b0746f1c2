"""`CompiledGraph`: a graph in the form that the executor runs. `tables.py` describes that form."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from startile.runtime.data.root import View, aligned
from startile.runtime.devices import Device
from startile.runtime.devices.cuda import Cuda
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs import schedule
from startile.runtime.graphs.description import Description
from startile.runtime.graphs.gpu_lowering import GpuLowering
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.lowering import Lowering
from startile.runtime.graphs.parameters import Parameters
from startile.runtime.graphs.parking import Parking
from startile.runtime.graphs.tables import (
    FIRST_PARAMETER,
    FIRST_THREAD,
    LINE,
    ONE,
    THREAD_WORDS,
    Log,
    Row,
    State,
    Thread,
)

NO_PARAMETERS = Parameters()


@dataclass(frozen=True, slots=True, eq=False)
class Tables:
    """The tasks, laid out for one assignment of them to threads."""

    words: np.ndarray
    initial_state: np.ndarray
    """What each run's state is a copy of."""
    empty_log: np.ndarray
    tasks: np.ndarray
    """The index of each row's task."""
    threads: int
    parameters: int
    """How many there are."""
    scratch: Sequence[np.ndarray]
    description: Description


class CompiledGraph:
    """Raises `NotCompilable` if the executor cannot call some task's implementation."""

    def __init__(
        self,
        graph: TaskGraph,
        engine: ThreadEngine,
        device: Device,
        views: Sequence[View] | None = None,
        parameters: Parameters = NO_PARAMETERS,
        arrays: Sequence[np.ndarray] = (),
    ) -> None:
        """With `views`, one for each operand, it is a captured graph, which keeps its data.
        Without, each run binds new arrays. On a GPU, those must be like `arrays`."""
        self.engine, self.device, self._parameters = engine, device, parameters
        budget = engine.core.budget
        self.graph, self.arena = schedule.place_temporaries(graph, budget.nbytes, device.workers)
        given = self.graph, self.arena
        self.lowering = (
            GpuLowering(*given, arrays, parameters, engine.cache, device)
            if isinstance(device, Cuda)
            else Lowering(*given, views, parameters, engine.cache)
        )
        self.only_launches = isinstance(device, Cuda)
        """Whether a task is over for the executor once its commands are on a stream."""
        self.executor = self.lowering.executor
        self.parking = Parking.of(engine, self.executor)
        options = self.lowering.options.values()
        self.may_call_blas = not all(option.implementation.compiles for option in options)
        self.root_ids: list[int] | None = None
        """The id of each slot's root, if the graph is a captured one."""
        if views is not None:
            self.root_ids = [0] * len(graph.slots)
            for operand, view in zip(graph.operands, views, strict=True):
                self.root_ids[operand.slot] = view.root.identity[0]
        self.is_calibrated = False
        """Whether its tasks' cost models have enough samples, so that a run's report can wait."""
        self.plan(self.graph.predicted_seconds())

    def plan(self, seconds: Sequence[float]) -> None:
        """Deal the tasks to threads, as is best if each takes so many `seconds`."""
        if self.only_launches:
            self.tables = self._lay_out([[*range(len(seconds))]])
        else:
            self.tables = self._lay_out(schedule.plan(self.graph, seconds, self.device))

    def _lay_out(self, lists: list[list[int]]) -> Tables:
        order = [*itertools.chain(*lists)]
        words, pending = self._rows(order), [len(self.graph.tasks[n].dependencies) for n in order]
        lowering, state = self.lowering, [0] * (FIRST_THREAD + THREAD_WORDS * len(lists))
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
        parameters = len(self._parameters.recorded)
        state += *self._parameters.recorded, *[0] * lowering.gpu_values
        state[State.ARRAY_VALUES] = len(state)
        state += [0] * (len(lowering.ranks) + sum(lowering.ranks) + LINE)
        state[State.PENDING] = len(state)
        state += pending

        frame_words = max([len(f.words) for f in lowering.frames if f.relocations], default=0)
        scratch = [aligned(lowering.scratch_bytes) for _ in lists if lowering.scratch_bytes]
        planned_threads, first_row, binding = [0] * len(order), 0, self.engine.binding
        neighbours = [range(len(lists))] * len(lists)
        if binding is not None and binding.device is self.device:
            neighbours, table = binding.neighbours, binding.worker_of_cpu
            state[State.CURRENT_CPU] = binding.current_cpu_address
            state[State.THREAD_OF_CPU], state[State.CPUS] = table.ctypes.data, len(table)
        for thread, tasks in enumerate(lists):
            own = FIRST_THREAD + THREAD_WORDS * thread
            state[own + Thread.CURSOR] = first_row
            state[own + Thread.END] = first_row = first_row + len(tasks)
            state[own + Thread.NODE_START] = neighbours[thread].start
            state[own + Thread.NODE_END] = min(neighbours[thread].stop, len(lists))
            state[own + Thread.FRAME] = len(state) + LINE
            state[own + Thread.SCRATCH] = scratch[thread].ctypes.data if scratch else 0
            state += [0] * (LINE + frame_words)
            for task in tasks:
                planned_threads[task] = thread

        tasks_by_row, log = np.array(order, np.int64), np.zeros((len(order), len(Log)), np.int64)
        options = [lowering.options[task.signature] for task in self.graph.tasks]
        description = Description(
            self.graph, options, tasks_by_row, planned_threads, self._parameters,
            self.engine.signatures,
        )  # fmt: skip
        arrays = tables, np.array(state, np.int64), log, tasks_by_row
        return Tables(*arrays, len(lists), parameters, scratch, description)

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
