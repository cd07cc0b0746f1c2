"""Captured graphs. `test_programs.py` checks their values on random programs."""

import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

import startile
from harness import Gate, explode, increment

sched_yield = ctypes.CFUNCTYPE(ctypes.c_int)(("sched_yield", ctypes.CDLL(None)))


def jitted(*modes, **declared):
    return lambda function: startile.codelet(modes, **declared)(numba.njit(function, nogil=True))


@jitted("rw")
def bump(x):
    x += 1


@jitted("r", "rw")
def add(x, total):
    total += x


@jitted("rw")
def checked(x):
    if x[0] < 0:
        raise ValueError("negative", x[0])
    x += 1


@jitted("rw")
def hold(x, flags):
    """Sets flags[0], and spins until flags[1] is set. `flags` is an address."""
    words = numba.carray(as_pointer(flags), 2, np.int64)
    words[0] = 1
    while not words[1]:
        sched_yield()
    x += 1


@numba.extending.intrinsic
def as_pointer(typing, address):
    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], numba.core.cgutils.voidptr_t)

    return numba.types.voidptr(address), generate


def wait_until(condition):
    while not condition():
        os.sched_yield()


@pytest.mark.parametrize("codelet", [bump, increment])
def test_nothing_runs_until_asked_and_then_any_number_of_times(rt, codelet):
    x = rt.register(array := np.zeros(3))
    with rt.capture() as graph:
        tasks = [rt.submit(codelet, x) for _ in range(4)]
    rt.wait()
    assert (len(graph), graph.compiled, array[0], tasks[3].id) == (4, codelet is bump, 0, 3)
    graph.run()
    array *= 10
    rt.submit(increment, x)
    with rt.label("again"):
        graph.run()
    assert array[0] == 45
    records = rt.trace.tasks
    assert [task.id for task in records] == list(range(9))
    assert [task.dependencies[-1:] for task in records[6:]] == [(5,), (6,), (7,)]
    assert all(a.end <= b.start <= b.end for a, b in itertools.pairwise(records))
    assert rt.trace.summary(by="label")["again"].tasks == 4


def test_no_python_runs_between_tasks(rt):
    def calls(tasks):
        with rt.capture() as graph:
            for tile in rt.zeros(tasks).partition((1,)):
                rt.submit(bump, tile)
        graph.run()
        seen = []
        sys.setprofile(lambda *_: seen.append(None))
        graph.run()
        sys.setprofile(None)
        return len(seen)

    assert calls(5000) < 1000 > calls(10)


def test_every_kind_of_argument_arrives(rt):
    @jitted("r", "r", "scratch", "w")
    def mixed(parts, flipped, spare, out, *, a, b, c, d, e, f, g, h, i=9):
        spare[...] = parts[0] + parts[1]
        if f is not None or g != "text":
            return
        out[:] = np.array([spare[1], flipped[0, 1], a, b, c, d.imag, e[0] + e[1], h[2], i])

    x, out = rt.register(np.arange(6, dtype=np.int16)), rt.empty(9)
    args = {"a": -3, "b": np.float32(0.5), "c": True, "d": 2j, "e": (1, 0.25), "f": None}
    with rt.capture() as graph:
        views = [x[:2], x[4:]], x.reshape(2, 3).transpose()[::-1], rt.empty(2, "f4"), out
        rt.submit(mixed, *views, args=args | {"g": "text", "h": np.arange(3.0)})
    assert graph.why_not_compiled is None
    graph.run()
    assert out.read().tolist() == [6, 5, -3, 0.5, 1, 2, 1.25, 2, 9]


def test_why_a_graph_is_not_compiled(rt):
    def reason(runtime, codelet, **args):
        with runtime.capture() as graph:
            runtime.submit(codelet, runtime.empty(1), args=args)
        return graph.why_not_compiled

    assert reason(rt, increment) == "increment is not a Numba function"
    assert "returns a value" in reason(rt, jitted("r")(lambda x: 1))
    assert "does not compile" in reason(rt, jitted("r")(lambda x: x.no_such_thing()))
    assert "takes a dict" in reason(rt, jitted("r")(lambda x, table: None), table={})
    for settings, words in (
        ({"memory_limit": 99}, "memory_limit"),
        ({"clock": "virtual"}, "virtual"),
    ):
        with startile.Runtime(home=False, **settings) as other:
            assert words in reason(other, bump)


def test_a_failure_keeps_its_exception_and_spoils_only_what_follows(rt):
    x, y, z = rt.zeros(1), rt.zeros(1), rt.zeros(1)
    with rt.capture() as graph:
        kept = rt.zeros(1)
        rt.submit(bump, kept)
        rt.submit(checked, x, priority=1)
        rt.submit(add, x, y)
        rt.submit(checked, kept)
        rt.submit(add, kept, z)
        del kept
    x.write(-2)
    with pytest.raises(startile.TaskError, match=r"\(checked\) raised ValueError") as raised:
        graph.run()
    assert raised.value.__cause__.args == ("negative", -2)
    assert z.read() == 2
    assert [task.status for task in rt.trace.tasks][2:4] == ["failed", "skipped"]
    with pytest.raises(startile.TaskError, match="did not run"):
        graph.run()
    x.write(0)
    y.write(0)
    graph.run()
    assert (x.read(), y.read(), z.read()) == (1, 1, 6)


def test_temporaries_share_a_bounded_memory(rt):
    total = rt.zeros(1 << 20)
    with rt.capture() as graph:
        for _ in range(100):
            rt.submit(bump, temporary := rt.zeros(1 << 20))
            rt.submit(add, temporary, total)
        del temporary
    with rt.capture() as warm:
        rt.submit(add, rt.zeros(1), rt.zeros(1))
        rt.submit(bump, rt.zeros(1))
    warm.run()
    tracemalloc.start()
    graph.run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert graph.compiled
    assert (total.read() == 100).all()
    assert peak < 80 << 20


def test_a_graph_keeps_its_data_and_only_as_long_as_it_lives(rt):
    array = np.zeros(1)
    with rt.capture() as graph:
        rt.submit(bump, rt.register(array))
    graph.run()
    alive = weakref.ref(array)
    del array, graph
    wait_until(lambda: gc.collect() >= 0 and alive() is None)


@pytest.mark.parametrize("codelet", [bump, increment])
def test_a_run_waits_for_the_tasks_on_its_data_and_for_no_others(rt, codelet):
    gate, x = Gate(), rt.register(np.zeros(1))
    with rt.capture() as graph:
        rt.submit(codelet, x)
    rt.submit(gate.codelet, rt.zeros(1))
    rt.submit(startile.codelet(("w",))(lambda x: x.fill(5)), x)
    graph.run()
    gate.opened.set()
    assert x.read() == 6


def test_threads_run_and_submit_at_once(rt):
    x = rt.register(array := np.zeros(8))
    with rt.capture() as graph:
        for tile in x.partition((1,)):
            rt.submit(bump, tile)

    def turn(i):
        graph.run() if i % 2 else rt.submit(increment, x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(turn, range(600)))
    rt.wait()
    assert array.tolist() == [600] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_worker_sleeps(rt):
    flags, x = np.zeros(2, np.int64), rt.zeros(2)
    with rt.capture() as graph:
        rt.submit(hold, x, args={"flags": flags.ctypes.data})
        rt.submit(bump, x[:1])
        rt.submit(bump, x[1:])
    (worker,) = (t for t in rt._engine._threads if t.name.endswith("cpu:1"))

    def is_asleep(thread):
        return ") S " in Path(f"/proc/self/task/{thread.native_id}/stat").read_text()

    (caller := threading.Thread(target=graph.run)).start()
    wait_until(lambda: flags[0] and all(box.empty() for box in rt._engine._mailboxes.values()))
    assert "the graph that thread" in rt.status()
    wait_until(lambda: all(is_asleep(worker) or is_asleep(caller) for _ in range(200)))
    flags[1] = 1
    caller.join()
    assert x.read().tolist() == [2, 2]


def test_ctrl_c_stops_a_compiled_run(rt):
    flags, x, y = np.zeros(2, np.int64), rt.zeros(1), rt.zeros(1)

    @jitted("rw")
    def slow(x):
        for _ in range(1_000_000):
            x[0] = np.sqrt(x[0] + 1)

    with rt.capture() as graph:
        rt.submit(hold, x, args={"flags": flags.ctypes.data})
        for _ in range(3000):
            rt.submit(slow, x)
        rt.submit(add, x, y)
    assert graph.compiled

    def interrupt():
        wait_until(lambda: flags[0])
        os.kill(os.getpid(), signal.SIGINT)
        flags[1] = 1

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            graph.run()
    finally:
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(startile.TaskError, match="cancelled"):
        y.read()
    y.write(1)
    assert y.read() == 1


def test_the_critical_path_goes_first_in_a_captured_graph():
    second = startile.codelet(("w",), cost=lambda *_: 1.0)(lambda x: None)

    def submit(rt):
        chain = rt.empty(1)
        for x in [rt.empty(1) for _ in range(6)] + [chain] * 6:
            rt.submit(second, x)

    with startile.Runtime(cpu=2, clock="virtual", home=False) as live:
        submit(live)
    with startile.Runtime(cpu=2, clock="virtual", home=False) as rt:
        with rt.capture() as graph:
            submit(rt)
        graph.run()
    assert [round(r.trace.summary().makespan) for r in (live, rt)] == [9, 6]


def test_the_trace_of_a_replay_is_bounded_and_saves(tmp_path):
    with startile.Runtime(cpu=2, home=False, trace_limit=25) as rt:
        x = rt.register(np.zeros(1))
        with rt.capture() as graph:
            for _ in range(10):
                rt.submit(bump, x)
        for _ in range(4):
            graph.run()
    kept = 25 - len(rt.trace.acquires) - len(rt.trace.waits)
    assert [task.id for task in rt.trace.tasks] == list(range(40 - kept, 40))
    assert rt.trace.dropped >= 40 - kept
    assert rt.trace.summary().tasks == 40
    rt.trace.save(tmp_path / "run.json")
    assert startile.Trace.load(tmp_path / "run.json").tasks == rt.trace.tasks


def test_misuse(rt):
    x = rt.zeros(1)
    with rt.capture() as graph:
        task = rt.submit(bump, x)
        for waiting in (rt.wait, x.read, x.wait, graph.run, task.wait, lambda: rt.run(bump, x)):
            with pytest.raises(startile.StateError, match="capture"):
                waiting()
        with pytest.raises(startile.StateError, match="already"), rt.capture():
            pass
        with ThreadPoolExecutor(1) as pool:  # Other threads go on as ever.
            pool.submit(lambda: rt.submit(increment, x).wait()).result()
    with x.acquire("r"), pytest.raises(startile.StateError, match="acquired"):
        graph.run()
    x.discard()
    with pytest.raises(ValueError, match="was discarded"):
        graph.run()
    with pytest.raises(KeyError), rt.capture() as unfinished:
        {}[rt.submit(explode, rt.zeros(1))]
    with pytest.raises(startile.StateError, match="ended with an error"):
        unfinished.run()


def test_a_stalled_graph_is_reported_and_holds_up_no_other_thread():
    flags = np.zeros(2, np.int64)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with startile.Runtime(cpu=2, home=False, watchdog=0.05) as rt:
            with rt.capture() as graph:
                rt.submit(hold, rt.register(np.zeros(1)), args={"flags": flags.ctypes.data})
            (caller := threading.Thread(target=graph.run)).start()
            wait_until(lambda: flags[0])
            try:
                rt.submit(increment, rt.zeros(1)).wait()
                wait_until(lambda: any("in its task 0 (hold)" in str(w.message) for w in warned))
            finally:
                flags[1] = 1
                caller.join()


def test_args_and_new_zeros_are_as_in_an_ordinary_run(rt):
    @jitted("w")
    def count(out, *, counter):
        counter += 1
        out[...] = counter

    with rt.capture() as graph:
        rt.submit(count, out := rt.zeros(1000), args={"counter": np.zeros(1000)})
    assert not out.read().any()
    graph.run()
    graph.run()
    assert (out.read() == 1).all()
    with rt.capture() as graph:
        rt.submit(bump, rt.empty(1, np.float16))
    assert "bump" in graph.why_not_compiled


def test_submitting_does_not_wait_for_busy_workers_that_a_run_asked_for_help(rt):
    q, begun, go = rt.register(np.ones((64, 8))), threading.Semaphore(0), threading.Event()
    with rt.capture() as graph:
        startile.attention(q, q, q, tile=(8, 64))
    assert graph.compiled

    @startile.codelet(())
    def block():
        begun.release()
        assert go.wait(60)

    for _ in range(2):
        rt.submit(block)
        begun.acquire()
    graph.run()
    nothing = startile.codelet((), name="nothing")(lambda: None)
    tasks = [rt.submit(nothing) for _ in range(1000)]
    assert not any(task.done for task in tasks)
    go.set()
