"""Compiled runs of a graph, as the trace keeps them: the executor's logs, and a description.

Runs of one graph share the description. Records are made from the two only when someone asks.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.devices import Worker
from startile.runtime.trace.entries import Entry, replayed_details, task_record
from startile.runtime.trace.records import TaskRecord


class PlannedTask(NamedTuple):
    """What is the same in every run of a task. It keeps no data and no function alive."""

    outline: tuple[Any, ...]
    option: int
    kind: int
    """An index into a run's predictions."""
    thread: int | None
    """The thread on whose list the plan put it. None if that was left to a cluster's worker."""
    label: str | None
    priority: int
    group: str | int | None
    tag: str | None
    joules: float | None
    """Its declared energy."""
    dependencies: tuple[int, ...]
    regions: tuple[tuple[Any, ...], ...]
    """Each is a `Region` that has a slot's index in place of its root."""


class PlannedGraph(NamedTuple):
    tasks: Sequence[PlannedTask]
    roots: Sequence[tuple[tuple[int, ...], int, bool]]
    """For each slot, its root's shape, item size, and whether the runtime owns it."""
    order: np.ndarray
    """The index of the task in each row of a log."""


RunLog = tuple[int, float, float, np.ndarray]
"""One run: the id of its first task, when it began and ended, and the executor's log. That has a
row for each task: its thread, its start and end in nanoseconds or 0, and its status."""


def run_logs(first_ids: Iterable[int], logs: np.ndarray) -> list[RunLog]:
    """For complete runs whose logs lie in one array. Each lasts as long as its tasks."""
    starts, ends = 1e-9 * logs[:, :, 1].min(axis=1), 1e-9 * logs[:, :, 2].max(axis=1)
    return [*zip(first_ids, starts.tolist(), ends.tolist(), logs, strict=True)]


class Replay(NamedTuple):
    """Runs of one graph that followed each other."""

    graph: Callable[[], PlannedGraph]
    runs: Sequence[RunLog]
    root_ids: Sequence[int] | int
    """The id of each slot's root, for a captured graph. Those of calls count up from this."""
    label: str | None
    """For the tasks that were recorded without one."""
    workers: Sequence[Worker]
    """The worker that each thread stood for."""
    predictions: Sequence[tuple[float | None, str | None]]
    held_bytes: int
    compile_seconds: Mapping[int, float] | None
    """By task of the first run."""
    failure: tuple[int | None, str] | None
    """The id of the task that failed, and the message, if the tasks that are left never ran."""
    only_launches: bool = False
    """Whether a task's times are those of putting its kernels on a stream."""

    def records(self, latest: int, epoch: float, weights: tuple[float, float]) -> list[TaskRecord]:
        """The records of the last tasks to end, in that order. `weights` are the policy's, for a
        second and a joule."""
        graph, found = self.graph(), list[Entry]()
        for run in reversed(range(len(self.runs))):
            if len(found) < latest:
                found += reversed([*self._entries(graph, run, latest - len(found), weights)])
        return [task_record(entry, epoch) for entry in reversed(found)]

    def _entries(
        self, graph: PlannedGraph, run: int, latest: int, weights: tuple[float, float]
    ) -> Iterator[Entry]:
        """As `entries.add_entry` would give them, for the last tasks of one run."""
        (first_id, submitted, ended, log), root_ids = self.runs[run], self.root_ids
        if is_call := isinstance(root_ids, int):
            root_ids = range(root_ids + run * len(graph.roots), sys.maxsize)
        roots = [(id, *root) for id, root in zip(root_ids, graph.roots, strict=False)]
        rows = dict(zip(graph.order.tolist(), log.tolist(), strict=True))
        ends = {index: 1e-9 * end if end else ended for index, (_, _, end, _) in rows.items()}
        kept = [
            n for n, (_, _, end, status) in rows.items() if self.failure or (end and not status)
        ]
        compile_seconds = (self.compile_seconds if run == 0 else None) or {}
        notes = {"timed": "launch only"} if self.only_launches else None

        for index in sorted(kept, key=lambda n: (ends[n], n))[-latest:]:
            task, (thread, start, has_run, status), end = (
                graph.tasks[index],
                rows[index],
                ends[index],
            )
            ready = max([submitted, *map(ends.__getitem__, task.dependencies)])
            ready = min(ready, 1e-9 * start) if has_run else ready  # A worker has its own copy.
            start, worker, group = (
                1e-9 * start if has_run else end,
                self.workers[thread],
                task.group,
            )
            duration, source = self.predictions[task.kind]
            expected, joules = (_joules(task, worker, x) for x in (duration, end - start))
            if is_call:
                reason = "beside its arrays" if self.only_launches else "only option"
                group = group and f"{group} from task {first_id}"
                fitness = duration and weights[0] * duration + weights[1] * (expected or 0.0)
            else:
                reason = "replayed as planned" if thread == task.thread else "replayed, and stolen"
                reason, fitness = "replayed by a worker" if task.thread is None else reason, None
            scores = [(duration, source, 0.0, 0.0, 0.0, expected, fitness, task.option)]
            yield (
                task.outline, first_id + index, task.label or self.label, submitted, ready, start,
                end, *((task.option, worker.name, reason) if has_run else (None, None, None)),
                task.priority, group, task.tag, None if has_run and not status else self.failure,
                joules if has_run else None, scores if has_run else (),
                0.0, is_call and len(rows) == 1, self.held_bytes,
                replayed_details(compile_seconds.get(index), notes),
                len(task.dependencies), len(task.regions),
                *[first_id + n for n in task.dependencies],
                *[(roots[slot], *rest) for slot, *rest in task.regions],
            )  # fmt: skip


def _joules(task: PlannedTask, worker: Worker, seconds: float | None) -> float | None:
    watts = worker.device.watts
    is_priced_by_power = task.joules is None and watts is not None and seconds is not None
    return watts * seconds if is_priced_by_power else task.joules  # type: ignore[operator]


class Reported(NamedTuple):
    """Tasks whose records a cluster's worker has made. They are unpacked when someone asks."""

    unpack: Callable[[], list[TaskRecord]]

    def records(self, latest: int, epoch: float, weights: tuple[float, float]) -> list[TaskRecord]:
        return self.unpack()[-latest:]
