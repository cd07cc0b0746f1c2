"""Clusters that grow: adaptive ones from no worker at all, and work for those that join."""

import threading

import distributed
import numpy as np
import pytest

import startile
from clusters import until
from harness import increment

QUIET = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def pool():
    settings = {"threads_per_worker": 1, "processes": False, "host": "127.0.0.1", **QUIET}
    with (
        distributed.LocalCluster(n_workers=0, protocol="tcp", silence_logs=50, **settings) as made,
        distributed.Client(made, set_as_default=False) as client,
    ):
        yield client


@startile.codelet(("rw",))
def nap(x):
    threading.Event().wait(0.02)
    x += 1


def test_work_brings_workers_from_none_and_a_backlog_brings_more(pool):
    pool.cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=20)
    with startile.Runtime(cluster=pool, home=False) as rt:
        until(lambda: not pool.nthreads())
        rt.submit(increment, x := rt.register(np.ones(4)))
        assert x.read().sum() == 8
        rows = rt.zeros((50, 1 << 10))
        for n in range(2000):
            last = rt.submit(nap, rows[n % 50])
        until(lambda: len({task.worker for task in rt.trace.tasks if task.codelet == "nap"}) == 2)
        assert not last.done
        rt.cancel()
    assert not pool.run_on_scheduler(lambda dask_scheduler: [*dask_scheduler.tasks])


def test_a_replayed_graph_takes_in_a_worker_that_joins(pool):
    pool.cluster.scale(1)
    with startile.Runtime(cluster=pool, home=False) as rt:
        rows = rt.zeros((2, 4))
        with rt.capture() as graph:
            for row in rows:
                rt.submit(nap, row)
        graph.run(times=2)
        pool.cluster.scale(2)
        until(lambda: len(rt.devices) == 2)
        graph.run(times=2)
        assert len({task.worker for task in rt.trace.tasks[-2:]}) == 2
        assert (rows.read() == 4).all()
