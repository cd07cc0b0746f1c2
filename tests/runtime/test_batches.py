"""Short tasks go to a worker in batches, and nobody can tell but by the clock."""

import threading
import time

import numpy as np
import pytest

import startile
from startile.policies import Dmdas
from startile.runtime.engines import threads
from startile.runtime.scheduler import batches


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """The size of each batch. Every task counts as short, however busy the machine is."""
    sizes, start = [], batches.Batches.start

    def counting(*arguments):
        batch, seconds = start(*arguments)
        sizes.append(len(batch.waiting))
        return batch, seconds

    monkeypatch.setattr(batches.Batches, "start", counting)
    monkeypatch.setattr(batches, "SHORT_SECONDS", 1.0)
    for module in (batches, threads):
        monkeypatch.setattr(module, "BATCH_SECONDS", 1.0)
    return sizes


def calibrated(rt, modes=("rw",)):
    """A codelet that adds 1, and first calls the function in its args, if there is one."""

    @startile.codelet(modes)
    def step(*arrays, first=None):
        if first is not None:
            first()
        arrays[-1][...] = sum(arrays) + 1

    for args in ({}, {"first": None}) * 3:
        rt.run(step, *[rt.zeros(1) for _ in modes], args=args)
    rt.trace.clear()
    return step


def all_at_once(rt, submit):
    """No task starts until all have been submitted."""
    data = rt.zeros((8, 1))
    with data.acquire("rw"):
        tasks = submit(data)
        rt.status()
    return data, tasks


def test_a_batch_gives_the_values_and_the_records_of_single_tasks(sizes):
    class Watching(Dmdas):
        pass

    def run(policy):
        pairs = np.random.default_rng(0).permuted(np.tile(np.arange(8), (200, 1)), axis=1)[:, :2]
        with startile.Runtime(cpu=2, devices=[], policy=policy, home=False) as rt:
            step = calibrated(rt, ("r", "rw"))
            data, _ = all_at_once(
                rt, lambda x: [rt.submit(step, x[i], x[j]) for i, j in pairs.tolist()]
            )
            values = data.read()
        tasks = sorted(rt.trace.tasks, key=lambda task: task.id)
        ends = {task.id: task.end for task in tasks}
        for task in tasks:
            assert max(ends.get(id, 0) for id in task.dependencies) <= task.ready <= task.start
        story = [([id for id in t.dependencies if id >= 0], t.reason, t.status) for t in tasks]
        return values.tolist(), story, rt.trace.summary().tasks

    expected = run(Watching())
    assert sizes == []
    assert run("dmdas") == expected
    assert sizes == [200]


def test_a_failure_in_a_batch_spoils_only_what_follows_from_it(rt, sizes):
    step = calibrated(rt)

    def submit(data):
        rt.submit(step, data[0], args={"first": lambda: 1 / 0})
        return [rt.submit(step, data[n % 2]) for n in range(10)]

    data, tasks = all_at_once(rt, submit)
    with pytest.raises(startile.TaskError, match="ZeroDivisionError"):
        rt.wait()
    assert (sizes[0], data[1].read()) == (11, 5)
    with pytest.raises(startile.TaskError, match="did not run"):
        tasks[0].wait()


def test_a_task_that_blocks_holds_up_no_other_of_its_batch(rt, sizes):
    step, opened = calibrated(rt), threading.Event()

    def submit(data):
        earlier = rt.submit(step, data[0])
        rt.submit(step, data[1], args={"first": lambda: opened.wait()})
        return earlier, rt.submit(step, data[2])

    data, tasks = all_at_once(rt, submit)
    for task in tasks:
        task.wait()
    opened.set()
    assert (sizes[0], data[:3].read().tolist()) == (3, [[1]] * 3)


def test_cancel_drops_the_rest_of_a_batch(rt, sizes):
    step, has_begun, opened = calibrated(rt), threading.Event(), threading.Event()

    def submit(data):
        rt.submit(step, data[0], args={"first": lambda: (has_begun.set(), opened.wait())})
        return [rt.submit(step, data[0]) for _ in range(5)]

    all_at_once(rt, submit)
    has_begun.wait()
    rt._engine.cancel()
    opened.set()
    rt.wait()
    assert (sizes, [task.status for task in rt.trace.tasks]) == ([6], ["done", *["skipped"] * 5])


@pytest.mark.parametrize("priority", [1, -1])
def test_priorities_hold_among_short_tasks(priority):
    with startile.Runtime(cpu=1, devices=[], home=False) as rt:
        step = calibrated(rt)
        _, tasks = all_at_once(
            rt, lambda x: [rt.submit(step, x[n], priority=priority * (n == 3)) for n in range(8)]
        )
    order = [task.id - tasks[0].id for task in sorted(rt.trace.tasks, key=lambda t: t.start)]
    assert order == ([3, 0, 1, 2, 4, 5, 6, 7] if priority > 0 else [0, 1, 2, 4, 5, 6, 7, 3])


def test_the_model_learns_from_every_task_of_a_batch(rt):
    step = calibrated(rt)
    _, tasks = all_at_once(rt, lambda data: [rt.submit(step, data[0]) for _ in range(50)])
    rt.wait()
    assert tasks[0]._job.option.history.count == 6 + 50


def test_the_trace_limit_cuts_a_batch_between_its_tasks(sizes):
    with startile.Runtime(cpu=2, devices=[], home=False, trace_limit=8) as rt:
        step = calibrated(rt, ("r", "rw"))
        _, tasks = all_at_once(rt, lambda x: [rt.submit(step, x[0], x[1]) for _ in range(50)])
    kept = rt.trace.tasks
    assert (sizes, rt.trace.tasks_run) == ([50], 50)
    assert 0 < len(kept) <= 8
    assert [task.id for task in kept] == [task.id for task in tasks[-len(kept) :]]
    assert all(task.id - 1 in task.dependencies and len(task.regions) == 2 for task in kept)


def test_a_task_may_wait_for_a_later_one_while_the_program_waits_for_neither(rt):
    step, opened, passed = calibrated(rt), threading.Event(), threading.Event()

    def submit(data):
        rt.submit(step, data[0], args={"first": lambda: (opened.wait(), passed.set())})
        rt.submit(step, data[1], args={"first": lambda: opened.set()})

    all_at_once(rt, submit)
    assert passed.wait(timeout=60)


def test_tasks_that_turn_out_long_are_shared_among_the_workers(rt, sizes, monkeypatch):
    monkeypatch.setattr(batches, "_PAUSE", 1e6)
    step, both = calibrated(rt), threading.Barrier(2)

    def submit(data):
        for n in range(2):
            rt.submit(step, data[n], args={"first": lambda: both.wait(60)})

    for _ in range(2):  # The first round's batch becomes overdue, and the second has none.
        all_at_once(rt, submit)
        rt.wait()
    assert sizes == [2]


def test_a_batch_whose_mean_task_is_long_pauses_batching(rt, sizes, monkeypatch):
    monkeypatch.setattr(batches, "_PAUSE", 1e6)
    monkeypatch.setattr(batches, "OVERDUE_SECONDS", 60)
    monkeypatch.setattr(batches, "SHORT_SECONDS", 0.01)
    step = calibrated(rt)
    delays = [{"first": None}] * 4 + [{"first": lambda: time.sleep(0.06)}]
    for _ in range(2):
        all_at_once(rt, lambda data: [rt.submit(step, data[0], args=args) for args in delays])
        rt.wait()
    assert sizes == [5]
