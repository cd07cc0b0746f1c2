"""StarPU's locality work stealing: a task stays with the worker that made it ready."""

import itertools
from collections import defaultdict
from heapq import heappop, heappush

from startile.runtime.scheduler.policies.policy import (
    Choice,
    Device,
    MachineView,
    ReadyTask,
    Worker,
)

_Heap = list[tuple[int, int, ReadyTask]]


class Lws:
    """Each worker takes its own tasks by priority, then age. With none left it steals: from its
    device's next workers first, then from its memory node, then from anywhere."""

    def __init__(self) -> None:
        self._queues: dict[Worker, dict[frozenset[Device], _Heap]] = defaultdict(dict)
        """Each worker's tasks, by the devices that can run them. An empty queue is removed."""
        self._turns = itertools.count()

    def push(self, task: ReadyTask, view: MachineView) -> None:
        devices = dict.fromkeys(option.device for option in task.options)
        worker = task.group.home if task.group and task.group.home else view.last_finisher
        task.reason = "with its group" if task.group and task.group.home else "made ready here"
        if worker is None or worker.device not in devices:
            able = [worker for device in devices for worker in view.workers[device]]
            worker, task.reason = able[next(self._turns) % len(able)], "in turn"
        if task.group is not None and task.group.home is None:
            task.group.home = worker
        queue = self._queues[worker].setdefault(frozenset(devices), [])
        heappush(queue, (-task.priority, task.id, task))
        view.prefetch(task, worker.device, (-task.priority, task.id))

    def pop(self, worker: Worker, view: MachineView) -> Choice:
        if task := self._take(worker, worker.device):
            return task

        def distance(other: Worker) -> tuple[bool, bool, int]:
            mine, theirs = worker.device, other.device
            ahead = (other.index - worker.index) % theirs.workers
            return theirs is not mine, theirs.node != mine.node, ahead

        for victim in sorted((w for w in self._queues if w not in view.idle), key=distance):
            if task := self._take(victim, worker.device):
                task.reason = f"stolen from {victim.name}"
                if task.group is not None:
                    task.group.home = worker
                return task
        return None

    def _take(self, owner: Worker, device: Device) -> ReadyTask | None:
        queues = self._queues.get(owner, {})
        heads = [(queue[0], devices) for devices, queue in queues.items() if device in devices]
        if not heads:
            return None
        (*_, task), devices = min(heads)
        heappop(queues[devices])
        if not queues[devices]:
            del queues[devices]
            if not queues:
                del self._queues[owner]
        return task
