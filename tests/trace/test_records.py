import gc
import weakref

import numpy as np
import pytest

import startile
from harness import Rig, increment, look
from startile.policies import Dmdas
from traces import taking


@startile.codelet(
    ("r", "w"),
    cost=lambda shapes, dtypes, args: startile.Work(flops=10, bytes=20),
    energy=lambda shapes, dtypes, args: 0.5,
)
def metered(source, destination):
    destination[...] = source


def test_a_record_has_what_simulating_it_needs(rt):
    x, y = rt.zeros((4, 6), "f4"), rt.empty((2, 3), "f4")
    x.write(1)
    with rt.label("outer"), rt.label("inner"):
        rt.submit(metered, x[2:, ::2], y, priority=3, group="g", tag="anything").wait()
    (task,), (acquire,) = rt.trace.tasks, rt.trace.acquires
    assert (task.id, task.codelet, task.implementation, task.kind) == (
        0,
        "metered",
        "metered",
        "cpu",
    )
    assert (task.label, task.priority, task.group, task.tag) == ("inner", 3, "g", "anything")
    assert (task.cost, task.energy) == ({"flops": 10, "bytes": 20}, 0.5)
    assert task.worker in ("cpu:0", "cpu:1")
    assert 0 < acquire.end <= task.submitted <= task.ready <= task.start <= task.end
    assert task.dependencies == (acquire.id,)
    assert [
        (r.root_shape, r.offset, r.shape, r.strides, r.mode, r.bytes) for r in task.regions
    ] == [
        ((4, 6), 12, (2, 3), (6, 2), "r", 24),
        ((2, 3), 0, (2, 3), (3, 1), "w", 24),
    ]
    (candidate,) = task.candidates
    assert (candidate.chosen, candidate.source, candidate.duration) == (
        True,
        "prior",
        task.predicted,
    )
    assert candidate.fitness == pytest.approx(candidate.wait + candidate.duration + 0.001 * 0.5)


def test_summary():
    rig = Rig(Dmdas(), seconds={"metered": 3})
    x, y = rig.data(), rig.data()
    rig.submit(metered, x, y)
    rig.submit(increment, y)
    rig.submit(look, x)
    rig.run()
    whole = rig.trace.summary()
    assert (whole.tasks, whole.makespan, whole.busy, whole.lower_bound) == (3, 4, 5, 4)
    assert (whole.energy, whole.clock) == (None, "wall")
    assert vars(rig.trace.summary(by="kind")["cpu"]).items() <= vars(whole).items()
    assert rig.trace.summary(by="codelet")["metered"].energy == 0.5
    with pytest.raises(ValueError, match="colour"):
        rig.trace.summary(by="colour")


def test_the_trace_is_bounded_and_its_totals_are_not(tmp_path):
    with startile.Runtime(cpu=2, home=False, trace_limit=11, clock="virtual") as rt:
        x = rt.zeros(1)
        for i in range(100):
            with rt.label("ab"[i // 60]):
                rt.submit(taking(cpu=1), x)
    rt.trace.save(tmp_path / "t.json")
    for trace in (rt.trace, startile.Trace.load(tmp_path / "t.json")):
        assert ([task.id for task in trace.tasks], trace.dropped) == (list(range(90, 100)), 90)
        assert {label: s.tasks for label, s in trace.summary(by="label").items()} == {
            "a": 60,
            "b": 40,
        }
        assert "dropped its 90 oldest records" in str(trace.summary())
        assert "90 older records were dropped" in trace.to_dot()
        with pytest.raises(startile.ArgumentError, match="from 90 to 99, and it dropped 90"):
            trace.explain(3)
    rt.trace.clear()
    assert (rt.trace.tasks, rt.trace.dropped, rt.trace.summary().tasks) == ([], 0, 0)


def test_neither_the_trace_nor_a_task_keeps_data_alive(rt):
    array = np.zeros(3)
    alive, task = weakref.ref(array), rt.submit(look, rt.register(array))
    task.wait()
    del array
    gc.collect()
    assert alive() is None
