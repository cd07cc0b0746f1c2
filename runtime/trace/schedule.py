"""What each task waited for, and from that the critical path.

A task's *gate* is the moment when the last of four things came: its worker was free, its
dependencies had ended, the program had submitted it and given back its data, and the budget had
admitted its memory. From the gate to its start it waited for a transfer, or lost time to the
runtime. Stepping from the last task to whatever opened its gate, and so on back, covers the whole
makespan. That is the critical path.
"""

import enum
import math
from collections import defaultdict
from functools import cached_property
from operator import attrgetter

import numpy as np

from startile.runtime.trace.contents import Contents
from startile.runtime.trace.records import (
    AcquireRecord,
    RecoveryRecord,
    TaskRecord,
    TransferRecord,
    WaitRecord,
)

NONE = -1


class Gate(enum.IntEnum):
    """On a tie the first wins."""

    DEPENDENCY = 0
    WORKER = 1
    PROGRAM = 2
    MEMORY = 3


class Schedule:
    """Each array has an element for each task that ran, in order of their ends."""

    def __init__(self, contents: Contents) -> None:
        ran = [task for task in contents.of_type(TaskRecord) if task.worker is not None]
        self.tasks = sorted(ran, key=attrgetter("end"))
        self.index = {task.id: i for i, task in enumerate(self.tasks)}
        self.transfers = sorted(contents.of_type(TransferRecord), key=attrgetter("end"))
        self.start, self.end = self._column("start"), self._column("end")
        self.submitted = self._column("submitted")
        self.first_start = float(self.start.min()) if ran else 0.0
        self.span = float(self.end[-1]) - self.first_start if ran else 0.0
        numbers = {name: i for i, name in enumerate(contents.workers)}
        self.worker = np.array([numbers[task.worker or ""] for task in self.tasks], np.intp)

        self.previous = self._previous_on_worker()
        self.blocker, self.released = self._blockers(contents)
        """The dependency that ended last, and when the program let the task go."""
        admitted = np.where(self._column("waited_for_memory"), self._column("ready"), -math.inf)
        ends = np.append(self.end, -math.inf)
        moments = np.stack([ends[self.blocker], ends[self.previous], self.released, admitted])
        others = moments[:-1].max(axis=0)
        freed = self.last_ended_by(admitted)  # Memory comes back only when a task ends.
        moments[-1] = np.where(ends[freed] > others, ends[freed], -math.inf)
        self.gate, self.opened = moments.argmax(axis=0), np.minimum(moments.max(axis=0), self.start)
        self.opener = np.choose(
            self.gate, [self.blocker, self.previous, self.last_ended_by(self.opened), freed]
        )
        """The task whose end opened the gate, or was the last before the program did."""
        self.opener[self.opener >= np.arange(len(ran))] = NONE  # Only if clocks disagree.

        self.blocked = [(one.start, one.end) for one in contents.of_type(WaitRecord)]
        self.blocked += [(one.submitted, one.start) for one in contents.of_type(AcquireRecord)]
        """When the program waited for the runtime."""
        self.last_transfer = self._last_transfers(contents)
        self.delays = self._split_delays(contents.of_type(RecoveryRecord))
        """The seconds from each gate to its start, by reason, in the order in which they pass."""

    def last_ended_by(self, times: np.ndarray) -> np.ndarray:
        """For each task, the last one before it that had ended by its element of `times`."""
        return np.minimum(np.searchsorted(self.end, times, "right"), np.arange(len(times))) - 1

    @cached_property
    def critical_path(self) -> np.ndarray:
        """In order of time."""
        opener, path, i = self.opener.tolist(), [], len(self.tasks) - 1
        while i != NONE:
            path.append(i)
            i = opener[i]
        return np.array(path[::-1], int)

    def _column(self, name: str) -> np.ndarray:
        return np.fromiter(map(attrgetter(name), self.tasks), float, len(self.tasks))

    def _previous_on_worker(self) -> np.ndarray:
        order, previous = np.argsort(self.worker, kind="stable"), np.full(len(self.tasks), NONE)
        follows = self.worker[order[1:]] == self.worker[order[:-1]]
        previous[order[1:][follows]] = order[:-1][follows]
        return previous

    def _blockers(self, contents: Contents) -> tuple[np.ndarray, np.ndarray]:
        latest, given_back = self.index.copy(), dict[int, float]()
        """For each id, the last task to end among those that it stands for."""
        for one in contents.of_type(AcquireRecord):
            latest[one.id] = max([latest.get(id, NONE) for id in one.dependencies], default=NONE)
            times = [given_back.get(id, -math.inf) for id in one.dependencies]
            given_back[one.id] = one.end if one.regions else max(times, default=-math.inf)
        blockers, released = [NONE] * len(self.tasks), self.submitted.tolist()
        for i, task in enumerate(self.tasks):
            for id in task.dependencies:
                if (other := latest.get(id, NONE)) > blockers[i]:
                    blockers[i] = other
                if id < 0:
                    released[i] = max(released[i], given_back.get(id, -math.inf))
        return np.array(blockers, int), np.array(released)

    def _last_transfers(self, contents: Contents) -> np.ndarray:
        """The last one to end between a task's gate and its start, among those that brought data to
        its node or made room there."""
        moves: dict[str | None, list[int]] = defaultdict(list)
        for i, one in enumerate(self.transfers):
            moves[one.source if one.reason == "evict" else one.destination].append(i)
        workers: dict[str | None, list[int]] = defaultdict(list)
        for i, device in enumerate(contents.workers.values()):
            workers[device.node].append(i)
        ends, found = np.array([one.end for one in self.transfers]), np.full(len(self.tasks), NONE)
        for node in moves.keys() & workers.keys():
            tasks, its = np.flatnonzero(np.isin(self.worker, workers[node])), np.array(moves[node])
            last = np.searchsorted(ends[its], self.start[tasks], "right") - 1
            is_late = (last >= 0) & (ends[its[last]] > self.opened[tasks])
            found[tasks[is_late]] = its[last[is_late]]
        return found

    def delays_in_span(self) -> dict[str, np.ndarray]:
        """`delays`, less what came before the first task's start."""
        early, inside = np.maximum(0.0, self.first_start - self.opened), {}
        for reason, seconds in self.delays.items():
            inside[reason] = np.maximum(0.0, seconds - early)
            early = np.maximum(0.0, early - seconds)
        return inside

    def _split_delays(self, recoveries: list[RecoveryRecord]) -> dict[str, np.ndarray]:
        left = self.start - self.opened

        def take(seconds: np.ndarray) -> np.ndarray:
            taken = np.clip(seconds, 0.0, left)
            left[...] -= taken
            return np.asarray(taken)

        compiling = take(self._column("compile_seconds"))
        declined = take(self._column("declined_seconds"))
        recovery = take(covered([(r.start, r.end) for r in recoveries], self.opened, self.start))
        moves = [(one.start, one.end) for one in self.transfers]
        arrival = np.array([*(end for _, end in moves), -math.inf])[self.last_transfer]
        transfer = take(covered(moves, self.opened, np.maximum(self.opened, arrival)))
        return {
            "declined": declined, "recovery": recovery, "transfer": transfer, "overhead": left,
            "compiling": compiling,
        }  # fmt: skip


def covered(spans: list[tuple[float, float]], starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """How much of each interval lies within any of the spans."""
    if not spans:
        return np.zeros(len(starts))
    firsts, lasts = np.array(sorted(spans)).T
    lasts = np.maximum.accumulate(lasts)
    firsts[1:] = np.maximum(firsts[1:], lasts[:-1])
    totals = np.cumsum(lasts - firsts)
    times = np.column_stack([firsts, lasts]).ravel()
    so_far = np.column_stack([totals - (lasts - firsts), totals]).ravel()
    return np.clip(np.interp(ends, times, so_far) - np.interp(starts, times, so_far), 0.0, None)
