"""A child can use Startile, whatever its parent's other threads were doing at the fork, and its
tasks finish before it exits."""

import subprocess
import sys

import pytest

from harness import python

PROGRAM = """
    import multiprocessing, os, signal, sys, threading, time, warnings
    import numpy as np, startile
    warnings.simplefilter("ignore", DeprecationWarning)

    def use():
        signal.alarm(30)
        warnings.simplefilter("error")
        with startile.Runtime(cpu=1, memory_limit="1MiB", home=sys.argv[1]) as rt:
            rt.run(startile.codelet(("w",))(lambda x: x.fill(1)), rt.empty(3))
        x = np.ones((20, 8), "f4")
        return startile.attention(x, x, x)[0, 0]

    def dawdling(original):
        def function(*arguments):
            if os.getpid() == parent and not inside.is_set():
                inside.set()
                time.sleep(0.2)
            return original(*arguments)
        return function

    import {module} as module
    parent, inside = os.getpid(), threading.Event()
    module.{function} = dawdling(module.{function})
    threading.Thread(target=use).start()
    assert inside.wait(60)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(use).get(30))
"""


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("startile.kernels.codegen.jit", "cached"),
        ("startile.runtime.models.store", "_merge"),
        ("startile.runtime.memory.needs", "Directory"),
        ("startile.runtime.base.footprint", "describe"),
    ],
)
def test_a_fork_while_another_thread_is_in(module, function, tmp_path):
    result = python(PROGRAM.format(module=module, function=function), tmp_path)
    assert (result.stdout, result.stderr) == ("1.0\n", "")


def test_a_fork_while_a_worker_compiles_a_numba_codelet():
    result = python("""
        import os, signal, threading, time, warnings, startile
        from numba.core.compiler_lock import global_compiler_lock
        warnings.simplefilter("ignore", DeprecationWarning)
        inside = threading.Event()

        @startile.codelet(())
        def compiling():
            with global_compiler_lock:
                inside.set()
                time.sleep(0.2)

        startile.get_runtime().submit(compiling)
        assert inside.wait(60)
        if os.fork() == 0:
            signal.alarm(10)
            with global_compiler_lock:
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert (result.stdout, result.stderr) == ("7\n", "")


CHILD = """
import multiprocessing, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import numpy as np, startile

@startile.codelet(("w",))
def fill(x):
    time.sleep(0.1)
    x[...] = 1

early = startile.Runtime(cpu=1) if __name__ == "__mp_main__" else None

def child(path, how):
    data = np.memmap(path, float, "r+")
    def submit(rt):
        rt.submit(fill, rt.register(data))
    if how == "thread":  # It outlives this function, and its pool is never shut down.
        child.pool = ThreadPoolExecutor(1)
        child.pool.submit(lambda: (time.sleep(0.2), submit(rt)))
        rt = startile.Runtime(cpu=1)
    else:
        child.rt = startile.Runtime(cpu=1) if how == "own" else early or startile.get_runtime()
        submit(child.rt)
    if how == "exit":
        sys.exit(3)

if __name__ == "__main__":
    startile.get_runtime()
    context, results = multiprocessing.get_context(sys.argv[1]), []
    for how in ("default", "own", "thread", "exit", "pool"):
        np.zeros(4).tofile(path := f"{sys.argv[2]}/{how}")
        if how == "pool":
            with ProcessPoolExecutor(1, context) as pool:
                pool.submit(child, path, how).result()
        else:
            (process := context.Process(target=child, args=(path, how))).start()
            process.join()
            assert process.exitcode == 3 * (how == "exit")
        results.append(np.fromfile(path).sum())
    print(*results)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_multiprocessing_finishes_its_tasks_before_it_exits(method, tmp_path):
    (script := tmp_path / "program.py").write_text(CHILD)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", script, method, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("4.0 4.0 4.0 4.0 4.0\n", "")
