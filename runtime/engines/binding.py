"""Binding the CPU's workers to NUMA nodes.

Memory lies on the node that first wrote it, and Linux moves it towards the threads that keep using
it. So a task is near its data if each run of a graph gives it to the same node.
"""

import ctypes
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from startile.runtime.devices import Device, Worker
from startile.runtime.devices.cores import Core


class Binding:
    """Gives a device's worker `i` the node of core `i`. Within its node the system places it."""

    def __init__(self, device: Device, cores: Sequence[Core]) -> None:
        self.device, self._cores = device, cores
        self.neighbours: list[range] = []
        """For each worker, the indices of the workers on its node."""
        for _, of_node in itertools.groupby(cores, lambda core: core.node):
            first, count = len(self.neighbours), len([*of_node])
            self.neighbours += [range(first, first + count)] * count
        self.worker_of_cpu = np.zeros(1 + max(max(core.cpus) for core in cores), np.int64)
        for index, core in enumerate(cores):
            self.worker_of_cpu[[*core.cpus]] = index
        function = ctypes.CDLL(None).sched_getcpu
        self.current_cpu_address = ctypes.cast(function, ctypes.c_void_p).value or 0
        """The address of the C function that tells a thread where it is running."""

    @classmethod
    def of(cls, devices: Sequence[Device], cores: Sequence[Core]) -> "Binding | None":
        """None unless the CPU has a worker for each core of several nodes. A smaller runtime may
        share the machine with others, which would all crowd onto the first node."""
        cpu = devices[0]
        fills_machine = cpu.kind == "cpu" and cpu.workers == len(cores)
        return cls(cpu, cores) if fills_machine and cores[0].node != cores[-1].node else None

    def bind(self, worker: Worker) -> None:
        """Keep the calling thread on the worker's node."""
        if worker.device is self.device:
            cores = [self._cores[index] for index in self.neighbours[worker.index]]
            with suppress(OSError):  # The process has lost that node since it began.
                os.sched_setaffinity(0, {cpu for core in cores for cpu in core.cpus})
