"""Telling an adaptive cluster how much work is waiting.

Dask sizes a cluster by the tasks on its scheduler, and Startile sends a task only shortly before
it can run. So the rest of the work is shown as *placeholders*: tasks that no worker may run.
"""

import math
from typing import Any

import dask
from dask.task_spec import Task
from dask.utils import parse_timedelta

from startile.runtime.cluster.transport import Key, Transport

_MOST_PLACEHOLDERS = 2048


class Demand:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._placeholders: list[Key] = []
        self._seconds_each = _setting("distributed.scheduler.unknown-task-duration")
        self._target_seconds = _setting("distributed.adaptive.target-duration")

    def update(self, seconds: float | None, threads: int) -> None:
        """`seconds` is how long the waiting work would take one thread, or None if there is none.
        `threads` is how many the cluster has. No placeholder is made if they will soon be done."""
        wanted = 0
        if seconds is not None and (not threads or seconds > self._target_seconds * threads):
            wanted = min(max(1, math.ceil(seconds / self._seconds_each)), _MOST_PLACEHOLDERS)
        held, transport = self._placeholders, self._transport
        if wanted < 0.8 * len(held):
            transport.abandon(held[wanted:])
            del held[wanted:]
        elif wanted > 1.25 * len(held):
            keys = [Key(transport.new_name("demand"), None, 0) for _ in range(wanted - len(held))]
            tasks = {key.name: Task(key.name, int) for key in keys}
            futures = transport.submit([(tasks, {"workers": ["nowhere"]})], [*tasks])
            for key, future in zip(keys, futures, strict=True):
                key.future = future
            held += keys

    @property
    def is_being_met(self) -> bool:
        """Whether an adaptive cluster has been asked for workers, which may be in a queue."""
        cluster: Any = self._transport.client.cluster
        is_adaptive = getattr(cluster, "_adaptive", None) is not None
        return is_adaptive and bool(self._placeholders) and bool(cluster.plan)


def _setting(name: str) -> float:
    return float(parse_timedelta(dask.config.get(name)))
