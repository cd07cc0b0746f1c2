"""A compiled graph, and one run of it.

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
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np

from startile.runtime.data.root import Root, View, aligned
from startile.runtime.engines.interrupts import DeferredInterrupts
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.failure import Failure
from startile.runtime.job import TaskJob
from startile.runtime.modes import SCRATCH, Mode
from startile.runtime.replay import loop, primitives, schedule
from startile.runtime.replay.calls import Status
from startile.runtime.replay.lowering import Lowering
from startile.runtime.replay.recording import Recording
from startile.runtime.settings import Settings
from startile.runtime.trace import Trace
from startile.runtime.trace.entries import task_entry
from startile.runtime.trace.replays import Replay
from startile.runtime.trace.summary import Total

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
    def __init__(
        self, recording: Recording, engine: ThreadEngine, settings: Settings, trace: Trace
    ) -> None:
        assert settings.cpu is not None
        self._recording, self._engine, self._settings, self._trace = (
            recording,
            engine,
            settings,
            trace,
        )
        self._workers = engine.core.view.workers[settings.cpu]
        self._buffers, self._dependencies = schedule.house_temporaries(recording, settings)
        self._lowering = lowering = Lowering(self._buffers, engine.cache)
        self._calls = np.array([*map(lowering.add, recording.jobs)], np.int64)
        self._frames = np.array(lowering.frames.words, np.int64)
        lowering.frames.words.clear()
        self._calls_blas = not all(o.implementation.compiles for o in lowering.options.values())
        self._scratch = [aligned(lowering.scratch_bytes) for _ in self._workers]
        self._locks = [primitives.new_lock() for _ in self._workers]
        for lock in self._locks:
            primitives.acquire_lock(lock, -1, 0)
            weakref.finalize(self, primitives.free_lock, lock).atexit = False
        self._uses: dict[tuple[Root, Any, bool], View] = {
            (view.root, view.layout, mode.writes): view
            for job in recording.jobs
            for view, mode in zip(job.views, job.modes, strict=True)
            if mode is not SCRATCH and view.root not in self._buffers
        }
        self._views = [*self._uses.values()]
        self._modes = [_AFTER if writes else _BEFORE for *_, writes in self._uses]
        self._has_run = False
        self._plan(recording.predicted_seconds())
        idle = _Run(self._rows, self._words, self._pending, len(self._workers), len(self._keys))
        loop.stop(idle.shared)  # Compile both now, and not while holding the data.
        loop.work(self._rows, idle.shared, idle.log, 0, 0.0)

    def run(self, label: str | None) -> Stopped | None:
        engine, jobs = self._engine, self._recording.jobs
        submitted, core = perf_counter(), engine.core
        with engine.borrow(self._views, self._modes, label, event=core.take_over) as turn:
            first_id = deque(itertools.islice(engine.ids, len(jobs)), 1)[0] + 1 - len(jobs)
            if core.graph.ever_spoiled and any(root.spoilage for root in self._recording.leases):
                return Stopped(first_id, jobs)
            run = _Run(self._rows, self._words, self._pending, len(self._workers), len(self._keys))
            stopped = Stopped(first_id, [])
            turn.progress = partial(self._progress, run)
            self._drive(run, stopped)
            turn.progress = None
            run.log.times[...] += _SHIFT
            names = [worker.name for worker in self._workers]
            replay = Replay(
                self._planned, first_id, label, submitted, names, self._places, *run.log[:2]
            )
            totals = self._totals(run.log.totals, label)
            engine.atomically(partial(self._trace._add_replay, replay, totals))
        if run.errors or stopped.cancellation:
            return self._what_is_left(run, stopped)
        self._learn(run.log.times)
        return None

    def _drive(self, run: "_Run", stopped: Stopped) -> None:
        engine, failures = self._engine, self._engine.core.failures
        cancellations, blas = (
            failures.cancellations,
            engine.blas.fork() if self._calls_blas else None,
        )
        try:
            with DeferredInterrupts():
                engine.in_codelets.add(threading.get_ident())
                if blas:
                    blas.impose()
                for worker in self._helpers:
                    engine.send(worker, partial(run.help, worker.index, blas))
            while failures.cancellations == cancellations:
                with DeferredInterrupts():
                    if run.work(0, primitives.read_clock() + loop.SLICE_SECONDS):
                        return
        except BaseException as interruption:
            stopped.interruption = interruption
        finally:
            with DeferredInterrupts():
                run.end()
                engine.in_codelets.discard(threading.get_ident())
                if blas:
                    blas.lift()
        if isinstance(stopped.interruption, KeyboardInterrupt):
            engine.cancel()
        stopped.cancellation = failures.cancellation()

    def _progress(self, run: "_Run") -> tuple[float, list[TaskJob]]:
        rows = [row for row in map(run.current, range(len(self._workers))) if row >= 0]
        running = [self._recording.jobs[self._places[r]] for r in rows if run.log.workers[r] < 0]
        return float(run.log.totals[..., loop.LAST_END].max()) + _SHIFT, running

    def _what_is_left(self, run: "_Run", stopped: Stopped) -> Stopped:
        jobs = self._recording.jobs
        for row, error in run.errors.items():
            job = jobs[self._places[row]]
            try:
                if isinstance(error, Status):
                    self._lowering.options[job.signature]._function.check(*error.args)  # type: ignore[union-attr]
                stopped.errors[job.id] = error
            except Exception as meaning:
                stopped.errors[job.id] = meaning
        ran = {*self._places[run.log.workers >= 0].tolist()}
        stopped.left = [job for job in jobs if job.id not in ran]
        users = self._recording.users.items()
        stopped.contents = {
            r: self._buffers[r] for r, places in users if not ran.isdisjoint(places)
        }
        return stopped

    def _learn(self, times: np.ndarray) -> None:
        if not self._has_run and len(self._workers) > 1:
            seconds = np.empty(len(times))
            seconds[self._places] = times[:, 1] - times[:, 0]
            if seconds.mean() > _WORTH_PLANNING_SECONDS:
                self._plan(seconds.tolist())
        self._has_run = True

    def _plan(self, seconds: list[float]) -> None:
        jobs, dependencies = self._recording.jobs, self._dependencies
        lists = schedule.plan(jobs, dependencies, seconds, self._settings)
        places = np.array([*itertools.chain(*lists)], np.int64)
        row_of = np.argsort(places)
        counts = np.array([*map(len, dependencies)], np.int64)
        sources = row_of[np.fromiter(itertools.chain.from_iterable(dependencies), np.int64)]
        successors = np.repeat(row_of, counts)[np.argsort(sources, kind="stable")]
        edges = np.concatenate([[0], np.cumsum(np.bincount(sources, minlength=len(jobs)))])

        keys: dict[tuple[str | None, str], int] = {}
        totals = [keys.setdefault((job.label, job.codelet.name), len(keys)) for job in jobs]
        planned: list[Any] = [None] * len(jobs)
        joules = np.empty(len(jobs))
        words = np.zeros(loop.line.py_func(len(lists)), np.int64)
        row = 0
        for worker, its_places in zip(self._workers, lists, strict=True):
            line = words[loop.line.py_func(worker.index) :]
            line[loop.CURSOR], line[loop.END] = row, (row := row + len(its_places))
            line[loop.LOCK], line[loop.CURRENT] = self._locks[worker.index], -1
            line[loop.SCRATCH] = self._scratch[worker.index].ctypes.data
            for place in its_places:
                job = jobs[place]
                job.worker, job.option = worker, self._lowering.options[job.signature]
                job.scores = self._engine.core.view.plain_scores(job)
                job.dependencies = dependencies[place]
                known = job.option.joules(None)
                planned[place], joules[place] = (
                    task_entry(job, known),
                    math.nan if known is None else known,
                )

        thunks, frames = self._calls[places].T.copy()
        frames = self._frames.ctypes.data + 8 * frames
        self._rows = loop.Rows(
            thunks, frames, successors, edges, np.array(totals)[places], joules[places]
        )
        self._places, self._pending, self._words = places, counts[places], words
        self._keys, self._planned = [*keys], planned
        self._helpers = self._workers[1 : sum(map(bool, lists))]

    def _totals(
        self, columns: np.ndarray, label: str | None
    ) -> list[tuple[tuple[Any, ...], Total]]:
        found = []
        for w, k in np.argwhere(columns[..., loop.TASKS]).tolist():
            tasks, busy, joules, start, end = columns[w, k, :5].tolist()
            (own_label, name), worker = self._keys[k], self._workers[w]
            key = own_label or label, name, worker.name, worker.device.kind
            known = None if math.isnan(joules) else joules
            found.append((key, Total(int(tasks), busy, known, start + _SHIFT, end + _SHIFT)))
        return found


class _Run:
    """The state of one run, and the threads that share it."""

    def __init__(
        self, rows: loop.Rows, words: np.ndarray, pending: np.ndarray, workers: int, keys: int
    ) -> None:
        self._rows, self.shared = rows, loop.Shared(words.copy(), pending.copy(), workers)
        self.log = loop.Log(
            np.full(len(pending), -1, np.int16),
            np.zeros((len(pending), 2)),
            np.zeros((workers, keys, loop.LINE)),
        )
        self.errors: dict[int, BaseException] = {}
        """By row."""
        self._door = threading.Lock()
        self._inside: int | None = 0
        """Helpers that have come in. None once no more may."""
        self._left: SimpleQueue[None] = SimpleQueue()

    def current(self, worker: int) -> int:
        """The row that it last started, or -1."""
        return int(self.shared.words[loop.line.py_func(worker) + loop.CURRENT])

    def work(self, me: int, until: float) -> bool:
        try:
            return bool(loop.work(self._rows, self.shared, self.log, me, until))
        except BaseException as error:
            self.errors[self.current(me)] = error
            loop.stop(self.shared)
            return True

    def help(self, me: int, blas: Any) -> None:
        """A worker that was busy with another thread's task may come after the run has ended."""
        with self._door:
            if self._inside is None:
                return
            self._inside += 1
        try:
            if blas:
                blas.impose()
            self.work(me, math.inf)
        finally:
            self._left.put(None)

    def end(self) -> None:
        loop.stop(self.shared)
        with self._door:
            inside, self._inside = self._inside or 0, None
        for _ in range(inside):
            self._left.get()
