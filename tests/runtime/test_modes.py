"""The commute and reduce modes."""

import threading

import numpy as np
import pytest

import startile
from harness import Gate, explode, increment, look
from startile.runtime.scheduler.policies import BY_NAME


@startile.codelet(("r", "commute"))
def add(x, total):
    total += x


@startile.codelet(("reduce",), cost=lambda shapes, dtypes, args: args["seconds"])
def contribute(part, *, value, seconds):
    assert not part.any()
    part += value


def test_commuting_tasks_overtake_one_that_is_not_ready(rt):
    gate, late, total = Gate(), rt.register(np.ones(1)), rt.zeros(1)
    rt.submit(gate.codelet, late)
    first = rt.submit(add, late, total)
    for task in [rt.submit(add, rt.register(np.ones(1)), total) for _ in range(200)]:
        task.wait()
    assert not first.done
    gate.opened.set()
    assert total.read() == 201


def test_commuting_tasks_exclude_each_other_only_where_they_overlap():
    slow = startile.codelet(("commute",), cost=lambda *_: 1.0)(lambda x: None)
    with startile.Runtime(cpu=4, clock="virtual", home=False) as rt:
        x = rt.zeros(4)
        for view in (x[:2], x[2:], x[:2], x[2:], x[1:3]):
            rt.submit(slow, view)
    assert sorted(round(task.start) for task in rt.trace.tasks) == [0, 0, 1, 1, 2]


def test_rounds_and_readers_take_linearly_many_edges(rt):
    x, one = rt.zeros(1), rt.register(np.ones(1))
    for _ in range(3):
        for _ in range(300):
            rt.submit(add, one, x)
        for _ in range(300):
            rt.submit(look, x)
    assert x.read() == 900
    records = rt.trace.tasks + rt.trace.acquires
    assert sum(len(record.dependencies) for record in records) < 2 * len(records)


def test_a_task_may_read_what_it_commutes_on(rt):
    x = rt.register(np.ones(2))
    for _ in range(5):
        rt.submit(add, x, x)
    assert x.read().tolist() == [32, 32]


def test_reducing_tasks_run_at_once(rt):
    barrier = threading.Barrier(2, timeout=30)

    @startile.codelet(("reduce",))
    def meet(part):
        barrier.wait()
        part += 1

    array = np.full(3, 10.0)
    total = rt.register(array)
    tasks = [rt.submit(meet, total) for _ in range(2)]
    tasks[1].wait()
    assert array.tolist() == [12] * 3


@pytest.mark.parametrize("policy", BY_NAME)
@pytest.mark.parametrize("workers", [1, 5])
def test_a_sum_has_the_bits_of_the_sequential_one(policy, workers):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(60) * 10.0 ** rng.integers(-4, 8, 60)).astype("f4")
    with startile.Runtime(cpu=workers, policy=policy, clock="virtual", home=False) as rt:
        total = rt.zeros(1, "f4")
        for value, seconds in zip(values.tolist(), rng.random(60).tolist(), strict=True):
            rt.submit(contribute, total, args={"value": value, "seconds": seconds})
        assert total.read() == np.add.accumulate(values)[-1] != np.add.accumulate(values[::-1])[-1]


def test_a_reduction_of_ones_own_need_not_commute(rt):
    @startile.codelet((startile.Reduce(lambda total, part: 10 * total + part, identity=7),))
    def digit(parts, *, value):
        for part in parts:
            assert (part == 7).all()
            part[...] = value

    totals = rt.zeros(2, int)
    for value in (1, 2, 3):
        rt.submit(digit, totals.partition((1,)), args={"value": value})
    assert totals.read().tolist() == [123, 123]


def test_a_failed_part_spoils_the_total(rt):
    total = rt.zeros(1)
    rt.submit(startile.codelet(("reduce",))(explode.implementations[0].function), total)
    with pytest.raises(startile.TaskError, match="boom"):
        rt.submit(increment, total).wait()


def test_bad_reductions(rt):
    with pytest.raises(TypeError, match="combine"):
        startile.Reduce("max", 0)
    with pytest.raises(TypeError, match="identity"):
        startile.Reduce(max, "0")
    highest = startile.codelet((startile.Reduce(np.maximum, -np.inf),))(lambda x: None)
    with pytest.raises(ValueError, match="-inf cannot be held in int64"):
        rt.submit(highest, rt.zeros(1, np.int64))
    with pytest.raises(ValueError, match="read-only"):
        rt.submit(highest, rt.register(np.broadcast_to(1.0, 3)))
    forgetful = startile.codelet((startile.Reduce(lambda a, b: None, 0),))(lambda x: None)
    with pytest.raises(startile.TaskError, match="must return the new total"):
        rt.run(forgetful, rt.zeros(1))
