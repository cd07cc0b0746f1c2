"""A submitted task, as its submitter sees it: a future, like those of `concurrent.futures`."""

import concurrent.futures
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from startile.runtime.base import checks
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError, StateError
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.virtual import VirtualEngine
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.states import DONE


class Task:
    __slots__ = ("_folds", "_job", "_owner")

    def __init__(self, job: TaskJob, owner: object, folds: tuple[TaskJob, ...] = ()) -> None:
        """`owner` is the engine, or a captured task's recording. `folds` finish its reductions."""
        self._job, self._owner, self._folds = job, owner, folds

    @property
    def id(self) -> int:
        """Its id in the trace, or its place in a captured graph. Both count from 0."""
        return self._job.id

    @property
    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return all(job.state is DONE for job in (self._job, *self._folds))

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the task. Raises `TaskError` if it failed, or could not run. After `timeout`
        seconds it raises `TimeoutError`, and the task goes on."""
        engine, jobs = self._engine, (self._job, *self._folds)
        if timeout is None:
            engine.wait(jobs)
        elif not engine.wait(jobs, seconds=checks.amount("timeout", timeout)):
            raise TimeoutError(f"{self._job} has not ended in {timeout:g} s")
        for job in jobs:
            job.raise_failure()

    def result(self, timeout: float | None = None) -> Any:
        """`wait`, and return what a codelet with `returns=True` returned. Others give None."""
        self.wait(timeout)
        if self._job.codelet.returns and not self._engine.computes:
            raise StateError("this runtime has compute=False, so its tasks return nothing")
        return self._job.details.value

    def add_done_callback(self, function: Callable[["Task"], object]) -> None:
        """Call `function(task)` once it has ended, well or not, or at once if it has. Callbacks run
        in turn on a thread of the runtime's, and may submit tasks. What one raises is logged."""
        if not callable(function):
            raise ArgumentTypeError(f"a callback must be a function, not {shown(function)}")
        self._engine.call_after((self._job, *self._folds), partial(function, self))

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # Slow to import.

        if not isinstance(self._engine, VirtualEngine):  # That runs only while a thread waits.
            ended: concurrent.futures.Future[None] = concurrent.futures.Future()
            ended.set_running_or_notify_cancel()  # So it cannot be cancelled.
            self.add_done_callback(lambda _: ended.set_result(None))
            yield from asyncio.wrap_future(ended)
        return self.result()

    def __repr__(self) -> str:
        return f"<{self._job} {self._job.state}>"

    @property
    def _engine(self) -> Engine:
        if not isinstance(self._owner, Engine):
            raise StateError(f"{self._job} was captured, and only runs with its graph's run()")
        return self._owner


def jobs_of(after: Any, owner: object) -> tuple[TaskJob, ...]:
    """The jobs of the tasks in `after=`, which must have the `owner` of the task that follows."""
    if not isinstance(after, list | tuple) or not all(isinstance(x, Task) for x in after):
        raise ArgumentTypeError(f"after must be a list of tasks, not {shown(after)}")
    for task in after:
        if task._owner is not owner:
            raise ArgumentError(
                f"after has {task._job}, which belongs to another runtime, or lies on the other "
                "side of a capture() block"
            )
    return tuple([job for task in after for job in (task._job, *task._folds)])
