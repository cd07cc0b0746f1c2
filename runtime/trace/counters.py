"""Memory and energy over time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from startile.runtime.trace.contents import Run
from startile.runtime.trace.records import Record, TaskRecord, TransferRecord
from startile.runtime.trace.totals import device_name


class Counter(NamedTuple):
    name: str
    """The name of a memory node, or "energy"."""
    unit: str
    """"bytes" held, or "joules" so far: those of tasks, links and idle workers."""
    times: np.ndarray
    values: np.ndarray


class Counters:
    """Computes the counters from records, which it takes in batches in order of completion."""

    def __init__(self) -> None:
        self._joules: float | None = 0.0
        """The energy so far beyond what idle workers would use. None once a task's energy is
        unknown."""
        self._origin = math.inf

    def advance(self, run: Run, records: Sequence[Record]) -> list[Counter]:
        devices = {device.name: device for device in run.devices}
        held: dict[str, list[tuple[float, float]]] = defaultdict(list)
        spent: list[tuple[float, float]] = []
        for record in records:
            if type(record) is TaskRecord and record.worker is not None:
                device = devices[device_name(record.worker)]
                node, joules = device.node, record.energy
                if joules is None:
                    self._joules = None
                else:
                    joules -= device.idle_watts * (record.end - record.start)
            elif type(record) is TransferRecord:
                node, joules = record.destination, record.energy
            else:
                continue
            self._origin = min(self._origin, record.start)
            if joules is not None:
                spent.append((record.end, joules))
            if record.held_bytes is not None:
                held[node].append((record.end, record.held_bytes))
        counters = [Counter(node, "bytes", *_in_order(points)) for node, points in held.items()]
        if spent and self._joules is not None:
            times, steps = _in_order(spent)
            values = self._joules + np.cumsum(steps)
            self._joules = float(values[-1])
            idle_watts = sum(device.idle_watts * device.workers for device in run.devices)
            values += idle_watts * np.maximum(0.0, times - self._origin)
            counters.append(Counter("energy", "joules", times, values))
        return counters


def _in_order(points: list[tuple[float, float]]) -> tuple[np.ndarray, np.ndarray]:
    times, values = np.array(points, float).T
    order = np.argsort(times, kind="stable")
    return times[order], values[order]
