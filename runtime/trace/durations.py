"""With hindsight, what each task would have taken on each of its candidates.

Where it ran, that is what it took. Elsewhere it is what the tasks of its footprint took there,
scaled to its declared cost, or if none ran there, what was predicted.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from startile.runtime.trace.contents import Contents
from startile.runtime.trace.records import Candidate, TaskRecord

Family = tuple[str, str, str | None, str | None]
"""What shares a cost model: a codelet, a footprint, an implementation and a model of device."""


class Durations:
    def __init__(self, contents: Contents) -> None:
        self.families: dict[Family, list[TaskRecord]] = defaultdict(list)
        models = {worker: device.model for worker, device in contents.workers.items()}
        for task in contents.of_type(TaskRecord):
            if task.worker is not None:
                key = task.codelet, task.footprint, task.implementation, models[task.worker]
                self.families[key].append(task)
        self.took: dict[int, float] = {}
        """The seconds that each task took, by id. Compiling is left out, so a task that compiled
        counts as the quickest of its family."""
        for tasks in self.families.values():
            seconds = [max(0.0, task.end - task.start - task.jit_seconds) for task in tasks]
            self.took.update(zip([task.id for task in tasks], seconds, strict=True))
            if compiled := [task.id for task in tasks if task.compiled]:
                self.took.update(dict.fromkeys(compiled, min(seconds)))
        self._rates: dict[Family, float | None] = {}

    def on(self, task: TaskRecord, candidate: Candidate) -> float | None:
        """The seconds that `task` would have taken on `candidate`, or None if nothing is known."""
        if candidate.chosen:
            return self.took[task.id]
        key = task.codelet, task.footprint, candidate.implementation, candidate.device
        if key not in self._rates:
            self._rates[key] = self._rate(self.families.get(key, ()))
        rate = self._rates[key]
        return candidate.duration if rate is None else rate * _size(task)

    def _rate(self, tasks: Sequence[TaskRecord]) -> float | None:
        rates = [self.took[task.id] / _size(task) for task in tasks if task.status == "done"]
        return median(rates) if rates else None


def is_off(predicted: float | None, actual: float) -> bool:
    """Whether a prediction was wrong by more than a factor of two."""
    return predicted is not None and not actual / 2 <= predicted <= 2 * actual


def _size(task: TaskRecord) -> float:
    return max(math.fsum(task.cost.values()), 1e-12) if task.cost else 1.0
