"""Ctrl-C at every point where Python can deliver it: on entering a function, and after a C call."""

import contextlib
import gc
import itertools
import signal
import sys
import threading

import numba
import numpy as np
import pytest
from llvmlite.binding import ExecutionEngine

import startile
from harness import increment


@startile.codelet(("w",))
@numba.njit(nogil=True)
def clear(x):
    x[0] = 0


@pytest.fixture(autouse=True)
def ctrl_c_raises(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Python drops it in a finalizer.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupted(action, step=1):
    """Does it again and again, and yields each time that it has been interrupted a little later."""
    for moment in itertools.count(step=step):
        moments = itertools.count()

        def deliver(frame, event, _, moment=moment, moments=moments):
            if event in ("call", "c_return") and next(moments) == moment:
                signal.raise_signal(signal.SIGINT)

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(deliver)
                action()
            finally:
                sys.setprofile(None)
        if next(moments) <= moment:
            assert moment > 20
            return
        yield


def assert_usable(rt, x):
    with contextlib.suppress(startile.TaskError):
        rt.wait()
    x.write(1)
    rt.submit(increment, x)
    assert x.read() == 2
    assert rt.status() == "nothing is unfinished"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    "options", [{}, {"clock": "virtual"}, {"memory_limit": "1MiB"}], ids=lambda o: "".join(o)
)
@pytest.mark.filterwarnings("ignore:increment declares no cost")
def test_no_data_stays_borrowed(options):
    with startile.Runtime(cpu=2, home=False, **options) as rt:
        x = rt.zeros(1)
        for action in (x.read, lambda: rt.run(increment, x)):
            for _ in interrupted(action):
                assert_usable(rt, x)


def test_a_compiled_graph_lets_go_of_its_data_and_its_thread(rt):
    x = rt.zeros(1)
    with rt.capture() as graph:
        for handle in (x, rt.register(np.ones(1))):
            rt.submit(clear, handle)
    assert graph.compiled
    graph.run()
    for _ in interrupted(graph.run):
        assert_usable(rt, x)
    assert x.read() == 0


@pytest.mark.parametrize("tile", [None, (4, 8)], ids=["one task", "several"])
def test_a_recorded_call_gives_its_workers_back(rt, tile):
    x, ones = rt.zeros(1), np.ones((8, 8), np.float32)
    startile.attention(ones, ones, ones, tile=tile)
    for _ in interrupted(lambda: startile.attention(ones, ones, ones, tile=tile)):
        assert len(rt._engine.core.view.idle) == 2
        assert_usable(rt, x)


def test_ctrl_c_is_not_lost_in_the_compiler(rt, monkeypatch):
    find = ExecutionEngine._find_module_ptr  # LLVM's callbacks use it.

    def interrupting(*arguments):
        monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", find)
        signal.raise_signal(signal.SIGINT)
        return find(*arguments)

    with rt.capture() as graph:
        rt.submit(startile.codelet(())(numba.njit(lambda: None)))
    monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", interrupting)
    with pytest.raises(KeyboardInterrupt):
        graph.run()
    graph.run()


def test_a_runtime_that_was_starting_or_closing_leaves_no_thread():
    before = {*threading.enumerate()}
    for _ in interrupted(lambda: startile.Runtime(cpu=1, devices=[], home=False).close(), step=11):
        pass
    gc.collect()
    for thread in {*threading.enumerate()} - before:
        thread.join(10)
        assert not thread.is_alive()
