"""`GraphRun`: one run of a compiled graph.

The calling thread is the executor's thread 0, so a graph of one task wakes no other thread. The run
is one native call, which returns or raises only when no task is running.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from threading import get_ident
from time import perf_counter
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from startile.runtime.base import heap
from startile.runtime.base.failure import Failure
from startile.runtime.data.root import ALIGNMENT_BYTES, aligned_part
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.engines.interrupts import uninterrupted
from startile.runtime.engines.native import NativeRun
from startile.runtime.graphs.compiled import CompiledGraph
from startile.runtime.graphs.log import succeeded, take_ids
from startile.runtime.graphs.parameters import Values
from startile.runtime.graphs.tables import (
    FIRST_THREAD,
    OUT_OF_BOUNDS,
    THREAD_WORDS,
    Log,
    Repeat,
    State,
    Thread,
)
from startile.runtime.tasks.failure import describe
from startile.runtime.trace.replays import RunLog, run_logs


class Team(Protocol):
    """Threads that belong to the caller, and would otherwise spin on the workers' cores."""

    def entry(self) -> tuple[int, int]:
        """The address of a function like `GOMP_parallel` that starts them, and their number with
        the calling thread. (0, 1) if they cannot be used."""


class GraphRun(NativeRun):
    errors: Mapping[int, BaseException] = MappingProxyType({})
    """By the index of each task that failed."""
    failure: Failure | None = None
    """Why the run stopped early, if it did."""
    _blas: BlasLimit | None = None

    def __init__(self, compiled: CompiledGraph, label: str | None, values: Values = ()) -> None:
        """`values` are those of the graph's parameters."""
        self.workers, self.blocked, self.thread = {}, [], get_ident()
        self._compiled, self._label, self._values = compiled, label, values
        self._tables = tables = compiled.tables
        self._state, self.log = tables.initial_state.copy(), tables.empty_log.copy()
        if values and (type(values) is not tuple or len(values) != tables.parameters):
            raise ValueError(f"the graph has {tables.parameters} parameters, and got {values}")
        self._submitted = perf_counter()
        self.first_id = -1
        """The id of the graph's first task, once the run has begun."""

    def execute(
        self,
        arrays: Sequence[np.ndarray] = (),
        team: Team | None = None,
        on_gpu: tuple[int, ...] = (),
    ) -> bool:
        """Run the tasks, on these arrays unless the graph is a captured one. Returns False, with
        nothing done, if the runtime is busy or the parameters do not fit the arrays.

        `on_gpu` has the GPU values of `gpu_lowering.py`. Such a run takes no worker's time.
        """
        compiled, tables = self._compiled, self._tables
        engine, is_captured = compiled.engine, compiled.root_ids is not None
        objects = (self._state, self.log, self._values + on_gpu, *arrays)
        if compiled.arena.offsets and not is_captured and not on_gpu:
            block = heap.empty((compiled.arena.nbytes + ALIGNMENT_BYTES,), np.dtype(np.uint8))
            objects += (arena := aligned_part(block),)
            arena[: compiled.arena.zeroed_bytes] = 0
        try:
            if not engine.begin_run(
                self, compiled.device, tables.threads, is_captured or compiled.only_launches
            ):
                return False
            self.first_id = take_ids(engine.ids, len(tables.tasks))
            if compiled.may_call_blas:
                self._blas = engine.blas.fork()
                self._blas.impose()
            if len(self.workers) > 1:
                self._choose_threads(team)
            if (status := self._lead(objects)) == OUT_OF_BOUNDS:
                self.first_id = -1
            elif status:
                self._find_failure()
            self._end()
        except BaseException as interruption:
            uninterrupted(partial(self._abandon, interruption))
            raise
        return status != OUT_OF_BOUNDS

    def done(self) -> list[int]:
        """The indices of the tasks that have succeeded."""
        indices: list[int] = self._tables.tasks[succeeded(self.log)].tolist()
        return indices

    def seconds(self) -> np.ndarray:
        """The duration of each task of a run that is complete."""
        seconds = np.empty(len(self.log))
        seconds[self._tables.tasks] = 1e-9 * (self.log[:, Log.END] - self.log[:, Log.START])
        return seconds

    # What the engine asks of it

    def stop(self) -> None:
        self._compiled.executor.stop(self._state)

    def progress(self) -> tuple[float, list[tuple[str, float]]]:
        log, compiled = self.log.copy(), self._compiled
        running = []
        for task in self._tables.tasks[(log[:, Log.START] != 0) & (log[:, Log.END] == 0)].tolist():
            option = compiled.lowering.options[compiled.graph.tasks[task].signature]
            running.append((self._name(task, task), option.predict()[0] or 0.0))
        return max(self._submitted, 1e-9 * float(log[:, Log.END].max())), running

    def _lead(self, objects: tuple[Any, ...]) -> int:
        return self._compiled.executor.lead(objects)

    def _logs(self) -> list[RunLog]:
        return [(self.first_id, self._submitted, perf_counter(), self.log)]

    def _choose_threads(self, team: Team | None) -> None:
        """Say which threads will join in: the team's as far as they go, and then the workers'."""
        parallel, size = (0, 1) if team is None else team.entry()
        compiled, state, count = self._compiled, self._state, len(self.workers)
        if (sharing := min(size, count)) > 1:
            state[State.PARALLEL : State.TEAM_WORKERS + 1] = parallel, size, sharing
        if sharing < count:
            workers = islice(self.workers, sharing, None)
            addresses = compiled.parking.park(compiled.engine, workers, compiled.may_call_blas)
            mailboxes = state[FIRST_THREAD + Thread.MAILBOX :: THREAD_WORDS]
            mailboxes[sharing:count] = addresses
            state[State.NEXT_INVITED], state[State.INVITED_END] = sharing, count

    def _find_failure(self) -> None:
        if self.failure is not None or succeeded(self.log).all():
            return
        failed = np.flatnonzero(self.log[:, Log.STATUS])
        tasks, statuses = self._tables.tasks[failed].tolist(), self.log[failed, Log.STATUS]
        errors = map(self._compiled.lowering.error, tasks, statuses.tolist())
        self.errors = dict(zip(tasks, errors, strict=True))
        if not self.errors:
            self.failure = self._compiled.engine.core.failures.cancellation()
            return
        error, id = self.errors[min(tasks)], self.first_id + min(tasks)
        self.failure = Failure(f"{self._name(min(tasks), id)} raised {describe(error)}", error, id)

    def _name(self, task: int, id: int) -> str:
        signature, _, _, label, *_ = self._compiled.graph.tasks[task]
        label = label or self._label
        return f"task {id} ({signature.codelet.name}{'' if label is None else f' in {label!r}'})"

    def _end(self) -> None:
        """It may be called again, if it was interrupted."""
        if self._blas is not None:
            self._blas.lift()
        compiled, failure = (
            self._compiled,
            self.failure and (self.failure.task, self.failure.message),
        )
        setting = compiled, self._tables, self._values, self._label, (*self.workers,), failure
        logs = self._logs() if self.first_id >= 0 else []
        ended = (setting, logs) if logs else None
        compiled.engine.end_run(self, ended, compiled.is_calibrated and len(logs) < 2)

    def _abandon(self, interruption: BaseException) -> None:
        self.stop()
        self._find_failure()
        self._end()
        if isinstance(interruption, KeyboardInterrupt):
            self._compiled.engine.cancel()


class RepeatedRun(GraphRun):
    """Runs of a captured graph, one after another in one native call. They end early at a failure,
    or once the one element of `until` is true. What a `GraphRun` says of itself is of the last."""

    def __init__(
        self, compiled: CompiledGraph, label: str | None, times: int, until: np.ndarray | None
    ) -> None:
        super().__init__(compiled, label)
        self._all_logs = np.zeros((times, *self.log.shape), np.int64)
        self._control = np.zeros(len(Repeat), np.int64)
        self._control[[Repeat.TIMES, Repeat.LOG_BYTES]] = times, self.log.nbytes
        self._until, self._mask = until, np.zeros(0, np.uint8)
        if until is not None:
            self._control[Repeat.UNTIL] = until.ctypes.data
            self._mask = ~np.array([-0.0]).astype(until.dtype).view(np.uint8)
        self._earlier: list[RunLog] | None = None

    @property
    def logs(self) -> np.ndarray:
        """The log of each run that has started."""
        return self._all_logs[: self._control[Repeat.CURRENT] + 1]

    def progress(self) -> tuple[float, list[tuple[str, float]]]:
        logs = self.logs
        self.log, earlier_end = logs[-1], 1e-9 * float(logs[-2:, :, Log.END].max())
        latest_end, running = super().progress()
        return max(earlier_end, latest_end), running

    def _lead(self, objects: tuple[Any, ...]) -> int:
        given = (self._state, self._all_logs, ()), self._state.copy(), self._control, self._mask
        return self._compiled.executor.repeat(given)

    def _find_failure(self) -> None:
        self._number_the_runs()
        super()._find_failure()

    def _logs(self) -> list[RunLog]:
        return [*self._number_the_runs(), *super()._logs()]

    def _number_the_runs(self) -> list[RunLog]:
        """Give ids to all the runs that have started, and return those before the last."""
        earlier, self.log = self.logs[:-1], self.logs[-1]
        if self._earlier is None and len(earlier):
            tasks = len(self.log)
            later = take_ids(self._compiled.engine.ids, len(earlier) * tasks)
            *ids, last = self.first_id, *range(later, later + len(earlier) * tasks, tasks)
            self._earlier, self.first_id = run_logs(ids, earlier), last
            self._submitted = self._earlier[-1][2]
        return self._earlier or []
