"""The eager policy: one queue in order of arrival, and no use of the cost models."""

from collections import OrderedDict, defaultdict

from startile.runtime.devices import Device, Worker
from startile.runtime.job import TaskJob
from startile.runtime.policies.policy import MachineView
from startile.runtime.signature import Option


class Eager:
    """An idle worker takes the oldest ready task that it can run, with its first implementation."""

    def __init__(self) -> None:
        # The one queue, as each device sees it.
        self._queues: dict[Device, OrderedDict[TaskJob, Option]] = defaultdict(OrderedDict)

    def push(self, job: TaskJob, view: MachineView) -> None:
        for option in job.signature.options:
            self._queues[option.device].setdefault(job, option)

    def pop(self, worker: Worker, view: MachineView) -> tuple[TaskJob, Option] | None:
        queue = self._queues[worker.device]
        if not queue:
            return None
        job, chosen = queue.popitem(last=False)
        for option in job.signature.options:
            self._queues[option.device].pop(job, None)
            transfer = view.transfer_seconds(job, option.device)
            job.scores += ((*option.predict(), 0.0, transfer, 0.0, None),)
        job.reason = "first idle worker"
        return job, chosen
