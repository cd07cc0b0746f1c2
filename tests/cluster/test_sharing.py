"""On a cluster that the user brought, a silent worker is left alone, with all that it holds. The
chunks that it holds up are computed elsewhere, or give an error."""

import contextlib
import signal
import time

import dask
import dask.array as da
import distributed
import numpy as np
import pytest

import startile
from clusters import hoard, losses, persisted, until
from harness import increment

TIMEOUT = 1.5


@contextlib.contextmanager
def unharmed(cluster):
    """Worker 1 has another client's data. It is woken at the end, and must still have it."""
    with distributed.Client(cluster.processes.address, set_as_default=False) as other:
        address, pid = cluster.address(1), cluster.processes.workers[1].pid
        data = other.scatter(np.arange(5), workers=[address], hash=False)
        try:
            yield
        finally:
            cluster.signal(1, signal.SIGCONT)
        assert (cluster.address(1), cluster.processes.workers[1].pid) == (address, pid)
        assert data.result(timeout=30).tolist() == [0, 1, 2, 3, 4]


def given_up(rt):
    return [(loss.node, loss.cause) for loss in losses(rt)] == [
        ("worker1", f"it was silent for {TIMEOUT} s")
    ]


def test_a_slow_chunk_elsewhere_is_waited_for_and_computed_once(cluster, tmp_path):
    def slow():
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        time.sleep(2 * TIMEOUT)
        return np.ones(4)

    with unharmed(cluster), cluster.runtime(cluster_timeout=TIMEOUT) as rt:
        future = cluster.client.submit(slow, workers=[cluster.address(0)])
        array = da.from_delayed(future, (4,), float)
        cluster.signal(1, signal.SIGSTOP)
        assert rt.register(array).read().tolist() == [1] * 4
        assert given_up(rt)
    assert (tmp_path / "runs").read_text() == "x"


def test_chunks_that_lie_on_a_silent_worker_or_are_sent_to_it_are_computed_elsewhere(cluster):
    values = np.arange(24.0).reshape(4, 6)
    lazy = da.from_array(values, 2)
    with unharmed(cluster), cluster.runtime(cluster_timeout=TIMEOUT) as rt:
        kept = cluster.client.persist(
            lazy + lazy.sum(0), workers=[cluster.address(1)], allow_other_workers=True
        )
        handle = rt.register(kept)
        assert 1 in cluster.holders(distributed.futures_of(kept))
        cluster.signal(1, signal.SIGSTOP)
        rt.submit(increment, handle)
        np.testing.assert_array_equal(rt.register(lazy.T @ lazy).read(), values.T @ values)
        np.testing.assert_array_equal(handle.read(), values + values.sum(0) + 1)
        assert given_up(rt)
    del kept, handle
    until(lambda: cluster.keys() == [])


def test_a_chunk_that_was_sent_to_a_paused_worker_is_computed_elsewhere(cluster):
    async def set_stealing(is_on, dask_scheduler):
        stealing = dask_scheduler.extensions["stealing"]
        await (stealing.start() if is_on else stealing.stop())

    there = cluster.address(1)
    with unharmed(cluster), cluster.runtime(cluster_timeout=TIMEOUT) as rt:
        gate = distributed.Event(client=cluster.client)
        blocker = cluster.client.submit(lambda gate: gate.wait(), gate, workers=[there])
        until(lambda: cluster.client.processing()[there])
        with dask.annotate(workers=[there], allow_other_workers=True):
            array = da.arange(3)
        cluster.client.run_on_scheduler(set_stealing, False)  # Or Dask would see to it.
        array = cluster.client.persist(array, optimize_graph=False)
        until(lambda: len(cluster.client.processing()[there]) == 2)
        cluster.client.run(hoard, 1 << 50, workers=[there])
        try:
            until(lambda: len(cluster.client.sync(cluster.client.scheduler.ncores_running)) == 1)
            gate.set()
            assert rt.register(array).read().tolist() == [0, 1, 2]
            assert blocker.result()
        finally:
            cluster.client.run(hoard, 1)
            cluster.client.run_on_scheduler(set_stealing, True)
    assert "paused" in losses(rt)[0].cause


def test_chunks_that_no_other_worker_can_compute_give_an_error(cluster):
    there = cluster.address(1)
    scattered = persisted(cluster, np.ones(4), 4, lambda _: 1)
    with unharmed(cluster):
        rt = cluster.runtime(cluster_timeout=TIMEOUT)
        handle = rt.register(scattered)
        cluster.signal(1, signal.SIGSTOP)
        for workers, why in ((there, "which was given up"), ("tcp://127.0.0.1:1", "had no worker")):
            pinned = cluster.client.persist(da.full(2, len(why)), workers=[workers])
            with pytest.raises(startile.ClusterError, match=f"{why}.*allow no other worker"):
                rt.register(pinned)
        with pytest.raises(startile.ClusterError, match=f"{there}.*its data was scattered"):
            rt.register(scattered + 1)
        assert rt.register(da.ones(2)).read().tolist() == [1, 1]  # The runtime goes on.
        with pytest.raises(startile.ClusterError, match=f"{there}, which does not answer"):
            handle.read()
        rt.close()
    assert scattered.sum().compute(scheduler=cluster.client) == 4
