"""Codelets that many tests use, a way to run a program in a new process, and `Rig`."""

import heapq
import itertools
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np

import startile
from startile.runtime.core import Core
from startile.runtime.data.budget import Budget
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.devices import Device
from startile.runtime.job import TaskJob
from startile.runtime.models import Models
from startile.runtime.signature import Signatures
from startile.runtime.trace import Trace

ROOT = Path(__file__).parent.parent


@startile.codelet(modes=("w",))
def fill(x, *, value):
    x[...] = value


@startile.codelet(modes=("rw",))
def increment(x):
    x += 1


@startile.codelet(modes=("r", "w"))
def copy(source, destination):
    destination[...] = source


@startile.codelet(modes=("r",))
def look(x):
    pass


@startile.codelet(modes=("rw",))
def explode(x):
    raise ZeroDivisionError("boom")


class Gate:
    """A codelet that holds its worker until the gate is opened."""

    def __init__(self, mode="rw"):
        self.entered, self.opened = threading.Event(), threading.Event()

        @startile.codelet(modes=(mode,))
        def gate(x):
            self.entered.set()
            assert self.opened.wait(30)

        self.codelet = gate


def command(program, *arguments):
    return [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]


def python(program, *arguments, **environment):
    """Run a program to its end in a new process."""
    return subprocess.run(
        command(program, *arguments), env=os.environ | environment,
        capture_output=True, text=True, timeout=120,
    )  # fmt: skip


def device(kind="cpu", workers=2, **fields):
    return Device(kind, kind, f"fake {kind}", workers, 1e9, 1e9, **fields)


class Rig:
    """The core with no threads and no kernels. Time is made up: a task takes what `seconds` says
    for its implementation."""

    def __init__(self, policy, devices=None, seconds=None, budget_bytes=1 << 30, limit_bytes=None):
        devices = devices or [device()]
        self.now, self.seconds, self.peak_bytes = 0.0, seconds or {}, 0
        self.trace = Trace.observing(devices, policy, 10_000, epoch=0.0)
        models = Models(None)
        self.budget = Budget(budget_bytes, limit_bytes, sum(d.workers for d in devices))
        self.core = Core(devices, policy, models, self.budget, 4096, self.trace._add)
        self._signatures = Signatures(devices, models)
        self._ids, self._running = itertools.count(), []

    def data(self, nbytes=1, owned=False):
        array = None if owned else np.empty(nbytes, np.uint8)
        root = Root(next(self._ids), (nbytes,), np.dtype(np.uint8), array)
        return View(root, Layout.whole(root.shape), array)

    def submit(self, codelet, *views, priority=0, group=None, on=None):
        signature = self._signatures.get(codelet, [view.spec for view in views], None, on)
        job = TaskJob(
            next(self._ids), views, signature.modes, None, self.now,
            signature, None, priority, group, None,
        )  # fmt: skip
        self.core.submit(job)
        return job

    def run(self):
        """Run what has been submitted, and return its records in order of starting."""
        self.trace.clear()
        while True:
            for job in self.core.dispatch(self.now):
                job.start = self.now
                job.end = self.now + self.seconds.get(job.option.implementation.name, 1.0)
                heapq.heappush(self._running, (job.end, job.id, job))
            self.peak_bytes = max(self.peak_bytes, self.budget.reserved_bytes)
            if not self._running:
                break
            self.now, _, job = heapq.heappop(self._running)
            self.core.finish(job, None)
        assert not self.core.graph.unfinished
        assert not self.core._groups
        assert len(self.core.view.idle) == sum(map(len, self.core.view.workers.values()))
        return sorted(self.trace.tasks, key=lambda task: (task.start, task.id))
