"""Saying who waits for what, on request or when a run has stalled."""

import itertools
import threading
import warnings
from collections.abc import Iterator

from startile.runtime.base.errors import StartileWarning
from startile.runtime.engines.engine import Engine
from startile.runtime.scheduler.core import Core
from startile.runtime.tasks.job import HostJob, Job, TaskJob
from startile.runtime.tasks.states import PLACED, QUEUED, RUNNING, STAGING

_SHOWN = 12
_ON_A_WORKER = RUNNING, PLACED
_OVERDUE = 4
"""A task may run for this many times its prediction before that counts as a stall."""


class Watchdog:
    """Warns once each time that `seconds` pass with jobs unfinished and none of them ending."""

    def __init__(self, engine: Engine, seconds: float) -> None:
        self._engine, self.seconds = engine, seconds
        self._progress, self._since, self._warned = -1, 0.0, False

    def look(self) -> None:
        core, now = self._engine.core, self._engine.now()
        jobs = list(core.graph.unfinished.values()) if core.progress == self._progress else []
        runs = [run.progress() for run in [*self._engine.runs]]
        is_idle = not runs and all(map(_is_mere_borrow, jobs))
        if is_idle or core.progress != self._progress or any(end > self._since for end, _ in runs):
            self._progress, self._since, self._warned = core.progress, now, False
        elif not self._warned and now - self._since >= self.seconds:
            predicted_ends = [
                end + _OVERDUE * seconds for end, tasks in runs for _, seconds in tasks
            ]
            if any(now < end for end in predicted_ends) or any(_is_on_time(x, now) for x in jobs):
                return
            self._warned = True
            message = f"no task has ended for {now - self._since:.3g} s:\n{report(self._engine)}"
            warnings.warn(message, StartileWarning, stacklevel=1)


def report(engine: Engine) -> str:
    lines: list[str] = []
    engine.atomically(lambda: None)  # So that what was just submitted has been dispatched.
    engine.atomically(lambda: lines.extend(_lines(engine, engine.now())))
    return "\n".join(lines) or "nothing is unfinished"


def _is_mere_borrow(job: Job) -> bool:
    return isinstance(job, HostJob) and job.state is RUNNING


def _is_on_time(job: Job, now: float) -> bool:
    if not isinstance(job, TaskJob) or job.state not in _ON_A_WORKER or job.option is None:
        return False
    return now - (job.start or job.ready) < _OVERDUE * (job.scores[job.option.index][0] or 0.0)


def _lines(engine: Engine, now: float) -> Iterator[str]:
    """A line for each unfinished job. Running jobs come first, since the others wait for them."""
    core, in_runs = engine.core, {run.thread for run in engine.runs}
    for run in engine.runs:
        since, running = run.progress()
        tasks = ", ".join(name for name, _ in running) or "no task"
        graph = f"the graph that {_thread_name(run.thread)} runs"
        yield f"{graph} has been in its {tasks} for {now - since:.3g} s"
    jobs = [
        job
        for job in core.graph.unfinished.values()
        if type(job) is not Job
        and not (type(job) is HostJob and job.replays and job.thread in in_runs)
    ]
    jobs.sort(key=lambda job: (job.state not in _ON_A_WORKER, job.state is not STAGING))
    for job in jobs[:_SHOWN]:
        yield f"{_name(job)} {_doing(job, core, now)}"
    if len(jobs) > _SHOWN:
        yield f"and {len(jobs) - _SHOWN:,} more"


def _name(job: Job) -> str:
    if not isinstance(job, HostJob):
        return str(job)
    thread = _thread_name(job.thread)
    if job.replays or not job.borrows:
        return f"the graph that {thread} runs" if job.replays else thread
    shape, dtype = job.views[0].spec
    return f"the acquire({job.modes[0].name!r}) of {dtype}{list(shape)} by {thread}"


def _thread_name(ident: int) -> str:
    names = [thread.name for thread in threading.enumerate() if thread.ident == ident]
    return f"thread {names[0] if names else ident!r}"


def _doing(job: Job, core: Core, now: float) -> str:
    if isinstance(job, TaskJob) and job.state is PLACED and job.worker and not job.start:
        return f"has been sent to {job.worker.name}, which has yet to report"
    if job.state in (RUNNING, PLACED):
        worker = job.worker if isinstance(job, TaskJob) else None
        spent = f"for {now - (job.start or job.ready):.3g} s"
        return f"has run on {worker.name} {spent}" if worker else f"has held its data {spent}"
    if job.state is STAGING and job.data_request is None:
        return "waits for its data to come from the cluster"
    if job.state is QUEUED:
        return "waits for a worker"
    if job.data_request is not None:
        awaited = "room on" if job.data_request.copies is None else "its data to reach"
        return f"waits for {awaited} the memory node {job.data_request.node.name!r}"
    if before := [*itertools.islice(_awaited(job, core), 4)]:
        return f"waits for {', '.join(map(_name, before[:3]))}{' and others' * (len(before) > 3)}"
    if any(job in reservation.blocked for reservation in core.reservations):
        return "waits for a call that another thread is in"
    if holders := [turn.holder for turn in job.turns if turn.holder is not None]:
        holder = core.graph.unfinished[holders[0]]
        return f"waits for its turn after {holder}, with which it commutes"
    return "waits for earlier temporaries to be freed" if job.blockers else "waits to be placed"


def _awaited(job: Job, core: Core) -> Iterator[Job]:
    for id in sorted(job.dependencies):
        if (other := core.graph.unfinished.get(id)) is not None:
            yield from _awaited(other, core) if type(other) is Job else (other,)
