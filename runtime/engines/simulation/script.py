"""The recorded program as a script: what it did, in order, and how long it thought in between.

The steps of all its threads are in one list. So a wait is two steps, and other threads' steps may
stand between them.
"""

import bisect
import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from startile.runtime.trace import AcquireRecord, TaskRecord, TransferRecord, WaitRecord
from startile.runtime.trace.contents import Contents
from startile.runtime.trace.records import ReleaseRecord


class Act(enum.Enum):
    SUBMIT = enum.auto()
    BLOCK = enum.auto()
    RESUME = enum.auto()
    """The end of a wait. It comes when the awaited work ends in the simulation."""
    GIVE_BACK = enum.auto()
    RELEASE = enum.auto()


class Step(NamedTuple):
    time: float
    rank: float
    """Orders steps that have the same time, as many do on the virtual clock."""
    act: Act
    record: TaskRecord | AcquireRecord | WaitRecord | ReleaseRecord
    lag: float = 0.0
    """Seconds from the end of the awaited work until the program resumed."""


def script(contents: Contents) -> list[Step]:
    steps = []
    for task in contents.tasks:
        if task.worker is not None:
            steps.append(Step(task.submitted, task.id, Act.SUBMIT, task))
            if task.awaited:
                steps.append(
                    Step(
                        task.end,
                        -math.inf if task.end > task.submitted else task.id,
                        Act.RESUME,
                        task,
                    )
                )
    ranks: dict[int, float] = {}
    transfers = () if contents.run.is_on_cluster else contents.of_type(TransferRecord)
    work = (*contents.tasks, *transfers)  # A cluster fetches results only once it is asked to.
    ends = [-math.inf, *sorted([one.end for one in work])]
    for record in contents.records:
        if isinstance(record, WaitRecord):
            blocked, resumed = record.start, record.end
        elif isinstance(record, AcquireRecord):
            blocked, resumed = record.submitted, record.start
        else:
            continue
        # One that took no time belongs just after what it depends on. One that did ends its moment.
        rank = max([ranks.get(id, id + 0.5) for id in record.dependencies], default=-1.0)
        if isinstance(record, AcquireRecord):
            ranks[record.id] = rank
            if not record.regions:
                continue
        lag = resumed - max(blocked, ends[bisect.bisect_right(ends, resumed) - 1])
        before, after = (math.inf, -math.inf) if resumed > blocked else (rank, rank)
        steps += [
            Step(blocked, before, Act.BLOCK, record),
            Step(max(blocked, resumed), after, Act.RESUME, record, max(0.0, lag)),
        ]
        if isinstance(record, AcquireRecord) and record.borrowed:
            steps.append(Step(max(blocked, record.end), after, Act.GIVE_BACK, record))
    steps.sort(key=lambda step: step[:2])
    steps = sorted([*steps, *_releases(contents, steps)], key=lambda step: step[:2])
    horizon = -math.inf if contents.run.horizon is None else contents.run.horizon
    return [step if step.time >= horizon else step._replace(time=horizon) for step in steps]


def _releases(contents: Contents, steps: list[Step]) -> Iterator[Step]:
    """The steps at which the program lets go of roots. The core hears of a release a little late,
    so one that it heard of before the root's last task was ready is put right after that task's
    submission. So is one in a compiled graph, which records no releases."""
    last_uses: dict[int, Step] = {}
    times = {root: one.end for one in contents.of_type(ReleaseRecord) for root in one.roots}
    for step in steps:
        if isinstance(record := step.record, TaskRecord | AcquireRecord):
            for region in record.regions:
                if step.act is not Act.RESUME or isinstance(record, AcquireRecord):
                    last_uses[region.root] = step
                if region.owned and isinstance(record, TaskRecord) and record.is_replayed:
                    times.setdefault(region.root, -math.inf)
    for root in sorted(times.keys() & last_uses.keys()):
        time, rank, _, record, _ = last_uses[root]
        if times[root] > (record.ready if isinstance(record, TaskRecord) else time):
            time, rank = times[root], -0.5
        yield Step(time, rank, Act.RELEASE, ReleaseRecord((root,), time))
