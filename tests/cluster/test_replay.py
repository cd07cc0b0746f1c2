"""Captured graphs that run on the workers, with no message to the client for each run."""

import gc
import random
import threading

import conjugate_gradient
import numpy as np
import pytest

import startile
from clusters import losses, moved, until
from harness import increment
from programs import program
from startile.runtime.cluster.replay import partition, replayer

CLUSTER = {"workers": 3}
pytestmark = pytest.mark.filterwarnings("error::startile.StartileWarning")


@pytest.fixture
def scattered(monkeypatch):
    """Units go to workers at random, however little that pays, so that many messages are needed."""

    def at_random(flow, seconds, groups, able, held):
        return partition._schedule(flow, seconds, [*map(random.Random(len(able)).choice, able)])

    monkeypatch.setattr(replayer, "partition", at_random)


@pytest.mark.parametrize("seed", [500, 505])
def test_random_programs(cluster, scattered, seed):
    with program(seed, cluster=cluster.client) as made:
        made.run(10)
        made.run_captured(25, runs=2)
    assert made.failures or any(task.is_replayed for task in made.rt.trace.tasks)


def test_a_solver_converges_in_the_executor_as_it_does_on_one_machine(rt, scattered, tmp_path):
    b = np.random.default_rng(0).standard_normal((40, 40))
    graph, x, done = conjugate_gradient.capture(rt, b, strips=2, tolerance=1e-8)
    iterations = graph.run(times=1000, until=done)
    assert conjugate_gradient.residual(x.read(), b) < 2e-8
    assert (graph.compiled, rt.trace.tasks_run) == (True, iterations * len(graph))
    assert 100 < iterations < 200
    assert len({task.worker for task in rt.trace.tasks}) > 1
    assert next(rt._engine.placement.builder._count) < 40  # The batches of a few rounds.
    assert "the graph's partition" in str(rt.trace.explain(9))
    rt.trace.save(tmp_path / "run.json")
    assert startile.Trace.load(tmp_path / "run.json").summary().tasks == rt.trace.tasks_run


def sweep(rt, u, v, nap, seconds):
    @startile.codelet(("r", "w"), cost=lambda *_: seconds)
    def blend(around, inside):
        threading.Event().wait(nap)
        inside[...] = (3 * around[:-2] + 5 * around[1:-1] + 7 * around[2:] + 1) % 1_000_003

    for source, target in ((u, v), (v, u)):
        for row in range(0, u.shape[0] - 2, 10):
            rt.submit(blend, source[row : row + 12], target[row + 1 : row + 11])


def swept(array, times):
    u, v = array.copy(), array.copy()
    for _ in range(2 * times):
        v[1:-1] = (3 * u[:-2] + 5 * u[1:-1] + 7 * u[2:] + 1) % 1_000_003
        u, v = v, u
    return u


def stencil(rt, nap, seconds=0.01):
    array = np.arange(62 * 500).reshape(62, 500)
    u, v = rt.register(array.copy()), rt.register(array.copy())
    with rt.capture() as graph:
        sweep(rt, u, v, nap, seconds)
    return graph, u, array


def test_only_halos_move_and_the_graph_is_sent_once(rt):
    graph, u, array = stencil(rt, nap=0.006)
    graph.run(times=2)
    rt.trace.clear()
    for _ in range(3):
        graph.run(times=4)
    row_bytes, cuts = array[0].nbytes, 2
    assert moved(rt.trace, "host") == moved(rt.trace, destination="host") == 0
    assert 0 < moved(rt.trace) <= (2 * 12 + 3) * 2 * cuts * row_bytes
    assert sorted(x.tasks for x in rt.trace.summary(by="worker").values()) == [48] * 3
    assert graph.why_not_compiled == "blend is not a Numba function"
    np.testing.assert_array_equal(u.read(), swept(array, 14))
    rt.wait()
    u[20:30].write(0)
    expected = u.read()
    graph.run()
    np.testing.assert_array_equal(u.read()[2:-2], swept(expected, 1)[2:-2])


def test_tasks_too_short_to_share_stay_on_one_worker(rt):
    graph, u, array = stencil(rt, nap=0.0, seconds=1e-7)
    graph.run()
    assert len({task.worker for task in rt.trace.tasks}) == 1
    np.testing.assert_array_equal(u.read(), swept(array, 1))


def test_groups_and_pins_hold(rt):
    x = rt.zeros(6)
    with rt.capture() as graph:
        for n in range(6):
            rt.submit(increment, x[n], **{"on": "worker2"} if n < 2 else {"group": "together"})
    graph.run()
    workers = [task.worker for task in rt.trace.tasks if task.is_replayed]
    assert workers[:2] == ["worker2/cpu:0"] * 2
    assert len({*workers[2:]}) == 1


@pytest.mark.parametrize("seed", range(2))
def test_workers_that_die_at_random_change_no_result(cluster, seed, monkeypatch):
    monkeypatch.setattr(replayer, "_ROUND_SECONDS", 0.15)
    draw, runs = random.Random(seed), 0
    with cluster.runtime() as rt:
        graph, u, array = stencil(rt, nap=0.003)
        for _ in range(2):
            killer = threading.Timer(draw.uniform(0.05, 0.4), cluster.signal, [draw.randrange(3)])
            killer.start()
            runs += graph.run(times=40)
            killer.join()
            cluster.restore()
        np.testing.assert_array_equal(u.read(), swept(array, runs))
    assert len(losses(rt)) == 2
    assert any("start again together" in record.cause for record in rt.trace.recoveries)


def test_a_task_that_kills_its_workers_is_found(cluster):
    @startile.codelet(("rw",))
    def die(x):
        import os

        os._exit(1)

    with cluster.runtime() as rt:
        with rt.capture() as graph:
            rt.submit(die, rt.zeros(1))
        with (
            pytest.warns(startile.StartileWarning, match="workers were lost in 3 attempts"),
            pytest.raises(startile.TaskError, match="3 workers were lost"),
        ):
            graph.run()
    cluster.restore()


def test_an_error_that_cannot_be_unpickled_is_still_the_tasks(rt):
    @startile.codelet(("rw",))
    def count(x):
        if x[0] == 2:
            raise ValueError("diverged", threading.Lock())
        x += 1

    total = rt.zeros(1)
    with rt.capture() as graph:
        rt.submit(count, total)
    with pytest.raises(startile.TaskError, match="diverged"):
        graph.run(times=5)


def test_workers_let_go_of_a_graph_that_is_dropped(cluster, rt):
    def kept_bytes():
        from startile.runtime.cluster.agent import _agents

        return sum(agent.residents.nbytes for agent in _agents.values())

    with rt.capture() as graph:
        rt.submit(increment, rt.register(np.zeros(1 << 16)))
    graph.run()
    assert sum(cluster.client.run(kept_bytes).values()) == 1 << 19
    del graph
    rt.trace.clear()
    gc.collect()
    until(lambda: not any(cluster.client.run(kept_bytes).values()))


def test_a_result_does_not_wait_for_a_slow_task_behind_it(rt, tmp_path):
    @startile.codelet(("rw",), returns=True)
    def first(x):
        return float(x[0])

    @startile.codelet(("rw",))
    def wait_for_file(x):
        while not (tmp_path / "go").exists():
            threading.Event().wait(0.01)

    task = rt.submit(first, x := rt.zeros(1))
    rt.submit(wait_for_file, x)
    try:
        assert task.result(timeout=20) == 0
    finally:
        (tmp_path / "go").touch()
