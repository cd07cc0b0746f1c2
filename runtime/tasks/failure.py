"""The failures of one runtime's tasks, kept until a wait has raised them."""

from collections import deque
from typing import TYPE_CHECKING
from weakref import WeakSet

from startile.runtime.base.errors import StateError
from startile.runtime.base.failure import Failure

if TYPE_CHECKING:
    from startile.runtime.tasks.job import Job

_MOST_SEEN = 1024
"""A program may catch each failure where it waits, and never call `Runtime.wait`."""


class Failures:
    """Those of one runtime."""

    def __init__(self) -> None:
        self.unraised: deque[Failure] = deque()
        """By `Runtime.wait`."""
        self.cancellations = 0
        self.is_closed = False
        """Once the runtime closes, what is cancelled came too late, and is told so."""
        self._latest: Failure | None = None
        self._cancelled: WeakSet[Failure] = WeakSet()

    def add(self, job: "Job", what: str, cause: BaseException) -> None:
        job.failure = Failure(f"{job} {what}", cause, job.id)
        self.unraised.append(job.failure)
        if len(self.unraised) > _MOST_SEEN and not (oldest := self.unraised.popleft()).seen:
            self.unraised.appendleft(oldest)
        if self._latest is not None:  # Only the latest keeps its data, for a debugger.
            self._latest.forget_locals()
        self._latest = job.failure

    def cancellation(self) -> Failure:
        self.cancellations += 1
        if self.is_closed:
            return Failure("the runtime is closed", error_type=StateError)
        self._cancelled.add(failure := Failure("the run was cancelled"))
        return failure

    def spares(self, job: "Job") -> bool:
        """Whether a cancellation lets the job run."""
        codelet = getattr(job, "codelet", None)
        return codelet is not None and codelet.outlives_cancel and not self.is_closed

    def note_skipped(self, job: "Job") -> None:
        """Whoever cancelled knows of the tasks dropped then, not of later ones that it stops."""
        if job.id >= 0 and job.failure and job.failure in self._cancelled:
            self._cancelled.discard(job.failure)
            what = "did not run: a cancelled task left its input unwritten, so overwrite that first"
            self.unraised.append(Failure(f"{job} {what}"))


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # The user's exception has a broken __str__.
        return type(error).__name__
