"""The tasks that have been placed on one device, in the order in which its workers take them."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from startile.runtime.scheduler.policies.policy import Option, ReadyTask, Worker

Entry = tuple[tuple[Any, ...], ReadyTask, Option, float]
"""A rank, which no two share and of which the lowest goes first; the task; its option; and the
seconds that it adds to the wait of others."""

_LOOK_AHEAD = 16


class Queues:
    """One queue that a device's workers share, and one for each worker's own groups."""

    def __init__(self) -> None:
        self.shared: list[Entry] = []
        self.own: dict[Worker, list[Entry]] = {}
        """Each worker's own queue. An empty one is removed."""
        self.seconds = 0.0
        self.own_seconds: dict[Worker, float] = defaultdict(float)

    def add(self, entry: Entry, owner: Worker | None) -> None:
        self.seconds += entry[3]
        if owner is None:
            queue = self.shared
        else:
            queue = self.own.setdefault(owner, [])
            self.own_seconds[owner] += entry[3]
        if queue and entry[0] < queue[-1][0]:
            insort(queue, entry)
        else:
            queue.append(entry)

    def take_next(
        self, worker: Worker, idle: Collection[Worker], is_ready: Callable[[ReadyTask], bool] | None
    ) -> Entry | None:
        """Take the worker's next task.

        If it has none, take one from the busy worker with the most work queued. Idle workers are
        left alone, since they are about to take their own.
        """
        shared, own = self.shared, self.own
        if shared and not (worker in own and own[worker][0] < shared[0]):
            return self.take(None, _first_ready(shared, is_ready) if is_ready else 0)
        if worker in own:
            return self.take(worker, _first_ready(own[worker], is_ready) if is_ready else 0)
        busy = [owner for owner in own if owner not in idle]
        return self.take(max(busy, key=self.own_seconds.__getitem__), 0) if busy else None

    def seconds_below(self, priority: int) -> float:
        """About how much of the shared queue's work has a lower priority, if it is sorted. Its
        tasks are taken to be equally long, so that this needs no pass over them."""
        shared = self.shared
        if not shared or shared[-1][1].priority >= priority:
            return 0.0
        below = len(shared) - bisect_left(shared, ((-priority, math.inf),))
        return max(0.0, self.seconds - sum(self.own_seconds.values())) * below / len(shared)

    def last_ones(self, count: int) -> list[tuple[Worker | None, int, Entry]]:
        """Tasks from the back, each with the arguments that `take` it."""
        owner = None if self.shared else max(self.own, key=self.own_seconds.__getitem__)
        queue = self.shared if owner is None else self.own[owner]
        return [(owner, -i, queue[-i]) for i in range(1, min(count, len(queue)) + 1)]

    def take(self, owner: Worker | None, index: int) -> Entry:
        if owner is None:
            entry = self.shared.pop(index)
        else:
            entry = self.own[owner].pop(index)
            self.own_seconds[owner] -= entry[3]
            if not self.own[owner]:
                del self.own[owner], self.own_seconds[owner]
        self.seconds = self.seconds - entry[3] if self.shared or self.own else 0.0
        return entry


def _first_ready(queue: list[Entry], is_ready: Callable[[ReadyTask], bool]) -> int:
    """The index of the first task whose data has arrived, among the first few. 0 if there is none.

    It may have a lower priority than the first, for which the worker could only wait.
    """
    return next((i for i, entry in enumerate(queue[:_LOOK_AHEAD]) if is_ready(entry[1])), 0)
