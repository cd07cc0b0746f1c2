"""Keeping each group of tasks to one of a cluster's workers, whatever the policy.

The policy places a group's first task freely. The others wait for that, and then follow it.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState
from startile.runtime.tasks.job import Near, TaskJob

_REMEMBERED = 1 << 16


class Groups:
    def __init__(self, devices: Sequence[RemoteDevice]) -> None:
        self._by_node = {device.node: device.ws for device in devices}
        self._homes: OrderedDict[Hashable, WorkerState] = OrderedDict()
        """They outlast the groups' tasks, since a program may wait between its steps."""
        self._waiting: dict[Hashable, list[TaskJob]] = {}
        """For each group whose first task is with the policy: that one, and then the others."""

    def home_of(self, job: TaskJob) -> WorkerState | None:
        if (key := job.group_key) is None:
            return None
        near = self._by_node.get(key.node) if type(key) is Near else None
        return near or self._homes.get(key)

    def holds_back(self, job: TaskJob) -> bool:
        """Whether the task must wait until its group has a worker. If so, `settle` returns it."""
        if job.group_key is None or self.home_of(job) is not None:
            return False
        (waiting := self._waiting.setdefault(job.group_key, [])).append(job)
        return len(waiting) > 1

    def settle(self, job: TaskJob, ws: WorkerState | None) -> list[TaskJob]:
        """A task has been placed on this worker, or can be on none. Returns those that waited."""
        if ws is not None:
            self._homes.setdefault(job.group_key, ws)
            self._homes.move_to_end(job.group_key)
            if len(self._homes) > _REMEMBERED:
                self._homes.popitem(last=False)
        return self._waiting.pop(job.group_key, [])[1:]

    def take_back(self) -> list[TaskJob]:
        waiting, self._waiting = self._waiting, {}
        return [job for jobs in waiting.values() for job in jobs[1:]]
