import gc
import weakref

import numpy as np
import pytest

import startile
from harness import Gate, copy, explode, fill, increment
from startile.runtime.tasks import failure


def test_a_failure_spoils_its_region_and_everything_else_runs(rt):
    x, y = rt.zeros(4), rt.zeros(2)
    with rt.label("layer 3"):
        failed = rt.submit(explode, x[:2])
    reader, bystander = rt.submit(copy, x[1:3], y), rt.submit(increment, x[2:])

    for wait in (failed.wait, reader.wait, x.read, y.read):
        with pytest.raises(startile.TaskError, match=r"task 0 \(explode in 'layer 3'\)") as caught:
            wait()
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
    bystander.wait()
    assert x[2:].read().tolist() == [1, 1]
    assert [task.status for task in rt.trace.tasks] == ["failed", "skipped", "done"]


def test_only_a_full_overwrite_mends(rt):
    x = rt.zeros(4)
    rt.submit(explode, x)
    rt.submit(fill, x[:3], args={"value": 1})
    assert x[:3].read().tolist() == [1, 1, 1]
    with pytest.raises(startile.TaskError):
        x.read()
    with pytest.raises(KeyError), x[3:].acquire("w"):
        raise KeyError
    with pytest.raises(startile.TaskError):
        x.read()
    x[3:].write(2)
    assert x.read().tolist() == [1, 1, 1, 2]


def test_each_of_many_failures_is_named_by_its_own_region(rt):
    x = rt.zeros(600)
    for tile in x.partition((2,)):
        rt.submit(explode, tile)
    for i in range(300):
        with pytest.raises(startile.TaskError, match=f"task {i} "):
            x[2 * i].read()


def test_wait_raises_each_failure_once(rt):
    for _ in range(2):
        x = rt.zeros(1)
        rt.submit(explode, x)
        rt.submit(increment, x)
    messages = set()
    for _ in range(2):
        with pytest.raises(startile.TaskError) as caught:
            rt.wait()
        messages.add(str(caught.value)[:6])
    assert messages == {"task 0", "task 2"}
    rt.wait()


def test_close_raises_the_failures_not_yet_seen():
    rt = startile.Runtime(cpu=1, home=False)
    tasks = [rt.submit(explode, rt.zeros(1)) for _ in range(3)]
    with pytest.raises(startile.TaskError):
        tasks[0].wait()
    with pytest.raises(startile.TaskError, match="task 1") as caught:
        rt.close()
    assert "task 2" in caught.value.__notes__[0]
    assert rt.closed
    rt.close()


def test_a_block_that_raises_keeps_its_own_error():
    def program():
        with startile.Runtime(cpu=1, home=False) as rt:
            rt.submit(explode, rt.zeros(1))
            raise KeyError

    with pytest.raises(KeyError) as caught:
        program()
    assert "boom" in caught.value.__notes__[0]


def test_a_long_chain_behind_a_failure(rt):
    x = rt.zeros(1)
    with x.acquire("w"):
        rt.submit(explode, x)
        for _ in range(5000):
            last = rt.submit(increment, x)
    with pytest.raises(startile.TaskError, match=r"task 5000 .* did not run: task 0"):
        last.wait()


def write_to_input(x):
    x[0] = 1


def leave(x):
    raise SystemExit(3)


@pytest.mark.parametrize("method", ["submit", "run"])
@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x + 1, "would be lost"), (write_to_input, "read-only"), (leave, "SystemExit")],
)
def test_what_a_codelet_may_not_do(rt, method, function, message):
    with pytest.raises(startile.TaskError, match=message):
        getattr(rt, method)(startile.codelet(("r",))(function), rt.zeros(1)).wait()
    rt.submit(increment, rt.zeros(1)).wait()


@pytest.mark.parametrize("method", ["submit", "run"])
def test_a_codelet_cannot_use_its_own_runtime(rt, method):
    x = rt.zeros(1)
    for reenter in (rt.wait, x.read, rt.close, lambda: rt.submit(increment, x)):
        with pytest.raises(startile.TaskError, match="runtime that runs it"):
            getattr(rt, method)(startile.codelet(())(lambda f=reenter: f())).wait()


def test_an_allocation_that_fails_is_a_task_error(rt):
    with pytest.raises(startile.TaskError) as caught:
        rt.submit(increment, rt.zeros(1 << 58, np.uint8)).wait()
    assert isinstance(caught.value.__cause__, MemoryError)


def test_cancel_drops_what_has_not_started():
    with startile.Runtime(cpu=1, home=False) as rt:
        gate, x, y = Gate(), rt.zeros(1), rt.zeros(1)
        running = rt.submit(gate.codelet, x)
        assert gate.entered.wait(30)
        dropped = [rt.submit(increment, x), rt.submit(increment, y)]
        rt._engine.cancel()
        gate.opened.set()
        running.wait()
        for wait in (*(task.wait for task in dropped), y.read):
            with pytest.raises(startile.TaskError, match="cancelled"):
                wait()
        y.write(1)
        rt.submit(increment, y)
        assert y.read() == 2


class Forgetful:
    def push(self, job, view):
        pass

    def pop(self, worker, view):
        return None


def test_a_broken_policy_is_an_error_and_not_a_hang():
    rt = startile.Runtime(cpu=1, policy=Forgetful(), home=False)
    with pytest.raises(startile.StateError, match="every worker is idle"):
        rt.submit(increment, rt.zeros(1)).wait()
    rt.close()


def test_close_raises_a_break_that_nobody_has_seen():
    rt = startile.Runtime(cpu=1, policy=Forgetful(), home=False)
    rt.submit(increment, rt.zeros(1))
    while not rt.closed:
        pass
    with pytest.raises(startile.StateError, match="scheduler broke"):
        rt.close()


def test_later_tasks_that_a_cancellation_stops_are_reported_once(rt):
    x = rt.zeros(1)
    with x.acquire("w"):
        rt.submit(increment, x)
        rt._engine.cancel()
    rt.wait()
    for _ in range(3):
        rt.submit(increment, x)
    with pytest.raises(startile.TaskError, match=r"task 1 .* a cancelled task"):
        rt.wait()
    rt.wait()


@pytest.mark.parametrize("method", ["submit", "run"])
def test_only_the_latest_failure_keeps_data_alive(rt, method):
    def fail():
        array, owned = np.zeros(3), rt.zeros(3)
        with pytest.raises(startile.TaskError):
            getattr(rt, method)(explode, rt.register(array)).wait()
        return weakref.ref(array), weakref.ref(owned._view.root)

    references = [fail() for _ in range(4)]
    rt.zeros(1).wait()
    gc.collect()
    alive = [[reference() is not None for reference in pair] for pair in references]
    assert alive == [[False, False]] * 3 + [[True, False]]


def test_a_failure_on_a_vast_handle_leaves_the_runtime_working(rt):
    vast = rt.empty((1 << 29, 1 << 29), np.uint8)
    for i in range(20):
        with pytest.raises(startile.TaskError):
            rt.submit(fill, vast[i], args={"value": 1}).wait()
    with pytest.raises(startile.TaskError, match="task 3 "):
        vast[3, :5].wait()
    vast[20].wait()


def test_failures_that_were_caught_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(failure, "_MOST_SEEN", 5)
    rt = startile.Runtime(cpu=1, home=False)
    for _ in range(20):
        with pytest.raises(startile.TaskError):
            rt.run(explode, rt.zeros(1))
    assert len(rt._engine.core.failures.unraised) == 5
    for _ in range(20):
        rt.submit(explode, rt.zeros(1))
    with pytest.raises(startile.TaskError, match="task 20") as raised:
        rt.close()
    assert raised.value.__notes__[-1] == "and 10 more"
