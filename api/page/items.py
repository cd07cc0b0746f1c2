"""The records that a page draws. An *item* is an index into them, and the tasks come first."""

from dataclasses import dataclass

from startile.runtime.trace import (
    AcquireRecord,
    RecoveryRecord,
    TaskRecord,
    TransferRecord,
    WaitRecord,
)
from startile.runtime.tracing import Trace

Other = TransferRecord | AcquireRecord | WaitRecord | RecoveryRecord


@dataclass(frozen=True, slots=True)
class Items:
    tasks: list[TaskRecord]
    """In order of submission."""
    others: list[Other]
    left_out: int
    """How many tasks the page does not draw, since they started after all of `tasks`."""
    origin: float
    """When the first task started. The page counts time from there, as explanations do."""

    @classmethod
    def of(cls, trace: Trace, most_tasks: int) -> "Items":
        tasks = trace.tasks
        others: list[Other] = [*trace.transfers, *trace.acquires, *trace.waits, *trace.recoveries]
        origin = min((task.start for task in tasks if task.worker is not None), default=0.0)
        if left_out := max(0, len(tasks) - most_tasks):
            tasks = sorted(tasks, key=lambda task: task.start)[:most_tasks]
            others = [other for other in others if other.start <= tasks[-1].start]
            tasks.sort(key=lambda task: task.id)
        return cls(tasks, others, left_out, origin)

    @property
    def records(self) -> list[TaskRecord | Other]:
        return [*self.tasks, *self.others]
