"""What the thread engine knows of a run of a compiled graph, whose tasks bypass the core."""

from abc import abstractmethod

from startile.runtime.scheduler.reservation import Reservation


class NativeRun(Reservation):
    __slots__ = ("thread",)

    thread: int
    """The ident of the thread that runs it."""

    @abstractmethod
    def stop(self) -> None:
        """Let no more of its tasks start. Any thread may call this."""

    @abstractmethod
    def progress(self) -> tuple[float, list[tuple[str, float]]]:
        """When a task last ended, and the name and predicted seconds of each that is running."""
