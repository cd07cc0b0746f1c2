"""Choosing a worker for each task of a graph, once for all its runs.

The owner computes: tasks that write one box form a *unit*, as do those of one group, and a unit
stays on one worker. Units are dealt to 1, 2, 4 and more workers in two ways: as connected regions,
which suits stencils and solvers, and in turn, which suits factorisations. A list schedule predicts
the time of each, and the quickest is taken.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from startile.runtime.cluster.replay.dataflow import Dataflow
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState

MESSAGE_SECONDS = 150e-6
"""What two workers spend on a message, beyond their link's own time."""
_WORTHWHILE = 0.95
"""A later choice, which has more workers or more messages, must be this much quicker."""
_OVERFILL = 1.25
"""A worker may get so much more than its share, rather than be parted from a close neighbour."""


class Schedule(NamedTuple):
    """A prediction of one run. Its times count from the run's start."""

    devices: list[RemoteDevice]
    """Each task's."""
    order: list[int]
    """All the tasks, each after its predecessors. Every worker keeps to it."""
    starts: list[float]
    ends: list[float]
    seconds: float


def message_seconds(source: RemoteDevice, target: RemoteDevice, nbytes: int) -> float:
    return MESSAGE_SECONDS + target.ws.link_from(source.ws).seconds(nbytes)


def partition(
    flow: Dataflow,
    seconds: Sequence[float],
    groups: Sequence[Hashable],
    able: Sequence[Sequence[RemoteDevice]],
    held: Sequence[tuple[WorkerState, int, int]],
) -> Schedule:
    """Each task has its `seconds`, its group, and the devices that are `able` to run it. `held`
    is from `Dataflow.held_inputs`."""
    units = _Units(flow, seconds, groups, able, held)
    devices = sorted({x for allowed in units.able for x in allowed}, key=units.preference)
    best: Schedule | None = None
    for count in sorted({min(1 << n, len(devices)) for n in range(len(devices).bit_length() + 1)}):
        for deal in (units.in_regions, units.in_turn) if count > 1 else (units.in_turn,):
            owners = deal(devices[:count])
            tried = _schedule(flow, seconds, [owners[unit] for unit in units.of_tasks])
            best = tried if best is None or tried.seconds < _WORTHWHILE * best.seconds else best
    assert best is not None
    return best


class _Units:
    def __init__(
        self,
        flow: Dataflow,
        seconds: Sequence[float],
        groups: Sequence[Hashable],
        able: Sequence[Sequence[RemoteDevice]],
        held: Sequence[tuple[WorkerState, int, int]],
    ) -> None:
        numbers: dict[Hashable, int] = {}
        self.of_tasks, self.able, self._seconds = list[int](), [*able[:0]], list[float]()
        for task, uses in enumerate(flow.uses):
            written = [use[:2] for use in uses if use.writes]
            largest = max(written, key=lambda x: x[0].nbytes(x[1]), default=task)
            key = (groups[task],) if groups[task] is not None else largest, id(able[task])
            self.of_tasks.append(unit := numbers.setdefault(key, len(numbers)))
            if unit == len(self.able):
                self.able.append(able[task])
                self._seconds.append(0.0)
            self._seconds[unit] += seconds[task]

        self._links: list[Counter[int]] = [Counter() for _ in self.able]
        """The bytes that pass between two units in a run."""
        self._held: dict[WorkerState, Counter[int]] = defaultdict(Counter)
        """For each worker, the bytes that it has of each unit's inputs."""
        for unit, reads in zip(self.of_tasks, flow.reads, strict=True):
            for read in reads:
                if read.writer is not None and (other := self.of_tasks[read.writer]) != unit:
                    self._links[unit][other] += read.nbytes
                    self._links[other][unit] += read.nbytes
        self._totals = [links.total() for links in self._links]
        for ws, task, nbytes in held:
            self._held[ws][self.of_tasks[task]] += nbytes

    def preference(self, device: RemoteDevice) -> tuple[int, int, str]:
        return -device.workers, -self._held[device.ws].total(), device.name

    def in_turn(self, devices: Sequence[RemoteDevice]) -> dict[int, RemoteDevice]:
        """Give each unit, in the program's order, to the device that has the least so far."""
        return self._deal_the_rest({}, devices)

    def in_regions(self, devices: Sequence[RemoteDevice]) -> dict[int, RemoteDevice]:
        """Grow a region for each device, by the unit that is most closely linked to it."""
        owners = {n: allowed[0] for n, allowed in enumerate(self.able) if len(allowed) == 1}
        left, threads = sum(self._seconds), sum([device.workers for device in devices])
        for device in devices:
            share = left * device.workers / threads
            taken = sum([self._seconds[n] for n, owner in owners.items() if owner is device])
            for unit, closeness in self._growth(device, owners):
                most = _OVERFILL * share if closeness > 0.5 else share + self._seconds[unit] / 2
                if taken + self._seconds[unit] > most and taken and device is not devices[-1]:
                    break
                owners[unit], taken = device, taken + self._seconds[unit]
            left, threads = left - taken, threads - device.workers
        return self._deal_the_rest(owners, devices)

    def _growth(
        self, device: RemoteDevice, owners: dict[int, RemoteDevice]
    ) -> Iterator[tuple[int, float]]:
        """The units for a device to take, each with the share of its links that lead there. Where
        none has any, the next is the one of which the device holds most."""
        linked, frontier, held = Counter[int](), list[tuple[float, int]](), self._held[device.ws]
        seeds = iter(sorted(range(len(self.able)), key=lambda unit: -held[unit]))
        added = [unit for unit, owner in owners.items() if owner is device]
        while True:
            for other, nbytes in itertools.chain(*[self._links[unit].items() for unit in added]):
                if other not in owners:
                    linked[other] += nbytes
                    heappush(frontier, (-linked[other] / self._totals[other], other))
            distance, unit = heappop(frontier) if frontier else (0.0, next(seeds, -1))
            if unit < 0:
                return
            added = [unit] if unit not in owners and device in self.able[unit] else []
            if added:
                yield unit, -distance

    def _deal_the_rest(
        self, owners: dict[int, RemoteDevice], devices: Sequence[RemoteDevice]
    ) -> dict[int, RemoteDevice]:
        loads: dict[RemoteDevice, float] = defaultdict(float)
        for unit, allowed in enumerate(self.able):
            if unit not in owners:
                choices = [device for device in devices if device in allowed] or allowed
                owners[unit] = min(choices, key=loads.__getitem__)
            loads[owners[unit]] += self._seconds[unit] / owners[unit].workers
        return owners


def _schedule(flow: Dataflow, seconds: Sequence[float], devices: list[RemoteDevice]) -> Schedule:
    """A list schedule in which the task with the longest chain after it goes first, as in HEFT.
    Messages count in a chain, so what another worker waits for is done early."""
    delays: list[dict[int, float]] = []
    chains, slowest_carried = [0.0] * len(seconds), 0.0
    for task, reads in enumerate(flow.reads):
        nbytes = Counter[tuple[int, bool]]()
        for read in reads:
            if read.writer is not None and devices[read.writer] is not devices[task]:
                nbytes[read.writer, read.is_carried] += read.nbytes
        delays.append({})
        for (writer, is_carried), count in nbytes.items():
            delay = message_seconds(devices[writer], devices[task], count)
            if is_carried:
                chains[writer] = max(chains[writer], delay)
                slowest_carried = max(slowest_carried, delay)
            else:
                delays[task][writer] = delay
    for task in reversed(range(len(seconds))):
        chains[task] += seconds[task]
        for earlier in flow.predecessors[task]:
            chains[earlier] = max(chains[earlier], chains[task] + delays[task].get(earlier, 0.0))

    order = sorted(range(len(seconds)), key=lambda task: -chains[task])
    starts, ends = [0.0] * len(seconds), [0.0] * len(seconds)
    free_at = {device: [0.0] * device.workers for device in {*devices}}
    for task in order:
        local = [ends[n] for n in flow.predecessors[task] if devices[n] is devices[task]]
        remote = [ends[writer] + delay for writer, delay in delays[task].items()]
        starts[task] = max([heappop(threads := free_at[devices[task]]), *local, *remote])
        ends[task] = starts[task] + seconds[task]
        heappush(threads, ends[task])
    return Schedule(devices, order, starts, ends, max(ends) + slowest_carried)
