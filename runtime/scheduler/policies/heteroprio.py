"""StarPU's heteroprio, with its priorities taken from the cost models.

Ready tasks wait unplaced, in buckets of those that the devices speed up alike. An idle worker goes
first to the bucket that its device is best at, compared with the other devices. A slower device
helps only if the faster ones would still be busy with that bucket when it had finished.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from heapq import heappop, heappush

from startile.runtime.scheduler.policies.policy import (
    Choice,
    Device,
    MachineView,
    Option,
    ReadyTask,
    Worker,
)
from startile.runtime.scheduler.policies.probes import Probes

_Heap = list[tuple[int, float, int, ReadyTask]]
_Kind = tuple[object, ...]


class Heteroprio:
    def __init__(self) -> None:
        self._buckets: dict[_Kind, _Heap] = {}
        """The ready tasks, by how much each device speeds them up. An empty bucket is removed."""
        self._probes = Probes()
        self._to_probe: dict[Device, deque[tuple[ReadyTask, Option]]] = defaultdict(deque)
        self._seconds: dict[_Kind, dict[Device, float]] = {}
        """The durations of each bucket's first task, as predicted at `_predicted_at`."""
        self._predicted_at = -1.0

    def push(self, task: ReadyTask, view: MachineView) -> None:
        if len(task.options) > 1 and (option := self._probes.wanted(task.options)):
            self._probes.add(task, option)
            self._to_probe[option.device].append((task, option))
            task.reason = "probe"
            return
        seconds = _best_seconds(task.options)
        fastest = min(seconds.values())
        kind = tuple([(d, round(2 * math.log2(s / fastest))) for d, s in seconds.items()])
        entry = -task.priority, -task.critical_seconds, task.id, task
        heappush(self._buckets.setdefault(kind, []), entry)

    def pop(self, worker: Worker, view: MachineView) -> Choice:
        device = worker.device
        if self._to_probe[device]:
            task, option = self._to_probe[device].popleft()
            self._probes.take(task)
            return task, option
        if view.now != self._predicted_at:
            self._seconds, self._predicted_at = {}, view.now
        offers = []
        for kind, bucket in self._buckets.items():
            if kind not in self._seconds:
                self._seconds[kind] = _best_seconds(bucket[0][-1].options)
            seconds = self._seconds[kind]
            if device in seconds and _would_help(device, seconds, len(bucket), view):
                others = [s for other, s in seconds.items() if other.model != device.model]
                speedup = min(others) / seconds[device] if others else float("inf")
                offers.append((-speedup, bucket[0], kind))
        if not offers:
            return None
        slowdown, (*_, task), kind = min(offers)
        heappop(self._buckets[kind])
        del self._seconds[kind]
        if not self._buckets[kind]:
            del self._buckets[kind]
        task.reason = "its device is best at this" if slowdown <= -1 else "helping with a backlog"
        return task


def _best_seconds(options: Sequence[Option]) -> dict[Device, float]:
    """An option that has no prediction counts as the slowest that has."""
    predicted = [option.predict()[0] for option in options]
    unknown = max([seconds or 0.0 for seconds in predicted]) or 1.0
    best: dict[Device, float] = {}
    for option, seconds in zip(options, predicted, strict=True):
        seconds = unknown if seconds is None else max(seconds, 1e-12)
        best[option.device] = min(seconds, best.get(option.device, seconds))
    return best


def _would_help(
    device: Device, seconds: dict[Device, float], tasks: int, view: MachineView
) -> bool:
    """Whether the faster workers would get through fewer than `tasks` while this one did one."""
    end, done = view.now + seconds[device], 0
    for other, each in seconds.items():
        if each < seconds[device]:
            for until in view.busy_until[other]:
                done += max(0, int((end - max(until, view.now)) / each))
            if done >= tasks:
                return False
    return True
