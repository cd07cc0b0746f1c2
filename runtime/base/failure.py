"""A failure: the one thing that went wrong, however many tasks it goes on to spoil."""

import traceback
from dataclasses import dataclass

from startile.runtime.base.errors import StartileError, TaskError


@dataclass(eq=False)
class Failure:
    message: str
    cause: BaseException | None = None
    task: int | None = None
    """The id of the task that failed. None if the cause was no task, as with a cancellation."""
    error_type: type[StartileError] = TaskError
    seen: bool = False

    def forget_locals(self) -> None:
        """Let go of the arrays that the frames of the traceback hold."""
        if self.cause is not None:
            traceback.clear_frames(self.cause.__traceback__)

    def exception(self, context: str = "") -> StartileError:
        """Make a new exception for this failure. Each waiter needs its own, as raising alters
        one."""
        self.seen = True
        error = self.error_type(context + self.message)
        error.__cause__ = self.cause
        return error
