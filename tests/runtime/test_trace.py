import gc
import json
import weakref

import numpy as np
import pytest

import startile
from harness import Rig, copy, explode, increment, look
from startile.policies import Dmdas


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
    assert rig.trace.summary(by="kind") == {"cpu": whole}
    assert rig.trace.summary(by="codelet")["metered"].energy == 0.5
    with pytest.raises(ValueError, match="colour"):
        rig.trace.summary(by="colour")


def test_the_trace_is_bounded_and_its_totals_are_not(tmp_path):
    with startile.Runtime(cpu=2, home=False, trace_limit=10) as rt:
        x = rt.zeros(1)
        for i in range(100):
            with rt.label("ab"[i // 60]):
                rt.submit(increment, x)
    rt.trace.save(tmp_path / "t.json")
    for trace in (rt.trace, startile.Trace.load(tmp_path / "t.json")):
        assert ([task.id for task in trace.tasks], trace.dropped) == (list(range(90, 100)), 90)
        assert {label: s.tasks for label, s in trace.summary(by="label").items()} == {
            "a": 60,
            "b": 40,
        }
    rt.trace.clear()
    assert (rt.trace.tasks, rt.trace.dropped, rt.trace.summary().tasks) == ([], 0, 0)


def test_neither_the_trace_nor_a_task_keeps_data_alive(rt):
    array = np.zeros(3)
    alive, task = weakref.ref(array), rt.submit(look, rt.register(array))
    task.wait()
    del array
    gc.collect()
    assert alive() is None


@pytest.fixture
def saved(rt, tmp_path):
    x, y = rt.zeros(4), rt.empty(4)
    with rt.label('</script> "é" \n \ud800'):
        rt.submit(metered, x, y, group=("a", 1))
    y.read()
    rt.submit(explode, x)
    rt.submit(copy, x, y, group=7)
    with pytest.raises(startile.TaskError):
        rt.wait()
    rt.trace.save(path := tmp_path / "run.json")
    return path


def test_a_saved_trace_loads_whole(rt, saved, tmp_path):
    loaded = startile.Trace.load(saved)
    assert (loaded.tasks, loaded.acquires) == (rt.trace.tasks, rt.trace.acquires)
    assert loaded.summary(by="label") == rt.trace.summary(by="label")
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_saved_again_by_an_editor_loads(rt, saved, encoding):
    saved.write_text(json.dumps(json.loads(saved.read_text()), indent=2), encoding, newline="\r\n")
    assert startile.Trace.load(saved).tasks == rt.trace.tasks


def test_the_file_is_chrome_trace_events(rt, saved):
    events = json.loads(saved.read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    event, task = next(e for e in events if e["name"] == "metered"), rt.trace.tasks[0]
    assert (event["ph"], rows[event["tid"]]) == ("X", task.worker)
    assert (event["ts"], event["ts"] + event["dur"]) == pytest.approx(
        (task.start * 1e6, task.end * 1e6)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: '{"traceEvents": []}', "not a Startile trace"),
        (lambda text: "[1]", "not a Startile trace"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "version 2"),
        (lambda text: text.replace('"priority":0', '"priority":"high"'), "damaged"),
        (lambda text: text.replace('"regions"', '"other"'), "damaged"),
    ],
)
def test_a_bad_file_is_named(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(startile.FileError, match=message):
        startile.Trace.load(saved)


def test_missing_files_and_folders(rt, tmp_path):
    for use in (startile.Trace.load, rt.trace.save):
        with pytest.raises(startile.FileError, match="No such file"):
            use(tmp_path / "absent" / "run.json")
