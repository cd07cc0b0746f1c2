"""Workers that the core has set aside, while a thread runs a compiled graph in their place."""

from startile.runtime.devices import Worker
from startile.runtime.tasks.job import Job


class Reservation:
    __slots__ = ("blocked", "workers")

    workers: dict[Worker, None]
    """An ordered set."""
    blocked: list[Job]
    """The jobs that wait for it to end. The graph reads arrays that are not registered, so those
    are all the jobs that write a registered array, and all that wait for everything."""
