"""A compiled run of a graph, as the trace keeps it: the executor's log, and a description.

Runs of one graph share the description. Records are made from the two only when someone asks.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.devices import Worker
from startile.runtime.trace.entries import task_record
from startile.runtime.trace.records import Record, ReleaseRecord, TaskRecord, WaitRecord


class PlannedTask(NamedTuple):
    """What is the same in every run of a task. It keeps no data and no function alive."""

    outline: tuple[Any, ...]
    option: int
    kind: int
    """An index into a run's predictions."""
    thread: int
    """The thread on whose list the plan put it."""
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
    temporaries: Sequence[int]
    order: np.ndarray
    """The index of the task in each row of a log."""


class Replay(NamedTuple):
    graph: PlannedGraph
    first_id: int
    root_ids: Sequence[int] | int
    """The id of each slot's root, for a captured graph. A call's count up from this number."""
    label: str | None
    """For the tasks that were recorded without one."""
    submitted: float
    ended: float
    workers: Sequence[Worker]
    """The worker that each thread stood for."""
    log: np.ndarray
    """A row for each task: its thread, its start and end in nanoseconds or 0, and its status."""
    predictions: Sequence[tuple[float | None, str | None]]
    held_bytes: int
    compile_seconds: Mapping[int, float] | None
    failure: tuple[int | None, str] | None
    """The id of the task that failed, and the message, if the tasks that are left never ran."""

    def other_records(self, epoch: float) -> list[Record]:
        """What a call of several tasks did besides: it let go of its temporaries, and waited."""
        tasks, first_root = self.graph.tasks, self.root_ids
        if not isinstance(first_root, int):
            return []
        last = {*range(len(tasks))}.difference(*[task.dependencies for task in tasks])
        ids = tuple([self.first_id + index for index in sorted(last)])
        wait = WaitRecord("tasks", self.submitted - epoch, self.ended - epoch, ids)
        roots = tuple([first_root + slot for slot in self.graph.temporaries])
        return [ReleaseRecord(roots, wait.start), wait] if roots else [wait]

    def records(self, latest: int, epoch: float, weights: tuple[float, float]) -> list[TaskRecord]:
        """The records of the last tasks to end, in that order. `weights` are the policy's, for a
        second and a joule."""
        log = np.empty_like(self.log)
        log[self.graph.order] = self.log
        threads, starts, ends, statuses = log.T
        has_run, is_done = ends != 0, (ends != 0) & (statuses == 0)
        times = np.where(has_run, 1e-9 * np.stack([starts, ends]), self.ended)
        kept = np.flatnonzero(is_done) if self.failure is None else np.arange(len(log))
        kept = kept[np.argsort(times[1, kept], kind="stable")][len(kept) - latest :]
        entries = (
            self._entry(n, int(threads[n]) if has_run[n] else None, is_done[n], times, weights)
            for n in kept.tolist()
        )
        return [task_record(entry, epoch) for entry in entries]

    def _entry(
        self,
        index: int,
        thread: int | None,
        is_done: bool,
        times: np.ndarray,
        weights: tuple[float, float],
    ) -> tuple[Any, ...]:
        """As `entries.task_entry` would give it. `thread` is None if the task never ran."""
        task, first_id, root_ids = self.graph.tasks[index], self.first_id, self.root_ids
        start, end = times[:, index].tolist()
        ready = float(max([self.submitted, *[times[1, n] for n in task.dependencies]]))
        worker = self.workers[thread or 0]
        duration, source = self.predictions[task.kind]
        expected, joules = (_joules(task, worker, seconds) for seconds in (duration, end - start))

        group, fitness, awaited = task.group, None, False
        if isinstance(root_ids, int):
            root_ids = range(root_ids, root_ids + len(self.graph.roots))
            reason, awaited = "only option", len(self.log) == 1
            group = group and f"{group} from task {first_id}"
            fitness = duration and weights[0] * duration + weights[1] * (expected or 0.0)
        else:
            reason = "replayed as planned" if thread == task.thread else "replayed, and stolen"
        score = duration, source, 0.0, 0.0, 0.0, expected, fitness, task.option
        ran: tuple[Any, ...] = (None,) * 3 if thread is None else (task.option, worker.name, reason)
        return (
            task.outline, first_id + index, task.label or self.label, self.submitted, ready, start,
            end, *ran, task.priority, group, task.tag, None if is_done else self.failure,
            None if thread is None else joules, None, () if thread is None else (score,),
            0.0, False, (self.compile_seconds or {}).get(index, 0.0), 0.0, False, False, awaited,
            self.held_bytes, None, [first_id + n for n in task.dependencies],
            *[((root_ids[slot], *self.graph.roots[slot]), *rest) for slot, *rest in task.regions],
        )  # fmt: skip


def _joules(task: PlannedTask, worker: Worker, seconds: float | None) -> float | None:
    watts = worker.device.watts
    is_priced_by_power = task.joules is None and watts is not None and seconds is not None
    return watts * seconds if is_priced_by_power else task.joules  # type: ignore[operator]
