"""A compiled run of a captured graph, as the trace keeps it: a few arrays for all its tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from startile.runtime.trace.entries import Entry, task_record
from startile.runtime.trace.records import TaskRecord


@dataclass(frozen=True, slots=True, eq=False)
class Replay:
    planned: Sequence[Entry]
    """Each task with its place in the graph as its id, on the worker that the plan gave it."""
    first_id: int
    label: str | None
    """For the tasks that were captured without one."""
    submitted: float
    worker_names: Sequence[str]
    tasks: np.ndarray
    workers: np.ndarray
    times: np.ndarray
    """Those three have a row for each task. Its worker is -1 unless it ran to its end."""

    def records(self, latest: int, epoch: float) -> list[TaskRecord]:
        """Of the last tasks to end, in that order."""
        ends = np.empty(len(self.tasks))
        ends[self.tasks] = self.times[:, 1] - epoch
        ran = np.flatnonzero(self.workers >= 0)
        rows = ran[np.lexsort((self.tasks[ran], self.times[ran, 1]))][len(ran) - latest :]
        return [self._record(row, ends, epoch) for row in rows.tolist()]

    def _record(self, row: int, ends: np.ndarray, epoch: float) -> TaskRecord:
        planned = task_record(self.planned[self.tasks[row]], 0.0)
        worker, submitted = self.worker_names[self.workers[row]], self.submitted - epoch
        start, end = (self.times[row] - epoch).tolist()
        return replace(
            planned,
            id=self.first_id + planned.id,
            label=self.label if planned.label is None else planned.label,
            worker=worker,
            submitted=submitted,
            ready=float(max([submitted, *(ends[id] for id in planned.dependencies)])),
            start=start,
            end=end,
            reason="replayed as planned" if worker == planned.worker else "replayed, and stolen",
            dependencies=tuple([self.first_id + id for id in planned.dependencies]),
        )
