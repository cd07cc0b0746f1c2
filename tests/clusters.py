"""Real worker processes on loopback, for tests to share, and the means to harm them."""

import asyncio
import contextlib
import gc
import importlib
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import distributed
import numpy as np

import startile
from harness import cache_kernels_in
from startile.runtime.base.home import default_home
from startile.runtime.cluster import local, server
from startile.runtime.tasks import states
from startile.runtime.tasks.job import Job

PRELOADED = ["clusters", "dask.array", "programs", "startile.runtime.cluster.agent"]
"""Importing these takes seconds, in which a scheduler or a worker answers nobody. A test with a
short `cluster_timeout` would take it for lost."""


class ForkedProcesses(local.LocalProcesses):
    """Each is forked from a server that has done the imports, and so starts at once."""

    def _spawn(self, stdout=None):
        multiprocessing.forkserver.set_forkserver_preload(PRELOADED)
        with mock.patch.dict(os.environ, self._environment):
            multiprocessing.forkserver.ensure_running()
        return Forked(self._environment, stdout)


class Forked:
    """As much of `subprocess.Popen` as `LocalProcesses` uses."""

    def __init__(self, environment, stdout):
        context = multiprocessing.get_context("forkserver")
        (its_input, stdin), (output, its_output) = context.Pipe(False), context.Pipe(False)
        with its_input, stdin, output, its_output:
            is_piped = stdout == subprocess.PIPE
            streams = [its_input, its_output] if is_piped else [its_input]
            self._process = context.Process(target=serve, args=(environment, streams), daemon=True)
            self._process.start()
            self.stdin = os.fdopen(os.dup(stdin.fileno()), "wb")
            self.stdout = os.fdopen(os.dup(output.fileno()), "rb") if is_piped else None
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode


def serve(environment, streams):
    gc.freeze()  # Or the first collection would copy all that is shared with the server.
    os.setsid()
    states.validate(Job)
    os.environ.update(environment)
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
    with open(0) as sys.stdin, cache_kernels_in(default_home() / "kernels"):
        server.main()


class Cluster:
    """Like a user's own, with a nanny: a worker that dies is started again, if `heals`."""

    def __init__(self, workers=2, threads=1, limit_bytes=None, heals=True):
        self.size, self.heals = workers, heals
        self.processes = ForkedProcesses(workers, threads, limit_bytes, None, None, protocol="tcp")
        self.client = distributed.Client(self.processes.address, set_as_default=False)
        self._closed = threading.Event()
        self._nanny = threading.Thread(target=self._look_after, daemon=True)
        self._nanny.start()
        self.client.wait_for_workers(workers, timeout=60)

    def runtime(self, **settings):
        return startile.Runtime(cluster=self.client, **{"home": False} | settings)

    def signal(self, number, which=signal.SIGKILL):
        os.kill(self.processes.workers[number].pid, which)

    def address(self, number):
        workers = self.client.scheduler_info()["workers"]
        return next(a for a, info in workers.items() if info["name"] == f"worker{number}")

    def holders(self, futures):
        """The numbers of the workers that have any of them."""
        workers = self.client.scheduler_info()["workers"]
        where = self.client.who_has(futures).values()
        return {
            int(workers[a]["name"][6]) for addresses in where for a in addresses if a in workers
        }

    def keys(self):
        return self.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))

    def restore(self):
        """Wait until all its workers are there again."""
        self.heals = True

        def all_there():
            pids = {worker.pid for worker in self.processes.workers if worker.poll() is None}
            answers = self.client.run(os.getpid, on_error="ignore")
            return len(pids) == self.size and pids == set(answers.values())

        until(all_there)

    def close(self):
        self._closed.set()
        self._nanny.join()
        with contextlib.suppress(OSError):
            self.client.close(timeout=2)
        self.processes.close()

    def _look_after(self):
        while not self._closed.wait(0.05):
            if self.heals:
                self.processes.replace_the_dead()


@startile.codelet(("r", "rw"), cost=lambda *_: 2e-3)
def mix(source, target, *, salt):
    """The order of any two of these shows, and so does running one twice in place."""
    time.sleep(0.002)
    target[...] = (31 * target + source + salt) % 1_000_003


def stencil(rt, steps=20, size=8, then=None):
    """Calls `then` in mid-run with the number of a worker that is in use, and checks the values."""
    array = np.arange(4 * size).reshape(4, size)
    expected, rows = array.copy(), rt.register(array).partition((1, -1))[:, 0]
    for step in range(steps):
        for i in range(4):
            rt.submit(mix, rows[i - 1], rows[i], args={"salt": step})
            expected[i] = (31 * expected[i] + expected[i - 1] + step) % 1_000_003
        if step == steps // 2 and then is not None:
            rows[3].wait()
            then(int(rt.trace.tasks[-1].worker.split("/")[0].removeprefix("worker")[0]))
    rt.wait()
    np.testing.assert_array_equal(array, expected)


def hoard(nbytes, dask_worker):
    """Make a worker believe that it uses so much memory."""
    dask_worker.monitor.get_process_memory = lambda: nbytes


async def import_dask_array():
    """For a process that is not forked. On a thread, so that it goes on answering."""
    await asyncio.to_thread(importlib.import_module, "dask.array")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def persisted(cluster, array, chunks, place):
    """A dask.array whose chunk at each index is scattered to the worker `place(index)`."""
    import dask.array

    lazy = dask.array.from_array(array, chunks, name=False)
    addresses = [cluster.address(number) for number in range(cluster.size)]
    graph = {}
    for index, key in zip(
        np.ndindex(lazy.numblocks), dask.array.core.slices_from_chunks(lazy.chunks), strict=True
    ):
        name, workers = (lazy.name, *index), [addresses[place(index)]]
        graph |= cluster.client.scatter({name: array[key].copy()}, workers=workers)
    return dask.array.Array(graph, lazy.name, lazy.chunks, array.dtype)


def losses(rt):
    return [record for record in rt.trace.recoveries if record.action == "lost"]


def moved(trace, source=None, destination=None):
    """Bytes, between the nodes whose names start so."""
    return sum(
        t.bytes
        for t in trace.transfers
        if t.source.startswith(source or "") and t.destination.startswith(destination or "")
    )
