"""The records that a page draws. An *item* is an index into them, and the tasks come first."""

from dataclasses import dataclass

from startile.runtime.trace import (
    AcquireRecord,
    RecoveryRecord,
    TaskRecord,
    Trace,
    TransferRecord,
    WaitRecord,
)

Other = TransferRecord | AcquireRecord | WaitRecord | RecoveryRecord


@dataclass(frozen=True, slots=True)
class Items:
    tasks: list[TaskRecord]
    """In order of submission."""
    others: list[Other]
    left_out: int
    """How many tasks started too late to be among them."""

    @classmethod
    def of(cls, trace: Trace, most_tasks: int) -> "Items":
        tasks = trace.tasks
        others: list[Other] = [*trace.transfers, *trace.acquires, *trace.waits, *trace.recoveries]
        if len(tasks) <= most_tasks:
            return cls(tasks, others, 0)
        first = sorted(tasks, key=lambda task: task.start)[:most_tasks]
        others = [other for other in others if other.start <= first[-1].start]
        return cls(sorted(first, key=lambda task: task.id), others, len(tasks) - most_tasks)

    @property
    def records(self) -> list[TaskRecord | Other]:
        return [*self.tasks, *self.others]


def times_are(trace: Trace) -> str:
    return "modelled" if trace.clock == "virtual" else "measured"


def energy_is(trace: Trace) -> str:
    return "partly measured" if trace.summary().energy_measured else "modelled"
