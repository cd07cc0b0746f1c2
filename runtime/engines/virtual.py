"""The virtual engine. It has no threads: time passes only while the program waits, and the thread
that waits runs each task and transfer at its modelled end. So every run is the same."""

import threading
import warnings
from functools import partial
from pathlib import Path
from queue import Empty

from startile.runtime.core import Action, Core
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.execution import execute_detached, move
from startile.runtime.engines.interrupts import DeferredInterrupts
from startile.runtime.engines.timeline import Timeline
from startile.runtime.errors import StartileWarning
from startile.runtime.job import HostJob, TaskJob
from startile.runtime.memory.disk import SpillFile
from startile.runtime.memory.transfer import Transfer


class VirtualEngine(Engine):
    def __init__(
        self, core: Core, cache: Path | None, spill: SpillFile | None, compute: bool
    ) -> None:
        super().__init__(core, cache, spill)
        self._compute, self._timeline = compute, Timeline(core.view.overhead_seconds)
        self.now = partial(getattr, self._timeline, "now")
        self._driving = threading.Lock()
        self._priced: set[str] = set()

    def submit(self, job: TaskJob) -> None:
        name = job.codelet.name
        if name not in self._priced and any(o.predict()[1] == "guess" for o in job.options):
            self._priced.add(name)
            warnings.warn(
                f"{name} declares no cost and has not been measured on every device that can run "
                "it, so the virtual clock charges it for the bytes that it touches",
                StartileWarning,
                stacklevel=3,
            )
        super().submit(job)

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, TaskJob | Transfer):
                self._timeline.start(action)
            else:
                action.signal.put(action)

    def _pass_time(self, job: HostJob) -> bool:
        with DeferredInterrupts(), self._driving:
            if job.signal.empty() and (ended := self._timeline.advance()) is not None:
                error = self._perform(ended) if self._compute else None
                if isinstance(ended, TaskJob):
                    self._step(None, ended, error)
                else:
                    self._step(partial(self.core.arrive, ended, error))
                return False
        try:  # If nothing is under way, another thread holds what this one waits for.
            job.signal.get(timeout=0.01)
        except Empty:
            return False
        return True

    def _perform(self, action: TaskJob | Transfer) -> BaseException | None:
        modelled = action.start, action.end
        self.in_codelets.add(threading.get_ident())
        if isinstance(action, TaskJob):
            error = execute_detached(action, self.cache, None)
            action.metered_joules = None
        else:
            error = move(action, self._spill)
        self.in_codelets.remove(threading.get_ident())
        action.start, action.end = modelled
        return error
