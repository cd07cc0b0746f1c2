"""Totals of a run. They are kept apart from the records, so they outlive those that are dropped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from startile.runtime.trace.records import AcquireRecord, TaskRecord


class TotalKey(NamedTuple):
    label: str | None
    codelet: str
    worker: str
    kind: str


@dataclass(slots=True)
class Total:
    """Of the tasks that ran under one `TotalKey`. `joules` is None if any task's is unknown."""

    tasks: int = 0
    busy: float = 0.0
    joules: float | None = 0.0
    first_start: float = 0.0
    last_end: float = 0.0


@dataclass(frozen=True, slots=True)
class Summary:
    tasks: int
    """Those that ran, dropped records included."""
    makespan: float
    """Seconds from the first start to the last end."""
    busy: float
    """Seconds inside tasks, over all workers."""
    lower_bound: float
    """No schedule of tasks this long is shorter: the critical path, or the work per worker."""
    energy: float | None
    """Joules, as modelled by the codelets. None unless all of them declare it."""
    clock: str
    """"wall": the times are measured."""


def summarise(totals: Sequence[Total], path_seconds: float, workers: int, clock: str) -> Summary:
    if not totals:
        return Summary(0, 0.0, 0.0, 0.0, None, clock)
    busy = sum(total.busy for total in totals)
    joules = [total.joules for total in totals if total.joules is not None]
    return Summary(
        tasks=sum(total.tasks for total in totals),
        makespan=max(t.last_end for t in totals) - min(t.first_start for t in totals),
        busy=busy,
        lower_bound=max(path_seconds, busy / workers),
        energy=sum(joules) if len(joules) == len(totals) else None,
        clock=clock,
    )


def critical_paths(
    records: Iterable[TaskRecord | AcquireRecord], by: str | None
) -> Mapping[str | None, float]:
    """The longest chain among the tasks that share each value of the field `by`.

    `records` are in order of completion, so each comes after its dependencies. An acquire takes
    no time, and passes on the longest chain that leads to it.
    """
    chains: dict[int, tuple[float, str | None]] = {}
    longest: dict[str | None, float] = {}
    for record in records:
        before = [chains[i] for i in record.dependencies if i in chains]
        if isinstance(record, AcquireRecord):
            chains[record.id] = max(before, key=lambda chain: chain[0], default=(0.0, None))
            continue
        part = getattr(record, by) if by else None
        seconds = max((length for length, other in before if other == part), default=0.0)
        seconds += record.end - record.start
        chains[record.id] = seconds, part
        longest[part] = max(longest.get(part, 0.0), seconds)
    return longest
