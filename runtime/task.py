"""A submitted task, as its submitter sees it."""

from startile.runtime.job import DONE, TaskJob
from startile.runtime.threads import ThreadEngine


class Task:
    __slots__ = ("_engine", "_job")

    def __init__(self, job: TaskJob, engine: ThreadEngine) -> None:
        self._job, self._engine = job, engine

    @property
    def id(self) -> int:
        """Its id in the trace. A runtime numbers tasks from 0, in order of submission."""
        return self._job.id

    @property
    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return self._job.state is DONE

    def wait(self) -> None:
        """Wait for the task. Raises `TaskError` if it failed, or could not run."""
        job = self._job
        self._engine.wait(job)
        if job.failure is not None:
            raise job.failure.exception(
                "" if job.failure.task == job.id else f"{job} did not run: "
            )

    def __repr__(self) -> str:
        return f"<{self._job} {self._job.state}>"
