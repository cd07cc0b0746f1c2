"""Workers die, stop, run out of memory and lose their links. The values stay the same, or the error
is clear and comes in time."""

import contextlib
import os
import random
import signal
import threading

import dask.array as da
import distributed
import numpy as np
import pytest

import startile
from clusters import Cluster, hoard, losses, mix, persisted, stencil, until
from harness import copy, increment
from own_device import Card
from programs import program
from startile.runtime.cluster import batch, checkpoints

CLUSTER = {"workers": 3}
TIMEOUT = 2.0


@pytest.fixture(autouse=True)
def restored(cluster, monkeypatch):
    monkeypatch.setattr(batch, "_INLINE_BYTES", 0)  # Or small results would be safe at once.
    cluster.restore()


@pytest.mark.parametrize("seed", range(4))
def test_seeded_kills_at_any_moment(cluster, seed, monkeypatch):
    monkeypatch.setattr(checkpoints, "_DEPTH", [48, 6][seed // 2])
    monkeypatch.setattr(batch, "_INLINE_BYTES", 64 * (seed == 1))
    rng = random.Random(seed)
    policy = ["dmdas", "random", "eager", "lws"][seed]
    with program(seed + 500, policy=policy, cluster=cluster.client) as made:
        victims = rng.sample(range(3), 2)
        timers = [threading.Timer(rng.uniform(0, 1), cluster.signal, [v]) for v in victims]
        made.run(20)
        for timer in timers:
            timer.start()
        while len(losses(made.rt)) < 2:
            made.run(20)
        made.run(10)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_lost_result_is_made_again_only_from_an_unchanged_file(cluster, tmp_path, is_changed):
    np.save(tmp_path / "x.npy", np.ones(40_000))
    rt = cluster.runtime()
    x, y = rt.register(np.load(tmp_path / "x.npy", mmap_mode="r")), rt.empty(40_000)
    rt.submit(copy, x, y)
    rt.wait()
    np.load(tmp_path / "x.npy", mmap_mode="r+")[7] += is_changed
    cluster.signal(int(rt.trace.tasks[0].worker.split("/")[0].removeprefix("worker")))
    until(lambda: losses(rt))
    refused = pytest.raises(startile.ClusterError, match=r"mapped file .* has changed")
    with refused if is_changed else contextlib.nullcontext(), rt:
        assert (y.read() == 1).all()


def test_lost_results_are_made_again_and_the_trace_says_so(cluster, tmp_path):
    with cluster.runtime() as rt:
        stencil(rt, then=cluster.signal)
        until(lambda: len(rt.devices) == 3)  # Its replacement joins.
    (loss,) = losses(rt)
    redone = {id for record in rt.trace.recoveries for id in record.tasks}
    assert loss.cause == "it died, or left the cluster"
    assert redone & {40, 41, 42, 43}
    assert [task.status for task in rt.trace.tasks] == ["done"] * 80
    assert f"{loss.node}#2/cpu" in [device.name for device in rt.trace.devices]
    rt.trace.save(tmp_path / "run.json")
    assert startile.Trace.load(tmp_path / "run.json").recoveries == rt.trace.recoveries
    assert cluster.keys() == []


def test_recovery_uses_the_values_that_the_array_had(cluster):
    array = np.ones(4)
    with cluster.runtime() as rt:
        result = rt.zeros(4)
        rt.submit(mix, rt.register(array), result, args={"salt": 0})
        rt.wait()
        array[...] = 99
        cluster.signal(int(rt.trace.tasks[0].worker[6]))
        assert result.read().tolist() == [1] * 4


def test_a_stopped_worker_is_given_up_and_used_again_when_it_wakes(cluster):
    stopped = []

    def stop(number):
        stopped.append(number)
        cluster.signal(number, signal.SIGSTOP)

    with cluster.runtime(cluster_timeout=TIMEOUT) as rt:
        try:
            stencil(rt, then=stop)
        finally:
            cluster.signal(*stopped, signal.SIGCONT)
        assert losses(rt)[0].cause == "it was silent for 2 s"
        until(lambda: len(rt.devices) == 3)
    assert len(cluster.client.scheduler_info()["workers"]) == 3


def test_a_worker_that_is_out_of_memory_is_given_up(cluster):
    def fill_up(number):
        cluster.client.run(hoard, 1 << 50, workers=[cluster.address(number)])
        until(lambda: len(cluster.client.sync(cluster.client.scheduler.ncores_running)) == 2)

    with cluster.runtime(cluster_timeout=TIMEOUT) as rt:
        try:
            stencil(rt, then=fill_up)
        finally:
            cluster.client.run(hoard, 1)
    assert losses(rt)[0].cause == "it was paused for 1 s"


def test_a_cut_link_between_two_workers(cluster):
    def cut(peers, dask_worker):
        """Connections to the peers hang, as when their packets are dropped."""
        import asyncio

        pool = dask_worker.rpc

        async def connect(address, *args, **kwargs):
            while address in pool.extracted_from:
                await asyncio.sleep(0.05)
            return await type(pool).connect(pool, address, *args, **kwargs)

        pool.extracted_from, pool.connect = peers, connect

    def isolate(number):
        cluster.client.run(cut, [cluster.address(number)])

    with cluster.runtime(cluster_timeout=TIMEOUT, policy="random") as rt:
        try:
            stencil(rt, steps=6, then=isolate)
        finally:
            cluster.client.run(cut, [])
    assert "could not reach" in losses(rt)[0].cause


def test_large_checkpoints_stay_on_two_workers_and_outlive_each_in_turn(cluster, monkeypatch):
    monkeypatch.setattr(checkpoints, "_DEPTH", 3)
    monkeypatch.setattr(checkpoints, "_LEAST_WEIGHT", 1)
    with cluster.runtime() as rt:
        x = rt.zeros(200_000)
        for _ in range(5):
            rt.submit(increment, x).wait()
        assert [t for t in rt.trace.transfers if t.destination == "host"] == []
        (version,) = rt._engine.submitter.checkpoints.replicated
        for ws in [location.key.ws for location in version.kept]:
            cluster.signal(int(ws.name[6]))
            until(lambda m=ws: all(location.key.address != m.address for location in version.kept))
        assert (x.read() == 5).all()


def test_a_checkpoint_outlasts_a_pause_of_every_worker(cluster, monkeypatch):
    monkeypatch.setattr(checkpoints, "_DEPTH", 2)
    monkeypatch.setattr(checkpoints, "_LEAST_WEIGHT", 1)
    with cluster.runtime(cluster_timeout=TIMEOUT) as rt:
        x = rt.register(da.zeros(4))
        for _ in range(4):
            rt.submit(increment, x).wait()
        cluster.client.run(hoard, 1 << 50)
        try:
            until(lambda: len(losses(rt)) == 3)
        finally:
            cluster.client.run(hoard, 1)
        assert x.read().tolist() == [4] * 4


@pytest.mark.parametrize("wakes", [True, False])
def test_a_checkpoint_whose_workers_are_both_silent_is_waited_for(cluster, monkeypatch, wakes):
    monkeypatch.setattr(checkpoints, "_DEPTH", 2)
    monkeypatch.setattr(checkpoints, "_LEAST_WEIGHT", 1)
    with contextlib.closing(cluster.runtime(cluster_timeout=TIMEOUT)) as rt:
        x = rt.register(da.zeros(4))
        for _ in range(3):
            rt.submit(increment, x).wait()
        (version,) = rt._engine.submitter.checkpoints.replicated
        holders = cluster.holders([location.key.future for location in version.kept])
        waking = threading.Timer(0.3, lambda: [cluster.signal(n, signal.SIGCONT) for n in holders])
        try:
            for number in holders:
                cluster.signal(number, signal.SIGSTOP)
            until(lambda: len(losses(rt)) == 2)
            if wakes:
                waking.start()
                assert x.read().tolist() == [3] * 4
            else:
                with pytest.raises(startile.ClusterError, match="every copy of a checkpoint"):
                    x.read()
        finally:
            waking.function()


def test_a_result_is_made_again_if_its_worker_dies_before_it_is_handed_over(cluster, monkeypatch):
    with cluster.runtime() as rt:
        transport, handle = rt._engine.transport, rt.register(da.arange(4, chunks=2))

        async def die_first(workers):
            monkeypatch.undo()
            cluster.signal(int(next(iter(workers)).name[6]))
            await transport.ping(workers)

        monkeypatch.setattr(transport, "ping", die_first)
        assert handle.to_dask(2).compute(scheduler=cluster.client).tolist() == [0, 1, 2, 3]
    assert len(losses(rt)) == 1


def test_a_client_that_is_closed_first(cluster):
    client = distributed.Client(cluster.processes.address, set_as_default=False)
    rt = startile.Runtime(cluster=client, home=False)
    for _ in range(200):
        rt.submit(mix, rt.zeros(1), rt.zeros(1), args={"salt": 0})
    client.close()
    with pytest.raises(startile.ClusterError, match=r"(?i)client was closed"):
        rt.wait()
    rt.close()


def test_attention_on_sharded_arrays_gives_the_same_bits_after_a_kill(cluster):
    chunks = (1, 2, 1024, 64)
    qkv = [da.random.default_rng(i).normal(size=(1, 2, 3072, 64), chunks=chunks) for i in range(3)]
    with cluster.runtime() as rt:
        handles = [*map(rt.register, qkv)]
        expected = startile.attention(*handles, causal=True).read()
        out = startile.attention(*handles, causal=True)
        cluster.signal(int(rt.trace.tasks[0].worker[6]))
        np.testing.assert_array_equal(out.read(), expected)
    assert len(losses(rt)) == 1


def test_a_result_that_dies_with_its_worker_raises_and_can_be_exported_again(cluster):
    with cluster.runtime() as rt:
        rt.submit(increment, x := rt.zeros(4))
        result = x.to_dask()
        (holder,) = cluster.holders(distributed.futures_of(result))
        cluster.signal(holder)
        until(lambda: losses(rt))
        with pytest.raises(startile.StateError, match="lost with the worker"):
            result.compute(scheduler=cluster.client)
        assert x.to_dask().compute(scheduler=cluster.client).tolist() == [1] * 4


def test_a_scattered_chunk_that_is_lost_gives_an_error(cluster):
    scattered = persisted(cluster, np.ones(4), 4, lambda _: 0)
    with pytest.raises(startile.ClusterError, match="cannot compute it again"):  # noqa: PT012, SIM117
        with cluster.runtime() as rt:
            handle = rt.register(scattered)
            cluster.signal(0)
            handle.read()


def test_a_task_that_keeps_killing_workers_fails_alone(cluster):
    @startile.codelet(("rw",), cost=lambda *_: 1e-6)
    def deadly(x, *, kills):
        if kills:
            os._exit(1)
        x += 1

    array = np.zeros(5)
    with cluster.runtime() as rt:
        handle = rt.register(array)
        for i in range(5):
            rt.submit(deadly, handle[i], args={"kills": i == 2}, group="together")
        with pytest.raises(startile.TaskError, match=r"task 2 .*3 workers were lost"):
            rt.wait()
    assert array.tolist() == [1, 1, 0, 1, 1]


def test_no_worker_left(cluster):
    array, cluster.heals = np.zeros(3), False
    rt = cluster.runtime(cluster_timeout=1)
    rt.submit(increment, rt.register(array)).wait()
    for number in range(3):
        cluster.signal(number)
    with pytest.raises(startile.ClusterError, match=r"no worker is left.*1 s"):
        rt.register(da.ones(3))
    with pytest.raises(startile.ClusterError, match=r"no worker is left.*1 s"):
        rt.submit(increment, rt.zeros(1)).wait()
    rt.close()
    with pytest.raises(startile.ClusterError, match=r"no worker that answers for 0\.3 s"):
        cluster.runtime(cluster_timeout=0.3)


def test_unequal_workers_and_the_loss_of_the_only_capable_one(cluster):
    class OnlyOnTheFirst:
        def __reduce__(self):
            return choose, (cluster.processes.workers[0].pid,)

    def choose(pid):
        return Card() if os.getpid() == pid else startile.Device("x", "other", "x", 1, 1.0, 1.0)

    device = type("Chosen", (OnlyOnTheFirst, Card), {})()
    either = startile.codelet(("rw",), name="either")(increment.implementations[0].function)
    only = startile.Codelet("only", ("rw",))
    for codelet in (either, only):
        codelet.implementation("card", name="add")(lambda x: np.add(x.cells, 1, x.cells).fill(7))
    rt = cluster.runtime(devices=[device], cluster_timeout=1)
    assert [d.name for d in rt.devices if d.kind == "card"] == ["worker0/card"]
    rt.submit(only, x := rt.zeros(2))
    assert x.read().tolist() == [7, 7]
    cluster.heals = False
    cluster.signal(0)
    until(lambda: losses(rt))
    rt.submit(either, y := rt.zeros(2))
    assert y.read().tolist() == [1, 1]
    with pytest.raises(startile.ClusterError, match=r"no worker is left that can run task 2"):
        rt.submit(only, y).wait()
    rt.close()


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL])
def test_a_lost_scheduler(how, monkeypatch):
    monkeypatch.setattr("startile.runtime.cluster.engine._CLOSING_SECONDS", 0.5)
    array = np.zeros(3)
    with contextlib.closing(Cluster(workers=1, heals=False)) as cluster:
        rt = cluster.runtime(cluster_timeout=1)
        handle = rt.register(array)
        rt.submit(increment, handle).wait()
        os.kill(cluster.processes.scheduler.pid, how)
        with pytest.raises(startile.ClusterError, match="lost the scheduler at tcp://"):
            rt.close()
        assert rt.closed
        cluster.processes.close()
    assert array.tolist() == [0, 0, 0]


def test_mismatched_versions_are_refused_at_the_start_and_passed_over_later(cluster):
    def pretend(version):
        import platform

        platform.python_version = lambda: version

    import platform

    workers = [cluster.address(1)]
    try:
        with cluster.runtime() as rt:
            cluster.client.run(pretend, "3.9.1", workers=workers)
            with pytest.raises(startile.ClusterError, match=r"cannot be used: it has Python 3\.9"):
                cluster.runtime()
            membership = rt._engine.membership
            (ws,) = [ws for ws in membership.workers if ws.address in workers]
            with pytest.warns(startile.StartileWarning, match="will not be used") as caught:  # noqa: PT031
                cluster.client.loop.add_callback(membership.give_up, ws, "it is to join again")
                until(lambda: len(caught))
            stencil(rt, steps=2)
            assert len(rt.devices) == 2
    finally:
        cluster.client.run(pretend, platform.python_version(), workers=workers)
