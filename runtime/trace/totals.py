"""Totals of a run. They are kept apart from the records, so they outlive those that are dropped."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from startile.runtime.devices import Device
from startile.runtime.trace.records import Amount, Count, TaskRecord, Time, TransferRecord


class TotalKey(NamedTuple):
    label: str | None
    codelet: str
    worker: str
    kind: str


class Total(Struct, gc=False):
    """The sums over the tasks that ran under one `TotalKey`. `joules` is None if any task's is
    unknown."""

    tasks: Count = 0
    busy: Amount = 0.0
    joules: Amount | None = 0.0
    first_start: Time = 0.0
    last_end: Time = 0.0
    peak_bytes: Count | None = None

    def add(
        self, tasks: int, busy: float, joules: float | None, start: float, end: float,
        held_bytes: int | None,
    ) -> None:  # fmt: skip
        self.tasks += tasks
        self.busy += busy
        if end > self.last_end:
            self.last_end = end
        if start < self.first_start:  # A cluster's tasks may be reported out of order.
            self.first_start = start
        if self.joules is not None:
            self.joules = None if joules is None else self.joules + joules
        if held_bytes is not None and held_bytes >= (self.peak_bytes or 0):
            self.peak_bytes = held_bytes


class Traffic(Struct, gc=False):
    """The sums over the transfers from one memory node to another."""

    source: str | None
    destination: str
    first_start: Time
    last_end: Time
    transfers: Count = 0
    bytes: Count = 0
    seconds: Amount = 0.0
    predicted: Amount = 0.0
    joules: Amount = 0.0
    inexact: Count = 0
    """How many of the transfers were not timed by themselves."""


def count_transfer(links: dict[str, Traffic], transfer: TransferRecord) -> None:
    if (traffic := links.get(link := transfer.link)) is None:
        traffic = links[link] = Traffic(
            transfer.source, transfer.destination, transfer.start, transfer.end
        )
    traffic.first_start = min(traffic.first_start, transfer.start)
    traffic.last_end = max(traffic.last_end, transfer.end)
    traffic.transfers += 1
    traffic.inexact += transfer.timing != "own"
    traffic.bytes += transfer.bytes
    traffic.seconds += transfer.end - transfer.start
    traffic.predicted += transfer.predicted
    traffic.joules += transfer.energy


def totals_of(
    tasks: Iterable[TaskRecord], others: Mapping[TotalKey, Total] | None = None
) -> dict[TotalKey, Total]:
    totals: dict[tuple[str | None, ...], Total]
    totals = {key: copy.copy(total) for key, total in (others or {}).items()}
    for task in tasks:
        if task.worker is not None:
            if (
                total := totals.get(key := (task.label, task.codelet, task.worker, task.kind))
            ) is None:
                total = totals[key] = Total(first_start=task.start)
            total.add(1, task.end - task.start, task.energy, task.start, task.end, task.held_bytes)
    return {TotalKey._make(key): total for key, total in totals.items()}


def device_name(worker: str) -> str:
    return worker.rpartition(":")[0]


def idle_joules(devices: Sequence[Device], totals: Mapping[TotalKey, Total], span: float) -> float:
    watts = {device.name: device.idle_watts for device in devices}
    if_all_idle = span * sum(device.idle_watts * device.workers for device in devices)
    busy = (watts.get(device_name(key.worker), 0.0) * x.busy for key, x in totals.items())
    return max(0.0, if_all_idle - sum(busy))
