"""A program means on worker processes what it means on one machine."""

import contextlib
import itertools
import threading
import time

import numba
import numpy as np
import pytest

import startile
from clusters import moved, until
from harness import copy, explode, fill, increment, look
from programs import program
from startile.runtime.cluster import batch, checkpoints
from startile.runtime.scheduler.policies import BY_NAME

CLUSTER = {"workers": 2, "threads": 2}


@pytest.mark.parametrize(("seed", "policy"), [*enumerate(BY_NAME, 400), (407, "dmdas")])
def test_random_programs(cluster, seed, policy, monkeypatch):
    if seed % 4 < 2:  # Checkpoint all the time, to the client or to a second worker.
        monkeypatch.setattr(checkpoints, "_DEPTH", 4)
        monkeypatch.setattr(checkpoints, "_CLIENT_BYTES", 64)
        monkeypatch.setattr(batch, "_INLINE_BYTES", 32)
    with program(seed, tight=seed % 3 == 0, policy=policy, cluster=cluster.client) as made:
        made.run(70)
        graph = made.run_captured(12, runs=2)
    assert graph.why_not_compiled


def test_a_chain_stays_on_one_worker_and_goes_in_few_dask_tasks(rt):
    x = rt.zeros(4)
    for _ in range(3000):
        rt.submit(increment, x)
    assert x.read().tolist() == [3000] * 4
    assert len({task.worker.split("/")[0] for task in rt.trace.tasks}) == 1
    assert next(rt._engine.placement.builder._count) < 300


def test_every_thread_of_every_worker_runs_at_once(rt, tmp_path):
    @startile.codelet(("w",), cost=lambda *_: 1.0)
    def meet(x, *, name):
        (tmp_path / name).touch()
        until(lambda: len([*tmp_path.iterdir()]) == 4, seconds=20)

    for name in "abcd":
        rt.submit(meet, rt.empty(1), args={"name": name})
    rt.wait()
    assert len({task.worker for task in rt.trace.tasks}) == 4


def test_a_slow_worker_gets_less(cluster):
    @startile.codelet(("w",))
    def nap(x, *, slow):
        import os

        time.sleep(0.04 if os.getpid() == slow else 0.008)

    with cluster.runtime() as rt:
        for _ in range(200):
            rt.submit(nap, rt.empty(1), args={"slow": cluster.processes.workers[0].pid})
    last = rt.trace.tasks[-1]
    counts = {name: summary.tasks for name, summary in rt.trace.summary(by="worker").items()}
    assert counts["worker1/cpu:0"] > 2 * counts["worker0/cpu:0"]
    predicted = {candidate.node: candidate.duration for candidate in last.candidates}
    assert set(predicted) == {"worker0", "worker1"}
    paces = [device.ws.paces[0] for device in rt.devices]
    assert paces[0] > 1.5 * paces[1]


def test_placement_avoids_a_slow_link(cluster):
    nap = startile.codelet(("r",), name="nap", cost=lambda *_: 0.02)(lambda x: time.sleep(0.02))

    def nodes_used(link):
        with cluster.runtime() as rt:
            rt.submit(increment, x := rt.zeros(1 << 17)).wait()
            first, second = (device.ws for device in rt.devices)
            assert second.links[first].latency_seconds > 0  # It was measured.
            first.links[second] = second.links[first] = link
            for _ in range(20):
                rt.submit(nap, x)
        return len({task.worker.split("/")[0] for task in rt.trace.tasks})

    assert nodes_used(startile.Link(1e-4, 1e9)) == 2
    assert nodes_used(startile.Link(1e-4, 1e4)) == 1


def test_any_codelet_travels(rt):
    class Settings:
        factor = 3

    table = np.arange(100_000.0)  # Too large to go inside a Dask task.

    @startile.codelet(("rw",))
    def closure(x, *, settings, more):
        x[...] = x * settings.factor + table[-1] + more.sum()

    @startile.codelet(("rw",))
    @numba.njit(nogil=True)
    def compiled(x):
        for i in range(len(x)):
            x[i] += i

    x = rt.register(np.ones(3))
    rt.submit(closure, x, args={"settings": Settings(), "more": np.ones(100_000)})
    rt.submit(compiled, x)
    assert x.read().tolist() == [200_002, 200_003, 200_004]
    table[-1] = 0  # A change between waits has its effect.
    rt.submit(closure, x[:1], args={"settings": Settings(), "more": np.ones(1)})
    assert x[0].read() == 600_007


@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.arange(12, dtype=">i4").reshape(3, 4).T,
        np.broadcast_to(np.arange(3, dtype=np.complex128), (4, 3)),
        np.array(["a", "bcd"]),
        np.array([(1, 2.0)], "i1,f8"),
        np.arange(3).astype("datetime64[s]"),
        np.zeros((0, 3), bool),
    ],
    ids=lambda array: str(array.dtype),
)
def test_arrays_of_any_dtype_and_strides_travel(cluster, shared_rt, array):
    result = shared_rt.empty(array.shape, array.dtype)
    shared_rt.submit(copy, shared_rt.register(array), result)
    np.testing.assert_array_equal(result.read(), array, strict=True)


@pytest.fixture(scope="module")
def shared_rt(cluster):
    with contextlib.closing(cluster.runtime()) as runtime:
        yield runtime


def test_what_cannot_travel_is_refused_at_submission(shared_rt):
    rt, lock = shared_rt, threading.Lock()
    locked = startile.codelet(("rw",), name="locked")(lambda x: lock.locked() and None)
    with pytest.raises(TypeError, match=r"locked cannot be sent to a cluster.*lock"):
        rt.submit(locked, rt.zeros(1))
    with pytest.raises(TypeError, match="Python objects"):
        rt.register(np.array([{}]))


def test_a_codelet_that_the_worker_cannot_import_fails_with_advice(
    shared_rt, tmp_path, monkeypatch
):
    (tmp_path / "only_here.py").write_text("def work(x): pass")
    monkeypatch.syspath_prepend(tmp_path)
    work = startile.codelet(("w",))(__import__("only_here").work)
    with pytest.raises(startile.TaskError, match=r"only_here.*install there"):
        shared_rt.submit(work, shared_rt.empty(1)).wait()
    with pytest.raises(startile.TaskError):
        shared_rt.wait()


def test_a_failure_comes_back_as_itself_once_and_spares_the_array(rt, tmp_path):
    class Peculiar(Exception):
        pass

    @startile.codelet(("w",))
    def fail(x):
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        x[...] = 9
        raise Peculiar("no")

    array = np.ones(4)
    handle = rt.register(array)
    task = rt.submit(fail, handle[:2])
    rt.submit(increment, handle[2:])
    with pytest.raises(startile.TaskError, match="raised Peculiar: no") as caught:
        task.wait()
    assert type(caught.value.__cause__) is Peculiar
    assert ", in fail" in caught.value.__cause__.__notes__[0]
    with pytest.raises(startile.TaskError):
        rt.wait()
    assert (array.tolist(), (tmp_path / "runs").read_text()) == ([1, 1, 2, 2], "x")


def test_an_exception_that_cannot_travel_is_described(rt):
    @startile.codelet(("w",))
    def fail(x):
        raise ValueError("held", threading.Lock())

    with pytest.raises(startile.TaskError, match=r"ValueError.*held"):
        rt.submit(fail, rt.empty(1)).wait()


def test_the_array_is_the_users_again_after_a_wait(rt):
    array, total = np.ones(100_000), rt.zeros(100_000)
    handle = rt.register(array)
    for value in (2, 3):
        rt.submit(copy, handle, total)
        rt.wait()
        assert total[0].read() == value - 1
        array[...] = value
    rt.submit(increment, handle)
    again = rt.register(array[:5])  # It reads what was written through the first.
    rt.submit(copy, again, total[:5])
    assert total[:5].read().tolist() == [4] * 5


def test_a_change_to_an_array_is_seen_once_its_tasks_are_done(shared_rt):
    rt, base = shared_rt, np.ones(100_000)
    result, handle = rt.empty((2, 100_000)), rt.register(np.broadcast_to(base, (2, 100_000)))
    rt.trace.clear()
    for value in (1, 1, 5):
        base[...] = value
        rt.submit(copy, handle, result, group="here")
        assert result[1, 7].read() == value
    assert moved(rt.trace, "host") == 2 * base.nbytes
    handle = rt.register(array := np.zeros(3))
    for value in (7, 2):
        array[...] = value
        rt.submit(increment, handle)
        handle.wait()
        assert array[0] == value + 1


def test_globals_are_copied_again_after_a_wait_for_a_task_that_has_ended(shared_rt):
    setting, x = [0], shared_rt.zeros(2)
    store = startile.codelet(("w",), name="store")(lambda x: x.fill(setting[0]))
    for setting[0] in range(2):
        task = shared_rt.submit(store, x[setting[0]])
        until(lambda: task.done)  # noqa: B023
        task.wait()
    assert x.read().tolist() == [0, 1]


def test_an_allocation_that_fails_on_a_worker_fails_one_task(rt):
    small = rt.zeros(1)
    rt.submit(increment, rt.zeros(1 << 55), group=1)
    rt.submit(increment, small, group=1)
    with pytest.raises(startile.TaskError, match=r"task 0 .*MemoryError"):
        rt.wait()
    assert small.read() == 1


def test_the_cholesky_example_runs_by_name_and_in_fortran_order(rt):
    import cholesky

    original = cholesky.positive_definite(96)
    cholesky.cholesky(rt.register(matrix := original.copy("F")), 48)
    rt.wait()
    np.testing.assert_allclose(np.tril(matrix), np.linalg.cholesky(original), atol=1e-9)


def test_what_a_worker_has_is_not_sent_again_and_a_cache_sends_only_its_new_rows(rt):
    cache = rt.register(np.ones((64, 8192)))
    for rows in range(1, 65, 9):
        rt.submit(look, cache[:rows], group="decode").wait()
    assert moved(rt.trace, "host") <= 2 * 64 * 8192 * 8


def test_many_small_versions_are_stored_again_as_one(rt):
    x = rt.empty(100)
    for i in range(100):
        rt.submit(fill, x[i], args={"value": i})
    rt.wait()
    rt.submit(look, x).wait()
    replica_map = rt._engine.placement.replica_maps.of[x._view.root]
    assert len(replica_map.pieces(replica_map.whole)) == 1
    assert x.read().tolist() == list(range(100))


def test_cancel_reaches_tasks_that_have_been_sent(rt, tmp_path):
    @startile.codelet(("rw",), cost=lambda *_: 1e-6)
    def slow(x):
        (tmp_path / "begun").touch()
        time.sleep(0.4)

    x = rt.zeros(1)
    tasks = [rt.submit(slow, x) for _ in range(100)]
    until((tmp_path / "begun").exists)
    assert "task 0 (slow) has been sent to worker" in rt.status()
    rt.cancel()
    assert all(task.done for task in tasks)
    assert 1 <= rt.trace.tasks_run <= 5
    with pytest.raises(startile.TaskError, match="cancelled"):
        x.read()
    x.write(1)
    rt.submit(increment, x)
    assert x.read() == 2


def test_the_trace_has_aligned_clocks_and_transfers_and_is_stored_whole(cluster, tmp_path):
    with cluster.runtime(policy="random") as rt:
        x = rt.register(np.zeros(200_000))
        for _ in range(12):
            rt.submit(increment, x)
        rt.submit(explode, rt.zeros(1))
        with pytest.raises(startile.TaskError):
            rt.wait()
    tasks = rt.trace.tasks[:12]
    for before, after in itertools.pairwise(tasks):
        assert before.submitted < before.start <= before.end < after.start
    nodes = [task.worker.split("/")[0] for task in tasks]
    hops = [(a, b) for a, b in zip(["host", *nodes], [*nodes, "host"], strict=True) if a != b]
    transfers = sorted(rt.trace.transfers, key=lambda transfer: transfer.start)
    assert len(hops) > 3
    assert [(t.source, t.destination, t.bytes) for t in transfers] == [
        (*h, 1_600_000) for h in hops
    ]
    takers = [
        next(run).id for _, run in itertools.groupby(tasks, lambda task: task.worker.split("/")[0])
    ]
    assert [transfer.task for transfer in transfers[:-1]] == takers
    assert all(transfer.predicted > 0 for transfer in transfers)
    rt.trace.save(tmp_path / "run.json")
    loaded = startile.Trace.load(tmp_path / "run.json")
    assert (loaded.tasks, loaded.transfers) == (rt.trace.tasks, rt.trace.transfers)
    assert loaded.simulate("dmdas").summary().tasks == 13


def test_the_trace_has_what_a_worker_held_and_how_long_it_compiled(rt):
    def compile_slowly(dtypes, cache):
        time.sleep(0.05)
        return lambda x: x.fill(1)

    slow = startile.Codelet("slow", ("w",))
    slow.implementation("cpu", compiles=True)(compile_slowly)
    rt.run(slow, rt.empty(32 << 20, np.uint8))
    (task,) = rt.trace.tasks
    assert task.compile_seconds >= 0.05
    assert 32 << 20 <= task.held_bytes < 48 << 20
    assert rt.trace.peak_bytes == {task.worker.split("/")[0]: task.held_bytes}


def test_a_worker_whose_clock_differs_is_aligned(cluster):
    def shift(seconds):
        from time import perf_counter

        from startile.runtime.cluster import agent
        from startile.runtime.engines import execution

        agent.perf_counter = execution.perf_counter = lambda: perf_counter() + seconds

    cluster.client.run(shift, 5000.0)
    try:
        with cluster.runtime() as rt:
            rt.submit(increment, x := rt.zeros(1))
            x.read()
    finally:
        cluster.client.run(shift, 0.0)
    (task,), (read,) = rt.trace.tasks, rt.trace.acquires
    assert task.submitted < task.start < read.start
