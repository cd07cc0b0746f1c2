"""A compiled graph.

The calling thread is worker 0, and the other CPU workers' threads join in. If a task raises, or the
run is cancelled, the loops stop, and the ordinary engine takes over what is left. So failures
spread in one way only.
"""

import itertools
import math
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from startile.runtime.base.failure import Failure
from startile.runtime.base.modes import READ, READ_WRITE, SCRATCH, Mode
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View, aligned
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.engines.interrupts import DeferredCtrlC
from startile.runtime.engines.settings import Settings
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs import loop, primitives, schedule
from startile.runtime.graphs.calls import Status
from startile.runtime.graphs.lowering import Lowering
from startile.runtime.graphs.recording import Recording
from startile.runtime.graphs.run import Run
from startile.runtime.graphs.tables import Tables
from startile.runtime.memory.needs import Needs
from startile.runtime.tasks.job import TaskJob
from startile.runtime.trace.replays import Replay
from startile.runtime.trace.totals import Total

_BEFORE, _AFTER = Mode("r", reads=False, writes=False), Mode("rw", reads=False, writes=True)
"""These order a run like the real modes, and leave spoiled data to it."""

_SHIFT = perf_counter() - primitives.read_clock()
"""From the loop's clock to the trace's."""

_WORTH_PLANNING_SECONDS = 200e-6
"""With tasks this long on average, the first run's timings are worth a second plan."""


@dataclass(slots=True)
class Stopped:
    """What a compiled run leaves to the ordinary engine."""

    first_id: int
    left: list[TaskJob]
    errors: dict[int, BaseException] = field(default_factory=dict)
    """Of those left that raised, by place."""
    contents: dict[Root, np.ndarray] = field(default_factory=dict)
    """Of the temporaries that tasks have begun to use."""
    cancellation: Failure | None = None
    interruption: BaseException | None = None


class Program:
    def __init__(self, recording: Recording, engine: ThreadEngine, settings: Settings) -> None:
        assert settings.cpu is not None
        self._recording, self._engine, self._settings = recording, engine, settings
        self._workers = engine.core.view.workers[settings.cpu]
        self._buffers, dependencies = schedule.house_temporaries(recording, settings)
        self._lowering = lowering = Lowering(self._buffers, engine.cache)
        self._calls = np.array([*map(lowering.add, recording.jobs)], np.int64)
        self._frames = np.array(lowering.frames.words, np.int64)
        self._calls[:, 1] = self._frames.ctypes.data + 8 * self._calls[:, 1]
        lowering.frames.words.clear()
        slots = {x.ctypes.data: x.nbytes for x in sorted(self._buffers.values(), key=len)}
        self._held_bytes = engine.core.budget.reserved_bytes + sum(slots.values())
        for job, before in zip(recording.jobs, dependencies, strict=True):
            job.option, job.dependencies = lowering.options[job.signature], before
            job.scores = engine.core.view.plain_scores(job)
            job.held_bytes = self._held_bytes
        self._calls_blas = not all(o.implementation.compiles for o in lowering.options.values())
        self._scratch = [aligned(lowering.scratch_bytes) for _ in self._workers]
        self._locks = [primitives.new_lock() for _ in self._workers]
        for lock in self._locks:
            primitives.acquire_lock(lock, -1, 0)
            weakref.finalize(self, primitives.free_lock, lock).atexit = False
        self._views, self._modes = _borrowed(recording, engine.core.topology is not None)
        self._has_run = False
        self._tables = self._plan(recording.predicted_seconds())
        idle = Run(self._tables)
        with DeferredCtrlC():  # Compile both now, and not while holding the data.
            loop.stop(idle.shared)
            loop.work(self._tables.rows, idle.shared, idle.log, 0, 0.0)

    def run(self, label: str | None) -> Stopped | None:
        engine, jobs = self._engine, self._recording.jobs
        submitted, core = perf_counter(), engine.core
        needs = None
        if core.topology is not None:
            modes = [READ_WRITE if mode.writes else READ for mode in self._modes]
            needs = Needs.of(self._views, modes, core.topology)
        with engine.borrow(self._views, self._modes, label, needs, core.take_over) as turn:
            first_id = deque(itertools.islice(engine.ids, len(jobs)), 1)[0] + 1 - len(jobs)
            if core.graph.ever_spoiled and any(root.spoilage for root in self._recording.leases):
                return Stopped(first_id, jobs)
            run = Run(self._tables)
            stopped = Stopped(first_id, [])
            turn.progress = partial(self._progress, run)
            self._drive(run, stopped)
            turn.progress = None
            run.log.times[...] += _SHIFT
            names, tables = [worker.name for worker in self._workers], self._tables
            ran = names, tables.places, run.log.workers, run.log.times
            replay = Replay(tables.planned, first_id, label, submitted, *ran)
            totals = self._totals(run.log.totals, label)
            engine.atomically(partial(engine.recorder.add_replay, replay, totals))
        if run.errors or stopped.cancellation:
            return self._what_is_left(run, stopped)
        self._learn(run.log.times)
        return None

    def _drive(self, run: Run, stopped: Stopped) -> None:
        engine, failures = self._engine, self._engine.core.failures
        cancellations = failures.cancellations
        blas = engine.blas.fork() if self._calls_blas else None
        try:
            with DeferredCtrlC():
                engine.in_codelets.add(threading.get_ident())
                if blas:
                    blas.impose()
                for worker in self._workers[1 : self._tables.busy_workers]:
                    engine.send(worker, partial(run.help, worker.index, blas))
            is_over = False
            while not is_over and failures.cancellations == cancellations:
                with DeferredCtrlC():
                    is_over = run.work(0, primitives.read_clock() + loop.SLICE_SECONDS)
            self._leave(run, blas)  # Not in a `finally`, where Ctrl-C could skip it.
            if is_over:
                return
        except BaseException as interruption:
            stopped.interruption = interruption
            self._leave(run, blas)
        if isinstance(stopped.interruption, KeyboardInterrupt):
            engine.cancel()
        stopped.cancellation = failures.cancellation()

    def _leave(self, run: Run, blas: BlasLimit | None) -> None:
        with DeferredCtrlC():
            run.end()
            self._engine.in_codelets.discard(threading.get_ident())
            if blas:
                blas.lift()

    def _progress(self, run: Run) -> tuple[float, list[TaskJob]]:
        rows = [row for row in map(run.current, range(len(self._workers))) if row >= 0]
        running = [
            self._recording.jobs[self._tables.places[r]] for r in rows if run.log.workers[r] < 0
        ]
        return float(run.log.totals[..., loop.LAST_END].max()) + _SHIFT, running

    def _what_is_left(self, run: Run, stopped: Stopped) -> Stopped:
        jobs = self._recording.jobs
        for row, error in run.errors.items():
            job = jobs[self._tables.places[row]]
            try:
                if isinstance(error, Status):
                    self._lowering.options[job.signature].function.check(*error.args)  # type: ignore[union-attr]
                stopped.errors[job.id] = error
            except Exception as meaning:
                stopped.errors[job.id] = meaning
        ran = {*self._tables.places[run.log.workers >= 0].tolist()}
        stopped.left = [job for job in jobs if job.id not in ran]
        users = self._recording.users.items()
        stopped.contents = {
            r: self._buffers[r] for r, places in users if not ran.isdisjoint(places)
        }
        return stopped

    def _learn(self, times: np.ndarray) -> None:
        if not self._has_run and len(self._workers) > 1:
            seconds = np.empty(len(times))
            seconds[self._tables.places] = times[:, 1] - times[:, 0]
            if seconds.mean() > _WORTH_PLANNING_SECONDS:
                self._tables = self._plan(seconds.tolist())
        self._has_run = True

    def _plan(self, seconds: list[float]) -> Tables:
        jobs = self._recording.jobs
        lists = dict(zip(self._workers, schedule.plan(jobs, seconds, self._settings), strict=True))
        return Tables(jobs, self._calls, lists, self._locks, self._scratch)

    def _totals(
        self, columns: np.ndarray, label: str | None
    ) -> list[tuple[tuple[Any, ...], Total]]:
        found = []
        for w, k in np.argwhere(columns[..., loop.TASKS]).tolist():
            tasks, busy, joules, start, end = columns[w, k, :5].tolist()
            (own_label, name), worker = self._tables.keys[k], self._workers[w]
            key = own_label or label, name, worker.name, worker.device.kind
            known = None if math.isnan(joules) else joules
            span = start + _SHIFT, end + _SHIFT
            found.append((key, Total(int(tasks), busy, known, *span, self._held_bytes)))
        return found


def _borrowed(recording: Recording, moves_data: bool) -> tuple[list[View], list[Mode]]:
    """What a run holds, and how. Where data moves it is whole roots, since bringing each view home
    would take too long."""
    uses = {
        (view.root, view.layout, mode.writes): view
        for job in recording.jobs
        for view, mode in zip(job.views, job.modes, strict=True)
        if mode is not SCRATCH and view.root not in recording.users
    }
    if not moves_data:
        return [*uses.values()], [_AFTER if writes else _BEFORE for *_, writes in uses]
    roots = dict.fromkeys(root for root, *_ in uses)
    views = [View(root, Layout.whole(root.shape), root.array) for root in roots]
    return views, [_AFTER if root in recording.written else _BEFORE for root in roots]
