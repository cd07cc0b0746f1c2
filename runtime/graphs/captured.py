"""`CapturedGraph`: running a recording, compiled where it can be and otherwise task by task."""

import threading
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from startile.runtime import reads
from startile.runtime.arguments import copy_args
from startile.runtime.base import forks
from startile.runtime.base.errors import ArgumentError, StateError
from startile.runtime.base.modes import READ, WRITE
from startile.runtime.data.root import Root
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs.recording import Recording, critical_seconds, twins
from startile.runtime.memory.needs import Needs
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.failure import describe
from startile.runtime.tasks.job import TaskJob

if TYPE_CHECKING:
    from startile.runtime.graphs.program import Program, Stopped
    from startile.runtime.runtime import Runtime

_importing_numba = forks.lock()


class CapturedGraph:
    """What `Runtime.capture` gives. Threads that run one graph take turns."""

    def __init__(self, runtime: "Runtime", recording: Recording) -> None:
        self._runtime, self._recording = runtime, recording
        self._program: Program | str | None = None
        """Or why there is none."""
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._recording.jobs)

    def __bool__(self) -> bool:
        return True

    @property
    def compiled(self) -> bool:
        """Whether `run` needs no Python between tasks. The first to ask waits for the compiler."""
        return self.why_not_compiled is None

    @property
    def why_not_compiled(self) -> str | None:
        program = self._compile()
        return program if isinstance(program, str) else None

    def run(self) -> None:
        """Run the tasks on the handles' current contents, and wait for them. Raises the first
        failure among them."""
        self._runtime._check_may_wait()
        with self._lock:
            program, recording = self._compile(), self._recording
            for check in recording.before_run:
                check()
            self._check_data()
            if recording.accesses:  # What is written stays so, and one check is enough.
                reads.check_in_order(recording.accesses)
                reads.note_writes(recording.accesses)
                recording.accesses.clear()
            self._tell_watches()
            stopped = None if isinstance(program, str) else program.run(self._runtime._label())
            if isinstance(program, str) or stopped is not None:
                self._submit(stopped)
            elif self._runtime._moves_data:
                self._runtime._engine.wait([], takes_all_back=True)
            for callback in recording.after_run:
                callback()

    def __repr__(self) -> str:
        return f"<CapturedGraph of {len(self)} tasks>"

    def _compile(self) -> "Program | str":
        if not self._recording.finished:
            raise StateError("this graph's capture() block has not ended, or ended with an error")
        with self._lock:
            if self._program is None:
                self._check_data()
                self._program = self._obstacle() or self._new_program()
            return self._program

    def _obstacle(self) -> str | None:
        """Those that can be seen without importing Numba. `Lowering` finds the rest."""
        runtime, jobs = self._runtime, self._recording.jobs
        if runtime._cluster is not None:
            return "the runtime has a cluster"
        if not isinstance(runtime._engine, ThreadEngine):
            return "the clock is virtual"
        if runtime.memory_limit is not None:
            return "the runtime has a memory_limit"
        if any(root.residence for root in self._recording.leases):
            return "it uses an array that is on a GPU"
        for signature in dict.fromkeys(job.signature for job in jobs):
            name, options = signature.codelet.name, signature.options
            if any(o.device is not runtime._settings.cpu for o in options):
                return f"{name} can run on a device other than the CPU"
            functions = (
                o.implementation.function for o in options if not o.implementation.compiles
            )
            plain = [f for f in functions if not hasattr(f, "py_func") and not hasattr(f, "lower")]
            if len(plain) == len(options):
                return f"{name} is not a Numba function"
        return None if jobs else "it has no tasks"

    def _new_program(self) -> "Program | str":
        with _importing_numba:
            from startile.runtime.graphs.calls import NotCompilable
            from startile.runtime.graphs.program import Program

        runtime = self._runtime
        assert isinstance(runtime._engine, ThreadEngine)
        try:
            return Program(self._recording, runtime._engine, runtime._settings)
        except NotCompilable as obstacle:
            return str(obstacle)

    def _check_data(self) -> None:
        recording = self._recording
        for root, lease in recording.leases.items():
            if not root.referenced or root.shared:
                mode = WRITE if root in recording.written else READ
                if objection := lease.objection(mode):
                    raise ArgumentError(f"the graph's {root.dtype}{list(root.shape)} {objection}")

    def _tell_watches(self) -> None:
        if self._runtime._watched:
            for root, views in self._recording.written.items():
                for view in views if root.watches else ():
                    view.note_write()

    def _submit(self, stopped: "Stopped | None") -> None:
        """Give the ordinary engine every task, or those that a compiled run did not get to."""
        runtime, recording = self._runtime, self._recording
        engine, topology, label = runtime._engine, runtime._topology, runtime._label()
        temporaries: dict[Root, Root] = {}
        twin = twins(recording.users.__contains__, temporaries)
        critical = critical_seconds(recording.dependencies, recording.predicted_seconds())
        jobs = []
        try:
            for model in recording.jobs if stopped is None else stopped.left:
                id = next(engine.ids) if stopped is None else stopped.first_id + model.id
                job = TaskJob(
                    id, [*map(twin, model.views)], model.modes, model.label or label, engine.now(),
                    model.signature, model.args and copy_args(model.args), model.priority,
                    model.group_key, model.tag,
                )  # fmt: skip
                job.critical_seconds, job.context = critical[model.id], task_context()
                job.needs = Needs.of(job.views, job.modes, topology)
                if stopped is not None:
                    self._resume(model, job, stopped)
                engine.submit(job)
                jobs.append(job)
                for root in dict.fromkeys(view.root for view in model.views):
                    if root in temporaries and recording.users[root][-1] == model.id:
                        engine.release(temporaries.pop(root))
        finally:
            for root in temporaries.values():
                engine.release(root)
        if stopped is not None and stopped.interruption is not None:
            raise stopped.interruption
        engine.wait(jobs, takes_all_back=runtime._moves_data)
        for job in jobs:
            job.raise_failure()

    def _resume(self, model: TaskJob, job: TaskJob, stopped: "Stopped") -> None:
        for old, new in zip(model.views, job.views, strict=True):
            if (contents := stopped.contents.pop(old.root, None)) is not None:
                np.copyto(new.root.buffer(), contents)
        if (error := stopped.errors.get(model.id)) is not None:
            failures = self._runtime._engine.core.failures
            self._runtime._engine.atomically(
                partial(failures.add, job, f"raised {describe(error)}", error)
            )
        else:
            job.failure = stopped.cancellation
