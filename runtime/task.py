"""A submitted task, as its submitter sees it."""

from startile.runtime.base.errors import StateError
from startile.runtime.engines.engine import Engine
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.states import DONE


class Task:
    __slots__ = ("_engine", "_folds", "_job")

    def __init__(
        self, job: TaskJob, engine: Engine | None, folds: tuple[TaskJob, ...] = ()
    ) -> None:
        """A captured task has no engine. `folds` finish its reductions."""
        self._job, self._engine, self._folds = job, engine, folds

    @property
    def id(self) -> int:
        """Its id in the trace, or its place in a captured graph. Both count from 0."""
        return self._job.id

    @property
    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return all(job.state is DONE for job in (self._job, *self._folds))

    def wait(self) -> None:
        """Wait for the task. Raises `TaskError` if it failed, or could not run."""
        if self._engine is None:
            raise StateError(f"{self._job} was captured, and only runs with its graph's run()")
        jobs = self._job, *self._folds
        self._engine.wait(jobs)
        for job in jobs:
            job.raise_failure()

    def __repr__(self) -> str:
        return f"<{self._job} {self._job.state}>"
