"""A worker's part of a replayed graph. It is sent once, and stays loaded from one call to the next.

Its segments run in the executor, or on the agent's threads if it has Python codelets.
"""

import pickle
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.cluster.context import load_context
from startile.runtime.cluster.exchange import Exchange
from startile.runtime.cluster.part_run import PartRun
from startile.runtime.cluster.program import PartFailed, Pattern, within
from startile.runtime.cluster.resident import Resident
from startile.runtime.cluster.unpacked import pickle_error, signature_of, skip_unstarted, view_of
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import View
from startile.runtime.devices import Device
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs.compiled import CompiledGraph
from startile.runtime.graphs.frames import NotCompilable
from startile.runtime.graphs.graph import graph_of
from startile.runtime.graphs.lowering import why_in_python
from startile.runtime.graphs.run import GraphRun, RepeatedRun
from startile.runtime.graphs.tables import Log
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.signature import Signature

Pieces = tuple[int, list[tuple[int, Box]]]
"""A message: the other worker's rank, and the boxes of this worker's buffers that it holds."""


class Step(NamedTuple):
    task: int
    """Its index in the whole graph."""
    pattern: int
    views: list[int]
    args: dict[str, Any] | bytes | None


class ReplayAnswer(NamedTuple):
    tasks: np.ndarray
    """The index in the whole graph of the task in each row of a log."""
    logs: np.ndarray
    """One for each run, as the executor writes them."""
    seconds: float
    """From the start of the first run to the end of the last."""
    is_over: bool
    """Whether `until` is true."""
    why_not_compiled: str | None
    held_bytes: int


class ReplayPart(NamedTuple):
    """The function of a collective's part, whose args are (times, a pickled context)."""

    name: tuple[str, int]
    """Its plan's, and its rank."""
    views: list[tuple[int | None, Layout, np.dtype[Any]]]
    patterns: list[Pattern]
    segments: list[tuple[list[Pieces], list[Step], list[Pieces]]]
    """For each, what it receives first, its tasks, and what it then sends."""
    until: int | None
    """An index into `views`."""

    def __call__(self, run: PartRun) -> tuple[list[list[np.ndarray]], ReplayAnswer]:
        """A task that raises gives `PartFailed` with (description, run, task, pickled error)."""
        key, buffers = (
            (*self.name, *[code.digest for code, _ in run.functions]),
            run.program.buffers,
        )
        loaded: _Loaded | None = run.residents.take(key)
        residents = [Resident(x, run.engine) for x in buffers] if loaded is None else loaded.buffers
        try:
            for resident, buffer, inputs in zip(residents, buffers, run.inputs, strict=True):
                resident.load(buffer, inputs, must_copy=True)
            loaded = loaded or _Loaded(self, residents, run)
            times, context = run.program.args
            answer = loaded.run(times, run.exchange, load_context(context))
            for resident in residents:
                if resident.buffer.is_written:
                    resident.note_writes()
            outputs = [
                [residents[n].output(box, version, may_share=False) for n, box, version in bundle]
                for bundle in run.program.bundles
            ]
        except BaseException:
            for resident in residents:
                resident.close()
            raise
        run.residents.put(key, loaded)
        return outputs, answer


class _TaskFailed(Exception):
    """Its args are the task's index in the whole graph, and what it raised."""


class _Segment:
    def __init__(
        self,
        steps: list[Step],
        signatures: Sequence[Signature],
        views: Sequence[View],
        engine: ThreadEngine,
        cpu: Device,
        why_not_compiled: str | None,
    ) -> None:
        self._steps, self._signatures, self._views, self._engine = steps, signatures, views, engine
        self._is_serial = cpu.workers == 1 or len(steps) == 1
        self.tasks = [step.task for step in steps]
        """In the order of its log's rows."""
        self.stop: Callable[[], None] = lambda: None
        """Lets no more tasks of the present run start."""
        self.compiled: CompiledGraph | None = None
        self.why_not_compiled = why_not_compiled
        if steps and self.why_not_compiled is None:
            graph, operands = graph_of([*map(self._job, steps)], lambda root: False)
            try:
                self.compiled = CompiledGraph(graph, engine, cpu, operands)
            except NotCompilable as obstacle:
                self.why_not_compiled = str(obstacle)
            else:
                self.compiled.is_calibrated = True  # The client keeps the cost models.
                self.tasks = [steps[n].task for n in self.compiled.tables.tasks]

    def run(self, context: Context) -> Any:
        """Returns its log."""
        if self.compiled is not None:
            return self.execute(GraphRun(self.compiled, None)).log
        engine, jobs = self._engine, [*map(self._job, self._steps)]
        self.stop = partial(engine.atomically, partial(skip_unstarted, jobs))
        for job in jobs:
            job.context = context.run(task_context)
            engine.run(job) if self._is_serial else engine.submit(job)
        engine.wait(jobs)
        log = []
        for job, task in zip(jobs, self.tasks, strict=True):
            if job.failure is not None or job.worker is None:
                engine.core.failures.unraised.clear()
                raise _TaskFailed(task, job.failure and job.failure.cause)
            log.append((job.worker.index, int(1e9 * job.start), int(1e9 * job.end), 0))
        return log

    def execute(self, run: GraphRun) -> GraphRun:
        self.stop = run.stop
        run.execute()
        if run.failure is not None:
            first = min(run.errors, default=0)
            raise _TaskFailed(self._steps[first].task, run.errors.get(first))
        return run

    def _job(self, step: Step) -> TaskJob:
        signature, args = self._signatures[step.pattern], step.args
        return TaskJob(
            next(self._engine.ids), [self._views[n] for n in step.views], signature.modes, None,
            0.0, signature, pickle.loads(args) if isinstance(args, bytes) else args, 0, None, None,
        )  # fmt: skip


class _Loaded:
    def __init__(self, part: ReplayPart, buffers: list[Resident], run: PartRun) -> None:
        self.buffers, cpu = buffers, run.devices[0]
        views = [view_of(buffers, *view) for view in part.views]
        pairs = zip(part.patterns, run.functions, strict=True)
        signatures = [signature_of(pattern, *function, cpu) for pattern, function in pairs]
        # Beside Python codelets, the others would not repay the seconds of compiling.
        why = next(filter(None, map(why_in_python, signatures)), None)
        self._segments = [
            (
                self._arrays(receives),
                _Segment(steps, signatures, views, run.engine, cpu, why),
                self._arrays(sends),
            )
            for receives, steps, sends in part.segments
        ]
        self._until = None if part.until is None else views[part.until].array
        self._tasks = np.array([task for _, x, _ in self._segments for task in x.tasks])

    @property
    def nbytes(self) -> int:
        return sum([buffer.nbytes for buffer in self.buffers])

    def close(self) -> None:
        for buffer in self.buffers:
            buffer.close()

    def run(self, times: int, exchange: Exchange, context: Context) -> ReplayAnswer:
        exchange.on_failure = self._stop
        logs, runs = np.empty((times, len(self._tasks), len(Log)), np.int64), 0
        (receives, first, sends), *others = self._segments
        repeats, start = None, perf_counter()
        try:
            if first.compiled is not None and not (receives or sends or others):
                first.execute(repeats := RepeatedRun(first.compiled, None, times, self._until))
                logs = repeats.logs
            else:
                while runs < times and not (runs and self._is_over()):
                    self._run_once(exchange, context, logs[runs])
                    runs += 1
                logs = logs[:runs]
        except _TaskFailed as failure:
            exchange.check()
            (task, error), runs = failure.args, len(repeats.logs) - 1 if repeats else runs
            raise PartFailed(f"a task raised {error!r}", runs, task, pickle_error(error)) from None
        reason = next(filter(None, [x.why_not_compiled for _, x, _ in self._segments]), None)
        return ReplayAnswer(
            self._tasks, logs, perf_counter() - start, self._is_over(), reason, self.nbytes
        )

    def _run_once(self, exchange: Exchange, context: Context, log: np.ndarray) -> None:
        row = 0
        for receives, segment, sends in self._segments:
            for rank, arrays in receives:
                for array, values in zip(arrays, exchange.receive(rank), strict=True):
                    array[...] = values
            exchange.check()
            if segment.tasks:
                log[row : (row := row + len(segment.tasks))] = segment.run(context)
            for rank, arrays in sends:
                exchange.send(rank, [array.copy() for array in arrays])

    def _is_over(self) -> bool:
        return self._until is not None and bool(self._until)

    def _stop(self) -> None:
        for _, segment, _ in self._segments:
            segment.stop()

    def _arrays(self, messages: list[Pieces]) -> list[tuple[int, list[np.ndarray]]]:
        def array(index: int, box: Box) -> np.ndarray:
            buffer = self.buffers[index]
            elements: np.ndarray = buffer.elements[within(box, buffer.buffer.box)]
            return elements

        return [(rank, [array(*piece) for piece in pieces]) for rank, pieces in messages]
