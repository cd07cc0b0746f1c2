"""Codelets that many tests use, a way to run a program in a new process, and `Rig`."""

import contextvars
import ctypes
import dataclasses
import itertools
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

import numpy as np

import startile
from startile.kernels.cache import cached
from startile.kernels.codegen import jit, target
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.devices import Device
from startile.runtime.engines.assembly import observed_core
from startile.runtime.engines.settings import Settings
from startile.runtime.engines.timeline import Timeline
from startile.runtime.graphs import frames
from startile.runtime.memory.needs import Needs
from startile.runtime.models import Models
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.signature import Signatures

ROOT = Path(__file__).parent.parent
SETTING = contextvars.ContextVar("setting", default=0)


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


def _read_setting(x):
    x[...] = SETTING.get()
    SETTING.set(-1)


read_setting = startile.codelet(modes=("w",))(_read_setting)


class Knobs:
    factor = contextvars.ContextVar("factor", default=1)


def _scale_by_knob(x):
    x *= Knobs.factor.get()


scale_by_knob = startile.codelet(modes=("rw",))(_scale_by_knob)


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


def host_with_granted_features():
    """This machine, without AMX if the system refuses the process its tiles."""
    host = target.host()
    if target.host_pairs() == target.AMX:
        return host
    return dataclasses.replace(host, features=host.features.replace("+amx-bf16", "-amx-bf16"))


def cache_kernels_in(folder):
    """Within this block, runtimes that have no home keep their CPU kernels there."""
    return mock.patch.object(jit, "cached", lambda own, *rest: cached(own or folder, *rest))


def device(kind="cpu", workers=2, **fields):
    return Device(kind, kind, f"fake {kind}", workers, 1e9, 1e9, **fields)


class Rig(Timeline):
    """The core with no threads and no kernels, and models that learn. Time is made up: a task
    takes what `takes` says for its implementation."""

    def __init__(self, policy, devices=None, seconds=None, budget_bytes=1 << 30):
        super().__init__(overhead_seconds=0.0)
        devices, models = tuple(devices or [device()]), Models(None)
        self.takes, self.peak_bytes = seconds or {}, 0
        self.core, recorder = observed_core(Settings(devices, policy, trace_limit=10_000), models)
        self.budget = self.core.budget
        self.budget.resize(budget_bytes, sum(d.workers for d in devices))
        self.trace, recorder.epoch = startile.Trace(recorder), 0.0
        self._signatures, self._ids = Signatures(devices, models), itertools.count()

    def seconds(self, job):
        if not isinstance(job, TaskJob):
            return super().seconds(job)
        self.peak_bytes = max(self.peak_bytes, self.budget.reserved_bytes)
        return self.takes.get(job.option.implementation.name, 1.0)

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
        if self.core.staging:
            job.needs = Needs.of(views, job.modes, self.core.staging.topology)
        self.core.submit(job)
        return job

    def run(self):
        """Run what has been submitted, and return its records in order of starting."""
        self.trace.clear()
        self.drive(self.core)
        assert not self.core.graph.unfinished
        assert not self.core._groups
        assert len(self.core.view.idle) == sum(map(len, self.core.view.workers.values()))
        return sorted(self.trace.tasks, key=lambda task: (task.start, task.id))


def hooked_frames(hook):
    """To put in place of `frames.kernel_frame`. The executor then calls `hook()` before each
    kernel, which fails with the status that the hook returns, if it returns one."""
    kernel_frame, kept = frames.kernel_frame, []
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)

    def hooked(*arguments):
        frame = kernel_frame(*arguments)
        kernel = prototype(frame.function)
        kept.append(prototype(lambda words: hook() or kernel(words)))
        frame.function = ctypes.cast(kept[-1], ctypes.c_void_p).value
        return frame

    return hooked
