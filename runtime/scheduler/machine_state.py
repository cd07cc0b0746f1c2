"""The core's side of `MachineView`."""

from collections.abc import Sequence
from itertools import islice

from startile.runtime.devices import Device, Worker
from startile.runtime.memory.locality import Locality
from startile.runtime.scheduler.staging import Staging
from startile.runtime.tasks.job import Score, TaskJob

_PRICED_SIGNATURES = 16


class MachineState:
    def __init__(
        self, devices: Sequence[Device], staging: Staging | None, overhead_seconds: float
    ) -> None:
        self.now, self.overhead_seconds = 0.0, overhead_seconds
        self.workers = {
            device: [Worker(f"{device.name}:{i}", device, i) for i in range(device.workers)]
            for device in devices
        }
        self.idle = {w: None for workers in reversed(self.workers.values()) for w in workers[::-1]}
        """In the order in which they became idle."""
        self.busy_until = {device: [0.0] * device.workers for device in devices}
        self.last_finisher: Worker | None = None
        self.moves_data = staging is not None
        self._staging = staging
        self._located: tuple[int, float, Locality] | None = None
        self._priced: tuple[int, float, dict[Device, float], float] | None = None
        """Those two keep what was worked out for the task that was last asked about."""

    def missing(self, task: TaskJob, device: Device) -> tuple[int, float]:
        if self._staging is None or task.needs is None:
            return 0, 0.0
        topology = self._staging.topology
        if self._located is None or self._located[:2] != (task.id, self.now):
            self._located = task.id, self.now, Locality(task.needs, topology)
        return self._located[2].missing(topology.nodes[device.node])

    def has_arrived(self, task: TaskJob) -> bool:
        request = task.data_request
        return task.needs is None or (
            request is not None and request.copies is not None and not request.waits
        )

    def prefetch(self, task: TaskJob, device: Device, rank: tuple[float, ...] = ()) -> None:
        if self._staging is not None and task.needs is not None:
            self._staging.prefetch(task, self._staging.topology.nodes[device.node], rank)
            self._located = None

    def group_seconds(self, task: TaskJob, device: Device) -> float:
        if task.group is None or task.group.size == 1:
            return 0.0
        if self._priced is None or self._priced[:2] != (task.id, self.now):
            self._priced = task.id, self.now, *_price_group(task)
        _, _, extra, fastest = self._priced
        return fastest + extra.get(device, 0.0)

    def plain_scores(self, task: TaskJob) -> tuple[Score, ...]:
        """For a task whose policy has not scored it."""
        scores: list[Score] = []
        for option in task.options:
            seconds, source = option.predict()
            transfer = self.missing(task, option.device)[1]
            scores.append((seconds, source, 0.0, transfer, 0.0, option.joules(seconds), None))
        return tuple(scores)


def _price_group(task: TaskJob) -> tuple[dict[Device, float], float]:
    """The rest of the group with each task where it is fastest, and what each device adds to that.

    A task that cannot run on a device adds nothing there. Of a very varied group, the first kinds
    of task stand for the rest.
    """
    assert task.group is not None
    kinds = islice(task.group.unfinished.items(), _PRICED_SIGNATURES)
    counts = {signature: count - (signature is task.signature) for signature, count in kinds}
    scale = (task.group.size - 1) / max(1, sum(counts.values()))
    extra: dict[Device, float] = {}
    total = 0.0
    for signature, count in counts.items():
        best: dict[Device, float] = {}
        for option in signature.options:
            if (seconds := option.predict()[0]) is not None:
                best[option.device] = min(seconds, best.get(option.device, seconds))
        fastest = min(best.values(), default=0.0)
        total += scale * count * fastest
        for device, seconds in best.items():
            extra[device] = extra.get(device, 0.0) + scale * count * (seconds - fastest)
    return extra, total
