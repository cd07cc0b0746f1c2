"""Tasks as futures, pins and repeated runs, on every engine."""

import asyncio
import contextlib
import logging
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import startile
from clusters import Cluster
from harness import explode, increment

pytestmark = pytest.mark.filterwarnings("ignore:.*declares no cost")


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Cluster(workers=2, threads=2)) as made:
        yield made


@pytest.fixture(params=["threads", "virtual", "limit", "cluster"])
def rt(request):
    if request.param == "cluster":
        settings = {"cluster": request.getfixturevalue("cluster").client}
    else:
        settings = {"virtual": {"clock": "virtual"}, "limit": {"memory_limit": "1MiB"}}
        settings = {"cpu": 2, **settings.get(request.param, {})}
    with startile.Runtime(home=False, **settings) as runtime:
        yield runtime


@startile.codelet(("r",), returns=True)
def describe(x):
    return {"sum": float(x.sum()), "parts": (x[:1], x)}


def test_a_result_is_kept_apart_from_later_writes(rt):
    first = rt.submit(describe, x := rt.register(np.ones(3)))
    second = rt.submit(increment, x)
    assert second.result() is None
    rt.wait()
    assert first.result()["sum"] == 3
    assert [part.tolist() for part in first.result()["parts"]] == [[1], [1, 1, 1]]


def test_a_timeout_cancels_nothing_and_leaves_nothing_behind(rt):
    with (x := rt.zeros(2)).acquire("rw"), ThreadPoolExecutor(1) as other_thread:
        task = rt.submit(describe, x)
        for timeout in (0, 0, 0.02):
            with pytest.raises(TimeoutError, match=rf"\(describe\) has not ended in {timeout} s"):
                other_thread.submit(task.result, timeout).result()
        assert len(rt.status().splitlines()) == 2
    assert task.result(timeout=30)["sum"] == 0
    with pytest.raises(startile.ArgumentError, match="timeout must be finite"):
        task.wait(-1)


def test_callbacks_may_submit_and_close_waits_for_them(rt, caplog):
    array, seen = np.zeros(1), []
    x = rt.register(array)

    def again(task):
        seen.append(task.done)
        if len(seen) < 4:
            rt.submit(increment, x).add_done_callback(again)

    with x.acquire("rw"), caplog.at_level(logging.ERROR):
        first = rt.submit(increment, x)
        first.add_done_callback(lambda _: 1 / 0)
        first.add_done_callback(again)
    rt.close()
    assert (array[0], seen) == (4, [True] * 4)
    assert "ZeroDivisionError" in caplog.text
    first.add_done_callback(seen.append)
    assert seen[-1] is first


def test_a_callback_hears_of_a_cancelled_task(rt):
    heard = queue.SimpleQueue()
    with (x := rt.zeros(1)).acquire("rw"):
        rt.submit(increment, x).add_done_callback(heard.put)
        rt._engine.cancel()
    with pytest.raises(startile.TaskError, match="cancelled"):
        x.wait()
    with pytest.raises(startile.TaskError, match="cancelled"):
        heard.get(timeout=30).result()


def test_a_callback_hears_that_the_runtime_has_broken():
    class Broken:
        def push(self, task, view):
            raise OSError("no")

        pop = push

    rt, heard = startile.Runtime(policy=Broken(), home=False), queue.SimpleQueue()
    with (x := rt.zeros(1)).acquire("rw"):
        rt.submit(increment, x).add_done_callback(heard.put)
    with pytest.raises(startile.StateError, match="broke"):
        heard.get(timeout=30).result()
    rt.close()


def test_await(rt):
    async def main():
        tasks = [rt.submit(describe, rt.register(np.full(2, n))) for n in range(3)]
        with pytest.raises(startile.TaskError, match="raised"):
            await rt.submit(explode, rt.zeros(1))
        return [found["sum"] for found in await asyncio.gather(*tasks)]

    assert asyncio.run(main()) == [0, 2, 4]


def test_a_cancelled_await_leaves_the_task_alone():
    async def main():
        with (x := rt.zeros(1)).acquire("rw"):
            task = rt.submit(describe, x)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(task, 0.01)
        return await task

    with startile.Runtime(home=False) as rt:
        assert asyncio.run(main())["sum"] == 0


@startile.codelet((), cost=lambda *_: 0.01)
def append(*, path, letter):
    threading.Event().wait(0.03 * (letter == "a"))
    with open(path, "a") as file:
        file.write(letter)


@pytest.mark.parametrize("is_captured", [False, True])
def test_after_orders_tasks_that_share_no_data(rt, tmp_path, is_captured):
    path, earlier = str(tmp_path / "order"), []
    with rt.capture() if is_captured else contextlib.nullcontext() as graph:
        for letter in "abc":
            earlier = [rt.submit(append, args={"path": path, "letter": letter}, after=earlier)]
    graph.run(times=2) if is_captured else rt.wait()
    assert (tmp_path / "order").read_text() == "abc" * (1 + is_captured)
    assert rt.trace.tasks[2].dependencies == (1,)
    first, second, *_ = rt.trace.simulate().tasks
    assert second.start >= first.end


def test_a_task_fails_with_one_that_it_follows(rt):
    failed = rt.submit(explode, rt.zeros(1))
    for _ in range(2):  # Before the failure has happened, and after.
        with pytest.raises(startile.TaskError, match=r"did not run: task 0 \(explode\) raised"):
            rt.submit(increment, rt.zeros(1), after=[failed]).wait()


def test_bad_arguments(rt):
    task, x = rt.submit(increment, rt.zeros(1)), rt.zeros(2)
    with pytest.raises(startile.ArgumentTypeError, match="after must be a list of tasks"):
        rt.submit(increment, x, after=task)
    with pytest.raises(startile.ArgumentTypeError, match="callback must be a function"):
        task.add_done_callback(3)
    with pytest.raises(startile.ArgumentError, match=r"nothing can run.*on='cpu:9'"):
        rt.submit(increment, x, on="cpu:9")
    with rt.capture() as graph:
        with pytest.raises(startile.ArgumentError, match="other side of a capture"):
            rt.submit(increment, x, after=[task])
        with pytest.raises(startile.UnsupportedError, match="which a captured graph would lose"):
            rt.submit(describe, x)
        rt.submit(increment, x[0])
    for message, options in [
        ("times must be at least 0", {"times": -1}),
        ("until must be a handle", {"until": True}),
        ("must hold one", {"until": x}),
        ("no task of the graph writes", {"until": x[1]}),
    ]:
        with pytest.raises(startile.StartileError, match=message):
            graph.run(**options)
    assert (graph.run(times=0), x.read().tolist()) == (0, [0, 0])


def test_a_value_that_cannot_travel_fails_its_task(cluster):
    lock = startile.codelet((), name="lock", returns=True)(lambda: threading.Lock())
    with cluster.runtime() as rt, pytest.raises(startile.TaskError, match="cannot be sent"):
        rt.submit(lock).result()


def test_a_pinned_task_runs_on_its_worker(rt):
    names = [f"{device.name}:{n}" for device in rt.devices for n in range(device.workers)]
    wanted = [names[-1]] * 20 + names
    for name in wanted:
        rt.submit(increment, rt.zeros(1), on=name)
    rt.wait()
    assert [task.worker for task in rt.trace.tasks] == wanted
    assert [task.worker for task in rt.trace.simulate().tasks] == wanted
    assert "pinned to that worker" in str(rt.trace.explain(0))


@pytest.mark.parametrize("policy", ["dmdas", "eager", "random"])
def test_a_node_or_a_device_may_be_named(policy):
    settings = {"machine": "examples/cluster.toml", "clock": "virtual", "home": False}
    with startile.Runtime(policy=policy, **settings) as rt:
        for name in ("node0", "node7", "node7/gpu3"):
            rt.submit(increment, rt.zeros(1), on=name)
    for task in rt.trace.tasks:
        assert task.worker.startswith(task.on + ("/" if "/" not in task.on else ":"))


def counter(compile_):
    def count(x, done, limit, fails_at):
        x += 1
        done[0] = -0.0 if x[0] < limit else 0.5
        if x[0] == fails_at:
            raise ValueError("unlucky")

    return startile.codelet(("rw", "w"))(compile_(count))


COUNTS = [counter(lambda function: function), counter(numba.njit(nogil=True))]


@pytest.mark.parametrize("codelet", COUNTS, ids=["python", "numba"])
def test_a_graph_repeats_until_its_flag_is_true(rt, codelet):
    x, done, other = rt.zeros(1), rt.empty(1), rt.zeros(1)
    with rt.capture() as graph:
        rt.submit(codelet, x, done, args={"limit": 40, "fails_at": 50})
        rt.submit(codelet, other, rt.empty(1), args={"limit": 0, "fails_at": 0})
    assert [graph.run(), graph.run(times=9, until=done), graph.run(10**12, done)] == [1, 9, 30]
    assert [graph.run(5, until=done), x.read()[0], other.read()[0]] == [1, 41, 41]
    assert [task.id for task in rt.trace.tasks] == [*range(82)]
    with pytest.raises(startile.TaskError, match=r"task 98 \(count\) raised ValueError: unlucky"):
        graph.run(times=100)
    assert (other.read()[0], len(rt.trace.tasks)) == (50, 100)
    with pytest.raises(startile.TaskError, match="unlucky"):
        x.read()


@pytest.mark.parametrize("codelet", COUNTS, ids=["python", "numba"])
def test_cancel_ends_the_repeats(rt, codelet):
    x, done = rt.zeros(1), rt.zeros(1)
    with rt.capture() as graph:
        rt.submit(codelet, x, done, args={"limit": 0, "fails_at": 0})
    graph.run(times=2)
    (timer := threading.Timer(0.2, rt.cancel)).start()
    with pytest.raises(startile.TaskError, match="cancelled"):
        graph.run(times=10**12)
    timer.join()
    with contextlib.suppress(startile.TaskError):
        rt.wait()
