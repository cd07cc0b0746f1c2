"""Threads from outside the runtime that run their own tasks, in the place of workers.

A thread that only waited would have to wake a worker, and then be woken by it. Each takes longer
than a small task, and the system may even put both threads on one core.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from startile.runtime.scheduler.core import Action
from startile.runtime.tasks.job import TaskJob


@dataclass(slots=True)
class Guest:
    """It gets tasks only when it steps the core itself, so it may leave whenever it has none."""

    own: Container[Action]
    hand: list[TaskJob]
    room: int = 1

    def pick(self, actions: list[Action]) -> list[Action]:
        """Returns those that it leaves to the engine."""
        left = []
        for action in actions:
            if type(action) is TaskJob and action in self.own and len(self.hand) < self.room:
                self.hand.append(action)
            else:
                left.append(action)
        return left


class Team(Protocol):
    """Threads that belong to the caller, and would otherwise spin on the workers' cores."""

    @property
    def size(self) -> int:
        """The calling thread included."""

    def share(self, work: Callable[[], None]) -> None:
        """Call `work` on each thread, and return when all have."""
