"""Planning a compiled graph: where its temporaries lie, and each worker's tasks in order."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from startile.runtime.data.root import Root, aligned
from startile.runtime.engines.settings import Settings
from startile.runtime.engines.timeline import Timeline
from startile.runtime.graphs.recording import Recording, critical_seconds
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.scheduler.policies import Dmdas
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.option import option_taking
from startile.runtime.tasks.signature import Signature


def house_temporaries(
    recording: Recording, settings: Settings
) -> tuple[dict[Root, np.ndarray], list[tuple[int, ...]]]:
    """A buffer for each temporary, and the graph's dependencies with those that sharing adds.

    As in an ordinary run, temporaries may be ahead of the sequential program by the budget, or by
    one for each worker. Past that, one takes over the buffer of an earlier one of like size.
    """
    users, dependencies = recording.users, [*recording.dependencies]
    slots: list[list[Root]] = []
    vacant: dict[int, deque[list[Root]]] = defaultdict(deque)
    by_end = deque(sorted(users, key=lambda root: users[root][-1]))
    slot_of: dict[Root, list[Root]] = {}
    vacant_bytes = 0
    for root, places in users.items():  # In order of first use.
        while users[by_end[0]][-1] < places[0]:
            left = by_end.popleft()
            vacant[left.nbytes.bit_length()].append(slot_of[left])
            vacant_bytes += left.nbytes
        choices = vacant[root.nbytes.bit_length()]
        if vacant_bytes >= settings.budget_bytes // 2 and len(choices) >= settings.workers:
            slot_of[root] = slot = choices.popleft()
            vacant_bytes -= slot[-1].nbytes
            _follow(users[slot[-1]], places, dependencies)
            slot.append(root)
        else:
            slot_of[root] = [root]
            slots.append(slot_of[root])
    buffers: dict[Root, np.ndarray] = {}
    for slot in slots:
        buffer = aligned(max([root.nbytes for root in slot]))
        buffers |= {root: buffer[: root.nbytes] for root in slot}
    return buffers, dependencies


def _follow(earlier: list[int], later: list[int], dependencies: list[tuple[int, ...]]) -> None:
    """Make all the `later` tasks wait for all the `earlier`, with few edges."""
    last = {*earlier}.difference(*(dependencies[place] for place in earlier))
    among = {*later}
    for place in among:
        if among.isdisjoint(dependencies[place]):
            dependencies[place] = (*{*dependencies[place], *last},)


def plan(jobs: Sequence[TaskJob], seconds: Sequence[float], settings: Settings) -> list[list[int]]:
    """Each CPU worker's tasks in order, from a run of dmdas on the virtual clock."""
    cpu = settings.cpu
    assert cpu is not None
    lists: list[list[int]] = [[] for _ in range(cpu.workers)]

    def observe(job: TaskJob) -> None:
        assert job.worker is not None
        lists[job.worker.index].append(job.id)

    core = Core([cpu], Dmdas(), Models(None, frozen=True), Budget(0, 0), len(jobs), observe)  # type: ignore[arg-type]
    signatures: dict[tuple[Signature, float], Signature] = {}
    critical = critical_seconds([job.dependencies for job in jobs], seconds)
    for model, duration in zip(jobs, seconds, strict=True):
        if (key := (model.signature, duration)) not in signatures:
            option = option_taking(duration, 0, model.options[0].implementation, cpu)
            signatures[key] = dataclasses.replace(model.signature, options=(option,))
        placing = model.priority, model.group_key
        job = TaskJob(model.id, (), (), None, 0.0, signatures[key], None, *placing, tag=None)
        job.critical_seconds = critical[model.id]
        core.submit(job, model.dependencies)
    Timeline(overhead_seconds=0.0).drive(core)
    return lists
