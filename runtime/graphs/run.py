"""`GraphRun`: one run of a compiled graph.

The calling thread is the executor's thread 0, so a graph of one task wakes no other thread. The run
is one native call, which returns or raises only when no task is running.
"""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from threading import get_ident
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from startile.runtime.base.failure import Failure
from startile.runtime.data.root import aligned
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.engines.interrupts import uninterrupted
from startile.runtime.engines.native import NativeRun
from startile.runtime.graphs.compiled import CompiledGraph
from startile.runtime.graphs.log import succeeded
from startile.runtime.graphs.parameters import Values
from startile.runtime.graphs.tables import Log
from startile.runtime.tasks.failure import describe
from startile.runtime.trace.replays import Replay

_LOG_COLUMNS = len(Log)
_NO_ERRORS: Mapping[int, BaseException] = {}


class Team(Protocol):
    """Threads that belong to the caller, and would otherwise spin on the workers' cores."""

    def entry(self) -> tuple[int, int]:
        """The address of a function like `GOMP_parallel` that starts them, and their number with
        the calling thread. (0, 1) if they cannot be used."""


class GraphRun(NativeRun):
    __slots__ = (
        "_blas", "_compiled", "_ended", "_label", "_log", "_state", "_submitted", "_tables",
        "_values", "errors", "failure", "first_id",
    )  # fmt: skip

    def __init__(self, compiled: CompiledGraph, label: str | None, values: Values = ()) -> None:
        """`values` are those of the graph's parameters."""
        self.workers, self.blocked, self.thread = {}, [], get_ident()
        self._compiled, self._label, self._values = compiled, label, values
        self._tables = tables = compiled.tables
        self._state = tables.initial_state.copy()
        self._log = np.zeros((len(tables.tasks), _LOG_COLUMNS), np.int64)
        if values:
            self._state[tables.parameters] = values
        self._blas: _SharedLimit | None = None
        self._submitted = perf_counter()
        self.first_id = -1
        """The id of the graph's first task, once the run has begun."""
        self.failure: Failure | None = None
        """Why the run stopped early, if it did."""
        self.errors: Mapping[int, BaseException] = _NO_ERRORS
        """By the index of each task that failed."""

    def execute(self, arrays: Sequence[np.ndarray] = (), team: Team | None = None) -> bool:
        """Run the tasks, on these arrays unless the graph is a captured one. Returns False, with
        nothing done, if the runtime is busy or the parameters do not fit the arrays."""
        compiled, state, tables = self._compiled, self._state, self._tables
        engine, executor = compiled.engine, compiled.executor
        is_captured = compiled.root_ids is not None
        if compiled.arena.offsets and not is_captured:
            arrays = [*arrays, arena := aligned(compiled.arena.nbytes)]
            arena[: compiled.arena.zeroed_bytes] = 0
        if executor.bind((state, self._log, *arrays)):
            return False
        try:
            if not engine.begin_run(self, compiled.device, tables.threads, is_captured):
                return False
            later = len(tables.tasks) - 1
            self.first_id = next(islice(engine.ids, later, None)) - later
            if compiled.may_call_blas:
                self._blas = _SharedLimit(engine.blas.fork())
                self._blas.impose()
            parallel, size, sharing = self._call_helpers(team) if later else (0, 1, 1)
            if executor.lead(state, parallel, size, sharing):
                self._find_failure()
            self._end()
        except BaseException as interruption:
            uninterrupted(partial(self._abandon, interruption))
            raise
        return True

    def done(self) -> list[int]:
        """The indices of the tasks that have succeeded."""
        indices: list[int] = self._tables.tasks[succeeded(self._log)].tolist()
        return indices

    def seconds(self) -> np.ndarray:
        """The duration of each task of a run that is complete."""
        seconds = np.empty(len(self._log))
        seconds[self._tables.tasks] = 1e-9 * (self._log[:, Log.END] - self._log[:, Log.START])
        return seconds

    # What the engine asks of it

    def stop(self) -> None:
        self._compiled.executor.stop(self._state)

    def progress(self) -> tuple[float, list[tuple[str, float]]]:
        log, compiled = self._log.copy(), self._compiled
        running = []
        for task in self._tables.tasks[(log[:, Log.START] != 0) & (log[:, Log.END] == 0)].tolist():
            option = compiled.lowering.options[compiled.graph.tasks[task].signature]
            running.append((self._name(task, task), option.predict()[0] or 0.0))
        return max(self._submitted, 1e-9 * float(log[:, Log.END].max())), running

    def report(self) -> None:
        compiled, workers, label = self._compiled, [*self.workers], self._label
        engine, described = compiled.engine, compiled.describe(self._values, self._tables)
        recorder, unsaved, kinds = engine.recorder, engine.models.unsaved, described.kinds
        predictions = [kind.option.predict() for kind in kinds]
        held_bytes, count = engine.core.budget.reserved_bytes + compiled.arena.nbytes, 0
        for kind, thread, tasks, busy, start, end in described.sums(self._log, len(workers)):
            (own_label, codelet, option), seconds = kinds[kind], 1e-9 * busy
            option.history.learn(option.size, seconds / tasks, tasks)
            unsaved.add(option.history)
            each = option.joules(seconds / tasks)
            recorder.add_total(
                own_label or label, codelet, workers[thread], tasks, seconds, each and each * tasks,
                1e-9 * start, 1e-9 * end, held_bytes,
            )  # fmt: skip
            count += tasks

        roots, failure = compiled.root_ids, None
        if roots is None:
            later = len(described.planned.roots) - 1
            first_root = next(islice(engine.root_ids, later, None)) - later
            if self.failure is not None:  # Nothing takes over the tasks that are left.
                failure, count = (self.failure.task, self.failure.message), len(self._log)
        compile_seconds = compiled.lowering.compile_seconds or None
        if compile_seconds:
            compiled.lowering.compile_seconds = {}
        replay = Replay(
            described.planned, self.first_id, first_root if roots is None else roots, label,
            self._submitted, self._ended, workers, self._log, predictions, held_bytes,
            compile_seconds, failure,
        )  # fmt: skip
        recorder.add_replay(replay, count)

    def _call_helpers(self, team: Team | None) -> tuple[int, int, int]:
        """Have other threads join in: the team's as far as they go, and then the workers' own.
        Returns what `Executor.lead` needs to know of the team."""
        parallel, size = (0, 1) if team is None or len(self.workers) == 1 else team.entry()
        sharing = min(size, len(self.workers))
        for thread, worker in islice(enumerate(self.workers), sharing, None):
            helper = partial(_help, self._compiled.executor.help, self._state, thread, self._blas)
            self._compiled.engine.send(worker, helper)
        return parallel if sharing > 1 else 0, size, sharing

    def _find_failure(self) -> None:
        if self.failure is not None or succeeded(self._log).all():
            return
        failed = np.flatnonzero(self._log[:, Log.STATUS])
        tasks, statuses = self._tables.tasks[failed].tolist(), self._log[failed, Log.STATUS]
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
        self._ended = perf_counter()
        self._compiled.engine.end_run(self, has_log=self.first_id >= 0)

    def _abandon(self, interruption: BaseException) -> None:
        self.stop()
        self._compiled.executor.join(self._state)
        self._find_failure()
        self._end()
        if isinstance(interruption, KeyboardInterrupt):
            self._compiled.engine.cancel()


class _SharedLimit:
    """A limit on BLAS's threads for one run. A helper that comes after the end cannot impose it."""

    def __init__(self, limit: BlasLimit) -> None:
        self._limit: BlasLimit | None = limit
        self._lock = threading.Lock()

    def impose(self) -> None:
        with self._lock:
            if self._limit is not None:
                self._limit.impose()

    def lift(self) -> None:
        with self._lock:
            if self._limit is not None:
                self._limit.lift()
            self._limit = None


def _help(work: Any, state: np.ndarray, thread: int, blas: _SharedLimit | None) -> None:
    if blas is not None:
        blas.impose()
    work(state, thread)
