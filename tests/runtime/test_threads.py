"""The thread engine: concurrency, throttling, Ctrl-C, and the ways a runtime ends."""

import faulthandler
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import startile
from harness import Gate, command, increment, python
from startile.runtime.engines.settings import Settings


def test_independent_tasks_run_at_the_same_time(rt):
    both = threading.Barrier(2, timeout=30)

    @startile.codelet(("rw",))
    def meet(x):
        both.wait()

    for half in rt.zeros(4).partition((2,)):
        rt.submit(meet, half)
    rt.wait()
    assert {task.worker for task in rt.trace.tasks} == {"cpu:0", "cpu:1"}


def test_a_task_starts_although_nobody_waits(rt):
    gate = Gate()
    rt.submit(gate.codelet, rt.zeros(1))
    assert gate.entered.wait(30)
    gate.opened.set()


def test_several_threads_submit_at_once(rt):
    shared = rt.zeros(1)

    def program(i):
        own = rt.zeros(1)
        with rt.label(str(i)):
            for step in range(1500):
                rt.submit(increment, shared)
                (rt.submit if step % 50 else rt.run)(increment, own)
        rt.wait()
        return own.read().item()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(program, range(6))) == [1500] * 6
    assert shared.read() == 9000
    assert [summary.tasks for summary in rt.trace.summary(by="label").values()] == [3000] * 6
    assert [task.id for task in rt.trace.tasks] == list(range(18_000))


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(Settings, "window", 10)
    with startile.Runtime(cpu=2, home=False) as rt:
        yield rt


def test_submission_blocks_while_the_window_is_full(narrow):
    x, unfinished, tasks = narrow.zeros(1), [], []
    for _ in range(300):
        tasks.append(narrow.submit(increment, x))
        unfinished.append(sum(not task.done for task in tasks))
    assert max(unfinished) <= 10
    assert x.read() == 300


def test_submission_does_not_block_where_that_would_deadlock(narrow):
    x = narrow.zeros(1)
    with x.acquire("rw"):
        for _ in range(100):
            narrow.submit(increment, x)
    assert x.read() == 100


def test_a_thread_may_wait_for_another_threads_acquire(rt):
    x = rt.zeros(1)
    with ThreadPoolExecutor(1) as pool:
        with x.acquire("w") as array:
            reading = pool.submit(x.read)
            while not rt._engine.core.sleepers:
                pass
            array[0] = 4
        assert reading.result() == 4


def ours():
    return {thread for thread in threading.enumerate() if thread.name.startswith("startile")}


def test_close_ends_the_threads():
    before = ours()
    with startile.Runtime(cpu=3, home=False):
        assert ours() - before
    assert not ours() - before


def test_a_runtime_that_is_dropped_finishes_and_ends_its_threads():
    before, array = ours(), np.zeros(1)
    rt = startile.Runtime(cpu=2, home=False)
    threads, x = ours() - before, rt.register(array)
    for _ in range(100):
        rt.submit(increment, x)
    del rt, x
    gc.collect()
    for thread in threads:
        thread.join(30)
    assert not ours() - before
    assert array == 100


def test_exit_without_close_finishes_the_work_and_reports_failures(tmp_path):
    result = python("""
        import sys, time, startile
        rt = startile.Runtime(home=sys.argv[1])
        x = rt.zeros(1)
        rt.submit(startile.codelet(("rw",))(lambda x: time.sleep(0.2)), x)
        rt.submit(startile.codelet(("rw",))(lambda x: print("ran")), x)
        rt.submit(startile.codelet(())(lambda: 1 / 0))
    """, tmp_path)  # fmt: skip
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "ZeroDivisionError" in result.stderr
    assert (tmp_path / "models.sqlite").exists()


def test_the_default_runtime_exits_quietly_and_restarts_after_close_or_fork():
    result = python("""
        import os, sys, warnings, numpy as np, startile
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.ones((600, 64))
        startile.get_runtime().close()
        with startile.Runtime() as parent:
            if os.fork() == 0:
                try:
                    parent.zeros(1)
                except startile.StateError:
                    sys.exit(int(startile.attention(x, x, x)[0, 0]) + 6)
        print(os.waitstatus_to_exitcode(os.wait()[1]), startile.attention(x, x, x)[0, 0])
    """)
    assert (result.stdout, result.stderr) == ("7 1.0\n", "")


ENDLESS = {
    "waiting": "submit(2000); rt.wait()",
    "throttled": "submit(10**9)",
    "in a block": "with rt: submit(2000); time.sleep(999)",
    "closing": "submit(2000); rt.close()",
    "at exit": "submit(2000)",
    "elsewhere": "submit(2000); time.sleep(999)",
    "running inline": "while True: rt.run(slow, x)",
    "fused attention": "submit(1); startile.attention(big, big, big, runtime=rt)",
    "staged attention": "submit(1); startile.attention(big, big, big, runtime=rt, fuse=False)",
}


@pytest.mark.parametrize("program", ENDLESS.values(), ids=ENDLESS)
def test_ctrl_c_ends_a_run_that_would_take_minutes(program):
    prelude = f"""
        import itertools, signal, time, numpy as np, startile
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rt = startile.Runtime(cpu=2)
        x, big = rt.zeros(1), np.ones((1 << 18, 64), "f4")

        @startile.codelet(("rw",))
        def slow(x):
            time.sleep(0.3)
            print("running", flush=True)

        def submit(count):
            for _ in range(count):
                rt.submit(slow, x)

        {program}
    """
    with subprocess.Popen(
        command(prelude), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            later, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert "KeyboardInterrupt" in errors
    assert later.count("running") <= 2


def test_the_runtime_works_after_ctrl_c_at_any_moment(rt, request):
    callbacks, gc.callbacks[:] = gc.callbacks.copy(), []  # A signal may land in Hypothesis's.
    request.addfinalizer(lambda: gc.callbacks.extend(callbacks))
    gc.collect()  # Or a signal may land in the finalizer of what an earlier test left.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    x, q = rt.zeros(1), np.ones((40, 4), "f4")
    try:
        for attempt in range(150):
            timer = threading.Timer(attempt * 5e-5, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                for _ in range(2000):
                    x.write(0)
                    rt.submit(increment, x)
                    startile.attention(q, q, q, tile=(16, 16) if attempt % 2 else None)
            except KeyboardInterrupt:
                pass
            timer.join()
            x.write(1)
            rt.submit(increment, x)
            assert x.read() == 2
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_forked_child_cannot_wait_for_its_parents_task():
    result = python("""
        import os, threading, warnings, startile
        warnings.simplefilter("ignore", DeprecationWarning)
        rt, go = startile.Runtime(), threading.Event()
        task = rt.submit(startile.codelet(())(lambda: go.wait() and None))
        if os.fork() == 0:
            task.wait()
        os.wait()
        go.set()
    """)
    assert "belongs to the parent process" in result.stderr


def test_no_handler_but_that_of_ctrl_c_is_touched(rt, tmp_path):
    previous, x = signal.signal(signal.SIGUSR1, lambda *_: None), np.ones((8, 8), np.float32)
    try:
        with (tmp_path / "dump").open("w") as dump:
            faulthandler.register(signal.SIGUSR1, dump, chain=True)
            for _ in range(2):
                startile.attention(x, x, x)
                rt.run(increment, rt.zeros(1))
                rt.wait()
            signal.raise_signal(signal.SIGUSR1)
    finally:
        faulthandler.unregister(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, previous)
    assert "test_no_handler" in (tmp_path / "dump").read_text()


@pytest.mark.parametrize(
    "how", [{}, {"out": np.empty((4, 512, 32))}], ids=["recorded", "submitted"]
)
def test_a_call_that_close_overtakes_is_told_that_the_runtime_is_closed(how):
    def call_until_refused(rt, going):
        while True:
            startile.attention(*np.ones((3, 4, 512, 32)), runtime=rt, **how)
            going.set()

    for _ in range(8):
        with ThreadPoolExecutor(1) as pool, startile.Runtime(cpu=2, home=False) as rt:
            calls = pool.submit(call_until_refused, rt, going := threading.Event())
            going.wait()
        with pytest.raises(startile.StateError, match="the runtime is closed"):
            calls.result()


def test_a_handler_that_exits_cannot_break_the_scheduler(rt, monkeypatch):
    core, x = rt._engine.core, rt.zeros(1)
    wait = core.wait
    monkeypatch.setattr(core, "wait", lambda *a: (signal.raise_signal(signal.SIGTERM), wait(*a)))
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit):
            x.read()
    finally:
        monkeypatch.undo()
        signal.signal(signal.SIGTERM, previous)
    rt.submit(increment, x)
    assert x.read() == 1
