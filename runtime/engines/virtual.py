"""The virtual engine. It has no threads: time passes only while the program waits, and the thread
that waits runs each task and transfer at its modelled end, or at its start if it is to report
how long it took. So every run is the same."""

import threading
from functools import partial
from pathlib import Path
from time import perf_counter

from startile.runtime.base.errors import Declined, warn_caller
from startile.runtime.base.report import Report
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.execution import execute_detached, move
from startile.runtime.engines.interrupts import is_interrupted, uninterrupted
from startile.runtime.engines.timeline import Timeline
from startile.runtime.memory.disk import SpillFile
from startile.runtime.memory.transfer import Transfer
from startile.runtime.scheduler.core import Action, Core
from startile.runtime.tasks.job import NO_DETAILS, HostJob, TaskJob


class VirtualEngine(Engine):
    def __init__(
        self, core: Core, cache: Path | None, spill: SpillFile | None, compute: bool
    ) -> None:
        super().__init__(core, cache, spill)
        self.computes, self._timeline = compute, Timeline(core.view.overhead_seconds)
        self.now = partial(getattr, self._timeline, "now")
        self._driving = threading.Lock()
        self._priced: set[str] = set()
        self._reported: dict[TaskJob | Transfer, BaseException | None] = {}
        """Tasks that ran at their start so as to report their duration, and whose modelled end has
        not come. Each has the `Declined` that it raised, or None."""

    def submit(self, job: TaskJob) -> None:
        name = job.codelet.name
        if name not in self._priced and any(o.predict()[1] == "guess" for o in job.options):
            self._priced.add(name)
            warn_caller(
                f"{name} declares no cost and has not been measured on every device that can run "
                "it, so the virtual clock charges it for the bytes that it touches"
            )
        super().submit(job)

    def carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, TaskJob | Transfer):
                self._timeline.start(action, is_open=self.computes and _reports(action))
            elif isinstance(action, HostJob):
                action.signal.put(action)

    def pass_time(self, job: HostJob, seconds: float = 0.01) -> bool:
        uninterrupted(partial(self._advance, job))
        # If nothing is under way, another thread holds what this one waits for.
        return super().pass_time(job, seconds)

    def _advance(self, job: HostJob) -> None:
        """Advance the clock until the job is woken, or nothing is under way."""
        while not is_interrupted():
            with self._driving:
                if not job.signal.empty() or (ended := self._timeline.advance()) is None:
                    return
                self._complete(ended)
            if perf_counter() >= job.deadline:
                return

    def _complete(self, action: TaskJob | Transfer) -> None:
        is_due = self.computes and action not in self._reported
        error = self._perform(action) if is_due else self._reported.pop(action, None)
        if not isinstance(action, TaskJob):
            self.step(partial(self.core.arrive, action, error))
        elif is_due and _reports(action) and isinstance(error, Declined | None):
            self._reported[action] = error
            seconds = self._reported_seconds(action) if error is None else error.seconds
            self._timeline.end_at(action, action.start + seconds)
        else:
            self.step(None, action, error)

    def _reported_seconds(self, job: TaskJob) -> float:
        assert job.option is not None
        report = job.details.report or Report()
        seconds = self._timeline.seconds(job) if report.seconds is None else report.seconds
        return seconds + (job.option.device.prior_seconds(report.more) if report.more else 0.0)

    def _perform(self, action: TaskJob | Transfer) -> BaseException | None:
        modelled = action.start, action.end
        self.in_codelets.add(threading.get_ident())
        if isinstance(action, TaskJob):
            error = execute_detached(action, self.cache, None)
            if action.details is not NO_DETAILS:
                action.note(
                    metered_joules=None, compile_seconds=0.0, compiled=False, jit_seconds=0.0
                )
        else:
            error = move(action, self.spill)
        self.in_codelets.remove(threading.get_ident())
        action.start, action.end = modelled
        return error


def _reports(action: TaskJob | Transfer) -> bool:
    option = action.option if isinstance(action, TaskJob) else None
    return option is not None and option.implementation.reports
