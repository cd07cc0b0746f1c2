"""Planning a compiled graph: where its temporaries lie, and each thread's tasks in order."""

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from startile.runtime.data.root import ALIGNMENT_BYTES
from startile.runtime.devices import Device
from startile.runtime.engines.timeline import Timeline
from startile.runtime.graphs.graph import GraphTask, TaskGraph
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.scheduler.placement import ImmediatePlacement
from startile.runtime.scheduler.policies import Dmdas
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.option import option_taking
from startile.runtime.tasks.signature import Signature


class Arena(NamedTuple):
    """The one buffer in which all of a graph's temporaries lie."""

    offsets: Mapping[int, int]
    """By slot, in bytes."""
    nbytes: int
    zeroed_bytes: int
    """How much of its start must be zeros when a run begins."""


def place_temporaries(graph: TaskGraph, budget_bytes: int, workers: int) -> tuple[TaskGraph, Arena]:
    """The arena, and the graph with the dependencies that sharing its memory adds.

    As when tasks are submitted, temporaries may be ahead of the sequential program by the budget,
    or by one for each worker. Past that, one takes the memory of an earlier one of like size.
    """
    users, tasks = graph.users_of_temporaries(), [*graph.tasks]
    nbytes = {slot: graph.slots[slot].nbytes for slot in users}
    by_end = deque(sorted(users, key=lambda slot: users[slot][-1]))
    sharers: dict[int, list[int]] = {}
    """For each slot, all those that use its part of the arena, in order."""
    vacant: dict[int, deque[list[int]]] = defaultdict(deque)
    vacant_bytes = 0
    for slot, its_tasks in users.items():
        while users[by_end[0]][-1] < its_tasks[0]:
            left = by_end.popleft()
            vacant[nbytes[left].bit_length()].append(sharers[left])
            vacant_bytes += nbytes[left]
        choices = vacant[nbytes[slot].bit_length()]
        is_over_budget = vacant_bytes >= budget_bytes // 2 and len(choices) >= workers
        if is_over_budget and not graph.slots[slot].is_zeroed:
            sharers[slot] = earlier = choices.popleft()
            vacant_bytes -= nbytes[earlier[-1]]
            _follow(users[earlier[-1]], its_tasks, tasks)
            earlier.append(slot)
        else:
            sharers[slot] = [slot]

    parts = [part for slot, part in sharers.items() if part[0] == slot]
    parts.sort(key=lambda part: not graph.slots[part[0]].is_zeroed)
    sizes = [max(map(nbytes.__getitem__, part)) for part in parts]
    starts = [0, *itertools.accumulate([size + -size % ALIGNMENT_BYTES for size in sizes])]
    offsets = {slot: start for part, start in zip(parts, starts, strict=False) for slot in part}
    zeroed = sum([graph.slots[part[0]].is_zeroed for part in parts])
    return graph._replace(tasks=tasks), Arena(offsets, starts[-1], starts[zeroed])


def _follow(earlier: list[int], later: list[int], tasks: list[GraphTask]) -> None:
    """Make all the `later` tasks wait for all the `earlier`, with few edges."""
    last = {*earlier}.difference(*(tasks[index].dependencies for index in earlier))
    among = {*later}
    for index in later:
        if among.isdisjoint(known := tasks[index].dependencies):
            tasks[index] = tasks[index]._replace(dependencies=(*{*known, *last},))


def plan(graph: TaskGraph, seconds: Sequence[float], device: Device) -> list[list[int]]:
    """The tasks of each worker that gets any, in order, from dmdas on the virtual clock."""
    if len(graph.tasks) == 1:
        return [[0]]
    lists: list[list[int]] = [[] for _ in range(device.workers)]

    def observe(jobs: list[TaskJob]) -> None:
        for job in jobs:
            assert job.worker is not None
            lists[job.worker.index].append(job.id)

    placement = ImmediatePlacement([device], Dmdas(), Models(None, frozen=True))
    core = Core(placement, Budget(0, 0), len(seconds), observe)  # type: ignore[arg-type]
    signatures: dict[tuple[Signature, float], Signature] = {}
    critical = graph.critical_seconds(seconds)
    for index, (task, duration) in enumerate(zip(graph.tasks, seconds, strict=True)):
        if (key := (task.signature, duration)) not in signatures:
            option = option_taking(duration, 0, task.signature.options[0].implementation, device)
            signatures[key] = dataclasses.replace(task.signature, options=(option,))
        hints = task.priority, task.group, None
        job = TaskJob(index, (), (), None, 0.0, signatures[key], None, *hints)
        job.critical_seconds = critical[index]
        core.submit(job, task.dependencies)
    Timeline(overhead_seconds=0.0).drive(core)
    return [tasks for tasks in lists if tasks]
