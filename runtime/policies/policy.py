"""What a policy is, and what it may know.

The core calls `push` once for each task that becomes ready, and `pop` for each idle worker while
any task is held. A policy needs no lock. It sets `job.scores` and `job.reason` so that the trace
can say why, and changes nothing else in a job.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Protocol, runtime_checkable

from startile.runtime.data.root import region_bytes
from startile.runtime.devices import Device, Worker
from startile.runtime.job import TaskJob
from startile.runtime.signature import Option

_PRICED_SIGNATURES = 16


class MachineView:
    """Workers, predictions and data locations. The core keeps it up to date."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.now = 0.0
        self.workers = {
            device: [Worker(f"{device.name}:{i}", device, i) for i in range(device.workers)]
            for device in devices
        }
        self.idle = [w for workers in self.workers.values() for w in workers[::-1]]
        """In the order in which they became idle."""
        self.busy_until = {device: [0.0] * device.workers for device in devices}
        """When each worker's task is predicted to end. In the past for an idle worker."""

    def missing_bytes(self, job: TaskJob, device: Device) -> int:
        """The inputs that are not on the device's memory node. All data rests on the host."""
        if device.link is None:
            return 0
        return sum(
            region_bytes(v.region) for v, m in zip(job.views, job.modes, strict=True) if m.reads
        )

    def transfer_seconds(self, job: TaskJob, device: Device) -> float:
        return 0.0 if device.link is None else device.link.seconds(self.missing_bytes(job, device))

    def group_seconds(self, job: TaskJob, device: Device) -> float:
        """What the other unfinished tasks of the job's group would add on `device`.

        A task that cannot run there is priced where it is fastest. Of a very varied group, the
        first kinds of task stand for the rest.
        """
        if job.group is None:
            return 0.0
        total, priced = 0.0, 0
        for signature, count in islice(job.group.unfinished.items(), _PRICED_SIGNATURES):
            options = [o for o in signature.options if o.device is device] or signature.options
            known = [seconds for o in options if (seconds := o.predict()[0]) is not None]
            others = count - (signature is job.signature)
            total, priced = total + others * min(known, default=0.0), priced + others
        return total * (job.group.size - 1) / priced if priced else 0.0


@runtime_checkable
class Policy(Protocol):
    def push(self, job: TaskJob, view: MachineView) -> None:
        """Take charge of a ready task."""

    def pop(self, worker: Worker, view: MachineView) -> tuple[TaskJob, Option] | None:
        """Hand an idle worker a task, with one of its options on that worker's device."""
