"""StarPU's random policy. It is a baseline for the others."""

import random
from collections import defaultdict, deque

from startile.runtime.base import checks
from startile.runtime.scheduler.policies.policy import (
    Choice,
    Device,
    MachineView,
    ReadyTask,
    Worker,
)


class Random:
    """Each task goes to a worker drawn by its device's nominal speed, and stays there."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = checks.integer("seed", seed)
        self._random = random.Random(self.seed)
        self._queues: dict[Worker, deque[ReadyTask]] = defaultdict(deque)

    def push(self, task: ReadyTask, view: MachineView) -> None:
        devices: list[Device] = [*dict.fromkeys(option.device for option in task.options)]
        speeds = [device.flops_per_second * device.workers for device in devices]
        (device,) = self._random.choices(devices, speeds)
        self._queues[self._random.choice(view.workers[device])].append(task)
        task.reason = "drawn at random"
        view.prefetch(task, device)

    def pop(self, worker: Worker, view: MachineView) -> Choice:
        queue = self._queues[worker]
        return queue.popleft() if queue else None
