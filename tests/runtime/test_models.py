import contextlib
import sqlite3
import subprocess
import time
import weakref

import pytest

import startile
from harness import Rig, command, increment
from startile.policies import Dmdas
from startile.runtime.models import ModelKey, Models, Store, StoredModel, catalog


@startile.codelet(
    ("rw",), cost=lambda shapes, dtypes, args: startile.Work(flops=shapes[0][0] * 1e9)
)
def work(x):
    pass


def predicted(rig, codelet, size, takes):
    rig.takes[codelet.name] = takes
    rig.submit(codelet, rig.data(size))
    (candidate,) = rig.run()[0].candidates
    return candidate.source, candidate.duration


def test_prior_then_regression_then_history():
    rig = Rig(Dmdas())
    for size in (1, 2, 4):
        assert predicted(rig, work, size, takes=3 * size**2) == ("prior", size)
    for _ in range(3):
        source, seconds = predicted(rig, work, 10, takes=280)
        assert source == "regression"
        assert 280 <= seconds <= 300.001
    assert predicted(rig, work, 10, takes=280) == ("history", pytest.approx(280))


def test_unknown_stays_unknown_and_a_cost_in_seconds_is_a_prior():
    rig = Rig(Dmdas())
    assert predicted(rig, increment, 1, takes=2) == (None, None)
    assert predicted(rig, increment, 1, takes=2) == ("history", 2)
    timed = startile.codelet(("r",), cost=lambda *_: 0.25)(lambda x: None)
    assert predicted(rig, timed, 1, takes=2) == ("prior", 0.25)


def test_a_history_ignores_spikes_and_follows_change():
    rig = Rig(Dmdas())
    seen = [predicted(rig, increment, 1, takes)[1] for takes in [1, 1, 1, 500, 1, 1, 500] * 9]
    assert set(seen[1:]) == {1}
    assert [predicted(rig, increment, 1, takes=4)[1] for _ in range(31)][-1] == 4


def test_a_bucket_shares_a_history_that_scales_with_cost():
    bucketed = startile.codelet(
        ("r",), cost=work.cost, footprint=lambda *_: startile.Bucket("all")
    )(lambda x: None)
    rig = Rig(Dmdas())
    predicted(rig, bucketed, 10, takes=30)
    assert predicted(rig, bucketed, 12, takes=36) == ("history", pytest.approx(36))


def run_once(home, codelet=increment, tasks=1):
    """The source of the first task's prediction."""
    with startile.Runtime(cpu=1, home=home) as rt:
        x = rt.zeros(3)
        for _ in range(tasks):
            rt.submit(codelet, x)
        assert x.read()[0] == tasks
    return rt.trace.tasks[0].candidates[0].source


def test_models_persist_until_the_code_is_edited(tmp_path):
    assert [run_once(tmp_path, tasks=20), run_once(tmp_path, tasks=2)] == [None, "history"]
    assert [model.runs for model in Store(tmp_path).read()] == [22]

    def edited(x):
        x[...] = x + 1

    edited.__name__ = "increment"
    assert run_once(tmp_path, startile.codelet(("rw",))(edited)) is None


def test_home_false_touches_no_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("STARTILE_HOME", str(tmp_path))
    assert [run_once(False), run_once(False)] == [None, None]
    assert list(tmp_path.iterdir()) == []
    assert [run_once(None), run_once(None)] == [None, "history"]


def test_models_are_stored_as_the_run_goes(tmp_path):
    with startile.Runtime(cpu=1, home=tmp_path) as rt:
        rt.submit(increment, rt.zeros(1))
        while not (stored := Store(tmp_path).read()):
            time.sleep(0.05)
    assert stored[0].key.codelet == "increment"


def test_processes_that_share_a_home_lose_no_sample(tmp_path):
    program = """
        import sys, startile
        nothing = startile.codelet((), name="nothing")(lambda: None)
        for _ in range(5):
            with startile.Runtime(cpu=1, home=sys.argv[1]) as rt:
                rt.submit(nothing)
    """
    processes = [subprocess.Popen(command(program, tmp_path)) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert [model.runs for model in Store(tmp_path).read()] == [40]


def execute(statement):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b"garbage" * 999), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "malformed"),
        (execute("PRAGMA user_version = 1"), "version 1; this Startile reads 2. Move that file"),
        (execute("PRAGMA user_version = 7"), "format version 7"),
        (execute("PRAGMA application_id = 1"), "another program"),
        (execute("UPDATE models SET samples = '[-1]'"), "damaged"),
        (execute("UPDATE models SET size = 'x'"), "cannot read"),
        (execute("UPDATE models SET samples = '[1e300, 1e-300]'"), "damaged"),
        (execute(f"UPDATE models SET samples = '[{10**400}]'"), "damaged"),
        (execute(f"UPDATE models SET samples = '{'[' * 10**5}'"), "recursion"),
        (execute("UPDATE models SET count = 1e999"), "damaged"),
        (execute("UPDATE models SET description = x'ff'"), "damaged"),
    ],
)
def test_a_store_that_cannot_be_read_warns_once_and_is_left_alone(tmp_path, damage, message):
    run_once(tmp_path)
    damage(path := Store(tmp_path).path)
    before = path.read_bytes()
    with pytest.warns(startile.StartileWarning, match=message) as warned:
        assert run_once(tmp_path) is None
    assert (len(warned), path.read_bytes()) == (1, before)


def test_a_read_only_store_is_still_read(tmp_path, monkeypatch):
    run_once(tmp_path)
    connect = sqlite3.connect  # File permissions would not stop a test that runs as root.
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, **k: connect(f"file:{path}?mode=ro", uri=True, **k)
    )
    with pytest.warns(startile.StartileWarning, match="readonly"):
        assert run_once(tmp_path) == "history"


def test_a_home_that_cannot_be_made_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(startile.StartileWarning, match="cannot write"):
        run_once(tmp_path / "file" / "home")


def test_a_process_killed_in_the_middle_of_a_write_loses_no_stored_model(tmp_path):
    run_once(tmp_path, tasks=7)
    before = Store(tmp_path).read()
    program = """
        import os, pathlib, sys
        from startile.runtime.models import ModelKey, Store, StoredModel

        def news():
            for i in range(30_000):  # More than SQLite's cache holds, so the file itself changes.
                yield StoredModel(ModelKey(*"abcde"), str(i), "x" * 200, 1.0, [1.0], 1)
            os.kill(os.getpid(), 9)

        Store(pathlib.Path(sys.argv[1])).add(news())
    """
    assert subprocess.run(command(program, tmp_path)).returncode == -9
    assert Store(tmp_path).path.stat().st_size > 1 << 20
    assert Store(tmp_path).read() == before
    assert run_once(tmp_path) == "history"


def test_a_killed_run_keeps_what_it_had_measured(tmp_path):
    program = """
        import sys, startile
        nothing = startile.codelet((), name="nothing")(lambda: None)
        with startile.Runtime(cpu=1, home=sys.argv[1]) as rt:
            while True:
                rt.run(nothing)
    """
    process = subprocess.Popen(command(program, tmp_path))
    try:
        while not (stored := Store(tmp_path).read()):
            time.sleep(0.05)
    finally:
        process.kill()
        process.wait()
    assert Store(tmp_path).read()[0].runs >= stored[0].runs


def test_the_models_in_memory_are_bounded_however_many_codelets_there_are(monkeypatch, tmp_path):
    monkeypatch.setattr(catalog, "_IN_MEMORY", 10)
    models, keys = Models(Store(tmp_path)), [ModelKey(str(i), *"bcde") for i in range(100)]
    first = models.get(keys[0], "f", "")
    first.learn(1.0, 3.0)
    models.unsaved.add(first)
    models.save()
    del first
    kept = [weakref.ref(models.get(key, "f", "").regression) for key in keys]
    assert sum(reference() is not None for reference in kept) == 10
    assert models.get(keys[0], "f", "").seconds == 3


def test_frozen_models_do_not_see_what_is_stored_later(tmp_path):
    store, key = Store(tmp_path), ModelKey(*"abcde")
    before_any = Models(store, frozen=True)
    store.add([StoredModel(key, "f", "", 1.0, [2.0], 1)])
    frozen = Models(store, frozen=True)
    store.add([StoredModel(key, "f", "", 1.0, [9.0, 9.0], 2)])
    assert [m.get(key, "f", "").seconds for m in (before_any, frozen, Models(store))] == [0, 2, 9]
