"""The eager policy: one queue in order of arrival, and no use of the cost models."""

from collections import OrderedDict, defaultdict

from startile.runtime.scheduler.policies.policy import (
    Choice,
    Device,
    MachineView,
    Option,
    ReadyTask,
    Worker,
)


class Eager:
    """An idle worker takes the oldest ready task that it can run, with its first implementation."""

    def __init__(self) -> None:
        # The one queue, as each device sees it.
        self._queues: dict[Device, OrderedDict[ReadyTask, Option]] = defaultdict(OrderedDict)

    def push(self, task: ReadyTask, view: MachineView) -> None:
        for option in task.options:
            self._queues[option.device].setdefault(task, option)

    def pop(self, worker: Worker, view: MachineView) -> Choice:
        queue = self._queues[worker.device]
        if not queue:
            return None
        task, chosen = queue.popitem(last=False)
        for option in task.options:
            self._queues[option.device].pop(task, None)
        task.reason = "first idle worker"
        return task, chosen
