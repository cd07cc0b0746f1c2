"""However a cluster is scaled down, to as little as one worker, nothing is lost."""

import contextlib
import gc
import os
import threading
import time

import dask.array as da
import distributed
import numpy as np
import pytest

import startile
from clusters import losses, persisted, stencil, until
from harness import increment
from startile.runtime.cluster import batch, checkpoints

CLUSTER = {"workers": 3}


@pytest.fixture(autouse=True)
def early_checkpoints(monkeypatch):
    monkeypatch.setattr(batch, "_INLINE_BYTES", 0)
    monkeypatch.setattr(checkpoints, "_DEPTH", 3)
    monkeypatch.setattr(checkpoints, "_LEAST_WEIGHT", 1)
    monkeypatch.setattr(checkpoints, "_CLIENT_BYTES", 0)


@pytest.fixture
def whole(cluster):
    cluster.restore()
    cluster.heals = False
    return cluster


def copies(rt):
    """For each checkpoint, the addresses that Dask has its copies at."""
    versions = [*rt._engine.submitter.checkpoints.replicated]
    futures = [[p.key.future for p in version.kept if p.key.future] for version in versions]
    return [{a for where in rt.client.who_has(f).values() for a in where} for f in futures]


def close(client, addresses):
    """All at once and with no retirement, as `scale()` does."""
    client.sync(
        client.scheduler.broadcast, msg={"op": "terminate"}, workers=addresses, on_error="ignore"
    )


WAYS = {"retired": distributed.Client.retire_workers, "closed": close}


@pytest.mark.parametrize("way", WAYS)
def test_data_of_every_kind_follows_to_the_last_worker_and_nothing_runs_again(whole, way):
    client = whole.client
    with whole.runtime() as rt:
        scattered = rt.register(persisted(whole, np.arange(6), 2, lambda index: index[0]))
        owned, chunked = rt.zeros(4), rt.register(da.zeros(4))
        for _ in range(5):
            for handle in (owned, chunked):
                rt.submit(increment, handle).wait()
        result = scattered.to_dask(2)
        leavers = sorted(copies(rt)[0])
        assert len(leavers) == 2
        WAYS[way](client, leavers)
        until(lambda: len(losses(rt)) == 2)
        assert [loss.cause for loss in losses(rt)] == ["it was retired"] * 2
        # The client now has the second copy of the one, but never that of a dask.array.
        until(lambda: len(rt._engine.submitter.checkpoints.replicated) == 1)
        for handle in (owned, chunked, scattered):
            rt.submit(increment, handle).wait()
        assert (owned.read().tolist(), chunked.read().tolist()) == ([6] * 4, [6] * 4)
        assert scattered.read().tolist() == [1, 2, 3, 4, 5, 6]
        assert result.compute(scheduler=client).tolist() == [0, 1, 2, 3, 4, 5]
        assert list(rt.trace.recoveries) == losses(rt)

        (survivor,) = client.nthreads()
        number = int(client.scheduler_info()["workers"][survivor]["name"][6])
        whole.restore()
        until(lambda: [len(places) for places in copies(rt)] == [2])
        until(lambda: len(rt.devices) == 3)
        whole.signal(number)
        assert chunked.read().tolist() == [6] * 4


@pytest.mark.parametrize("way", WAYS)
def test_results_follow_to_the_last_worker_after_their_runtime_has_closed(whole, way):
    def plugins(dask_worker):
        return [name for name in dask_worker.plugins if name.startswith("startile")]

    client = whole.client
    with whole.runtime() as rt:
        x = rt.register(persisted(whole, np.arange(6), 2, lambda index: index[0]))
        results = [x.to_dask(2), client.persist(x.to_dask(2)), client.persist(x.to_dask(2) * 1)]
        client.gather(distributed.futures_of(results))
    for number in range(2):
        WAYS[way](client, [whole.address(number)])
        until(lambda number=number: len(client.nthreads()) == 2 - number)
    assert [r.compute(scheduler=client).tolist() for r in results] == [[*range(6)]] * 3
    del results
    gc.collect()
    until(lambda: not any(client.run(plugins).values()))


@pytest.mark.parametrize("way", WAYS)
def test_in_mid_run(whole, way):
    def scale_down(number):
        leavers = [whole.address(number), whole.address((number + 1) % 3)]
        timers.append(threading.Timer(0.1, WAYS[way], [whole.client, leavers]))
        timers[0].start()

    timers = []
    with whole.runtime(policy="random") as rt:
        stencil(rt, steps=12, then=scale_down)
        timers[0].join()
        until(lambda: len(losses(rt)) == 2)


def test_a_task_is_not_blamed_for_the_workers_that_are_retired_under_it(whole, tmp_path):
    @startile.codelet(("rw",))
    def long(x):
        runs = len([*tmp_path.iterdir()])
        (tmp_path / f"{runs} {os.getpid()}").touch()
        time.sleep(60 if runs < 3 else 0)
        x += 1

    whole.heals = True
    with whole.runtime() as rt:
        rt.submit(long, x := rt.zeros(1))
        for runs in range(3):
            until(lambda runs=runs: len([*tmp_path.iterdir()]) > runs)
            pids = [worker.pid for worker in whole.processes.workers]
            number = pids.index(int(max(tmp_path.iterdir()).name.split()[1]))
            whole.client.retire_workers([whole.address(number)])
        assert x.read() == 1


def test_keys_that_are_moved_between_live_workers_are_followed(whole):
    def move_all(source, target):
        names = [*whole.client.has_what()[source]]
        whole.client.sync(whole.client.scheduler.replicate, keys=names, n=1, workers=[target])
        whole.client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.request_remove_replicas(
                source, names, stimulus_id="test"
            )
        )
        until(lambda: not whole.client.has_what()[source])

    with whole.runtime() as rt:
        rt.submit(increment, x := rt.zeros(4)).wait()
        source = whole.address(int(rt.trace.tasks[0].worker[6]))
        number = (int(rt.trace.tasks[0].worker[6]) + 1) % 3
        move_all(source, whole.address(number))
        assert x.to_dask().compute(scheduler=whole.client).tolist() == [1] * 4
        whole.signal(number)
        assert x.read().tolist() == [1] * 4


@pytest.mark.parametrize("way", ["scale", "adapt"])
def test_with_dasks_own_cluster(way):
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=3, threads_per_worker=1, processes=False, memory_limit=0,
            worker_dashboard_address="127.0.0.1:0", **loopback,
        ) as dasks,
        distributed.Client(dasks, set_as_default=False) as client,
        contextlib.closing(startile.Runtime(cluster=client, home=False, policy="random")) as rt,
    ):  # fmt: skip
        handles = [rt.zeros(4) for _ in range(6)]
        for _ in range(5):
            for handle in handles:
                rt.submit(increment, handle)
            rt.wait()
        assert len(set.union(*copies(rt))) == 3
        if way == "scale":
            dasks.scale(1)
        else:
            dasks.adapt(minimum=1, maximum=1, interval="50ms", wait_count=1)
        until(lambda: len(losses(rt)) == 2)
        assert [handle.read().tolist() for handle in handles] == [[5] * 4] * 6
