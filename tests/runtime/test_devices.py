"""Devices from outside, their links and meters, BLAS's threads, and the watchdog."""

import json
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

import startile
from harness import ROOT, Gate, device, increment, look, python
from own_device import Card, gemm
from startile.cli import main
from startile.runtime.engines import blas
from startile.runtime.memory import calibration
from startile.runtime.models import Store


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package that offers three devices, as pip would have left it."""
    (folder := tmp_path / "toy-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "[startile.devices]\ncard = own_device:Card\nlost = nowhere:Card\nodd = builtins:dict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("STARTILE_HOME", str(tmp_path / "home"))


def multiply(rt, times=1):
    a, c = rt.register(np.eye(4)), rt.zeros((4, 4))
    for _ in range(times):
        rt.run(gemm, a, a, c, on="card")
    return c.read()


def test_a_device_is_reached_by_its_entry_point(installed, capsys):
    with startile.Runtime(devices=["card"], home=False) as rt:
        assert np.array_equal(multiply(rt), np.eye(4))
    for name, message in [
        ("cart", "installed: card, lost, odd"),
        ("lost", "could not start: ModuleNotFoundError"),
        ("odd", "not a Device"),
    ]:
        with pytest.raises(ValueError, match=message):
            startile.Runtime(devices=[name])
    assert main(["machine", "--device", "card"]) == 0
    assert "toy card" in capsys.readouterr().out
    assert main(["machine", str(ROOT / "examples/cluster.toml"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["devices"]) == 64 * 9


def test_bad_devices():
    for fields, message in [
        ({"workers": 0}, "workers"),
        ({"flops_per_second": 0}, "above"),
        ({"memory_bytes": 100}, "both"),
        ({"node": "elsewhere"}, "node"),
    ]:
        good = {"workers": 1, "flops_per_second": 1, "bytes_per_second": 1}
        with pytest.raises(ValueError, match=message):
            startile.Device("a", "a", "a", **good | fields)
    with pytest.raises(ValueError, match="called 'card'"):
        startile.Runtime(devices=[Card(), Card()])


def test_a_meter_teaches_an_energy_model_that_is_stored(tmp_path):
    class Metered(Card):
        readings = iter(range(0, 1000, 3))

        def read_meter(self):
            return next(self.readings)

    for expected in (None, pytest.approx(3)):
        with startile.Runtime(cpu=1, devices=[Metered()], home=tmp_path) as rt:
            multiply(rt, times=2)
        task = rt.trace.tasks[0]
        assert (task.energy, task.energy_measured, task.candidates[0].energy) == (3, True, expected)
        assert rt.trace.summary().energy == 6


def test_calibrate_stores_links_and_models_that_are_then_used(installed, capsys, tmp_path):
    assert main(["calibrate", "--device", "card", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {"flash", "decode", "qk", "softmax", "pv", "merge", "backward"} <= set(found["codelets"])
    assert {*found["measured_links"], *found["refused_links"]} == {"disk", "toy card"}
    assert set(Store(tmp_path / "home").read_links()) == set(found["measured_links"])

    Store(tmp_path / "home").set_links({"toy card": startile.Link(1.0, 128.0)})
    with startile.Runtime(devices=["card"]) as rt:
        multiply(rt)
        startile.attention(*np.ones((3, 5, 700, 48), "f4"))
    fetch = next(t for t in rt.trace.transfers if t.source == "host")
    assert fetch.end - fetch.start < fetch.predicted == 2
    assert rt.trace.tasks[-1].candidates[0].source in ("regression", "history")

    assert main(["models", "flash", "--plot"]) == 0
    rows = [row for row in capsys.readouterr().out.splitlines() if row.startswith("|")]
    columns = [row.index("o") for row in rows]
    assert columns == sorted(columns)
    assert columns[-1] > columns[0] + 10
    assert main(["models", "flash", "--reset"]) == 0
    assert (main(["models", "flash"]), main(["models", "qk"])) == (2, 0)
    assert main(["models", "--reset"]) == 0
    assert (Store(tmp_path / "home").read(), Store(tmp_path / "home").read_links()) == ([], {})


def test_timings_that_no_link_could_give_are_refused():
    link = startile.Link(1e-5, 1e9)
    honest = {size: link.seconds(size) for size in (256, 1 << 16, 1 << 20, 1 << 24)}
    fitted = calibration.fit(honest, link)
    assert (fitted.latency_seconds, fitted.bytes_per_second) == pytest.approx((1e-5, 1e9))
    assert "took no longer" in calibration.fit(dict.fromkeys(honest, 1e-6), link)
    assert "the other sizes say" in calibration.fit(honest | {1 << 20: 1.0}, link)
    assert "declares 1e+12" in calibration.fit(honest, startile.Link(0, 1e12))


def blas_threads():
    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


def test_blas_has_its_share_inside_codelets_and_everything_outside(monkeypatch):
    monkeypatch.setattr(startile.runtime.engines.assembly, "usable_cores", lambda: 4)
    seen = []
    spy = startile.codelet(())(lambda: seen.append(blas_threads()))
    with threadpoolctl.threadpool_limits(4, "blas"):
        for workers in (1, 2, 8):
            with startile.Runtime(cpu=workers, home=False) as rt:
                rt.submit(spy).wait()
                assert blas_threads() == {4}
        with threadpoolctl.threadpool_limits(3, "blas"):  # The user has not lost control.
            assert blas_threads() == {3}
    assert seen == [{4}, {2}, {1}]


def test_a_blas_that_counts_by_thread_is_limited_in_each_worker(rt, monkeypatch):
    counts = threading.local()
    mkl = SimpleNamespace(
        internal_api="mkl",
        get_num_threads=lambda: getattr(counts, "threads", 9999),
        set_num_threads=lambda threads: setattr(counts, "threads", threads),
    )
    monkeypatch.setattr(blas, "_libraries", lambda: [blas._library(mkl)])
    barrier, seen = threading.Barrier(2, timeout=30), []
    spy = startile.codelet(())(lambda: seen.append((barrier.wait(), mkl.get_num_threads())[1]))
    for task in (rt.submit(spy), rt.submit(spy)):
        task.wait()
    assert max(seen) < 9999 == mkl.get_num_threads()


def test_the_watchdog_says_who_waits_for_what_once():
    gate, commuting = Gate("commute"), startile.codelet(("commute",), name="other")(lambda x: None)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with startile.Runtime(cpu=1, home=False, watchdog=0.05) as rt:
            x, y = rt.zeros(1), rt.zeros(3)
            with y.acquire("w"):
                rt.submit(gate.codelet, x)
                assert gate.entered.wait(30)
                tasks = [(commuting, x), (look, x), (increment, y), (increment, rt.zeros(1))]
                for task in tasks:
                    rt.submit(*task)
                lines = rt.status().splitlines()
                while not warned:
                    time.sleep(0.01)
                time.sleep(0.15)
                assert len(warned) == 1
                gate.opened.set()
            rt.wait()
            assert rt.status() == "nothing is unfinished"
    assert "task 0 (gate) has run on cpu:0 for" in str(warned[0].message)
    held = "the acquire('w') of float64[3] by thread 'MainThread'"
    assert lines[0].startswith(f"{held} has held its data for")
    assert lines[2:] == [
        "task 1 (other) waits for its turn after task 0 (gate), with which it commutes",
        "task 2 (look) waits for task 0 (gate), task 1 (other)",
        f"task 3 (increment) waits for {held}",
        "task 4 (increment) waits for a worker",
    ]


def test_a_blas_that_a_codelet_loads_is_limited_too():
    result = python("""
        import startile, threadpoolctl
        startile.runtime.engines.assembly.usable_cores = lambda: 1

        @startile.codelet(("rw",))
        def late(x):
            import scipy.linalg
            x[0] = max(one["num_threads"] for one in threadpoolctl.threadpool_info())

        with startile.Runtime(cpu=1, home=False) as rt:
            x = rt.zeros(1)
            with x.acquire("w"):
                rt.submit(late, x), rt.submit(late, x)
            print(x.read())
    """)
    assert result.stdout == "[1.]\n", result.stderr


def test_a_newcomers_slips_say_what_to_write():
    with pytest.raises(TypeError, match=r"rt\.submit\(increment, "):
        increment(np.zeros(1))
    with pytest.raises(ValueError, match=r"startile\.Photonic\(preset\)"):
        startile.Runtime(devices=["photonic"])
    with pytest.raises(TypeError, match=r"put card in \[brackets\]"):
        startile.Runtime(devices=device("card"))


def test_a_machine_file_gives_a_link_its_energy(tmp_path):
    (path := tmp_path / "machine.toml").write_text(
        '[[device]]\nkind = "card"\nstand_in = "cpu"\nflops_per_second = 1e9\n'
        'bytes_per_second = 1e9\nmemory_bytes = "1MiB"\n'
        "link = { latency_seconds = 0, bytes_per_second = 1e9, joules_per_byte = 0.25 }"
    )
    touch = startile.codelet(("rw",), name="touch", cost=lambda *_: 1.0)(lambda x: None)
    with startile.Runtime(clock="virtual", machine=path, home=False) as rt:
        rt.submit(touch, rt.register(np.ones(100)))
    assert rt.trace.summary().link_energy == 0.25 * 2 * 800
