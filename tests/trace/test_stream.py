import gzip
import json

import numpy as np
import pytest

import startile
from harness import increment, python
from startile.runtime.trace import recorder
from traces import device, taking, virtual


def run(rt, count):
    work, x = taking(card=1), rt.register(np.zeros(2))
    for _ in range(count):
        rt.submit(work, x)
    rt.wait()


def streaming(path, **settings):
    return virtual(cpu=0, devices=[device("card", 1, 16, watts=1)], trace_file=path, **settings)


def test_a_stream_has_all_that_the_trace_has(tmp_path):
    with streaming(tmp_path / "run.json") as rt:
        run(rt, 5)
    loaded = startile.Trace.load(tmp_path / "run.json")
    assert loaded.complete
    assert (loaded.tasks, loaded.transfers) == (rt.trace.tasks, rt.trace.transfers)
    assert str(loaded.summary()) == str(rt.trace.summary())


def test_it_keeps_what_the_trace_drops_and_never_lags_far(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_UNWRITTEN", 10)
    with streaming(path := tmp_path / "run.json", trace_limit=3) as rt:
        run(rt, 50)
        early = startile.Trace.load(path)
    assert (early.complete, len(early.tasks) >= 40) == (False, True)
    assert startile.Trace.load(path).simulate().summary().tasks == 50


def test_a_write_torn_at_any_byte_loses_only_its_last_line(tmp_path):
    with streaming(path := tmp_path / "run.json") as rt:
        run(rt, 1)
        rt._engine.recorder.flush()
        before = path.read_bytes()
        run(rt, 2)
        rt._engine.recorder.flush()
        after = path.read_bytes()
    assert json.loads(before)["traceEvents"]
    counts = []
    for cut in (*range(len(before) - 5, len(before) + 3), *range(len(before), len(after), 37)):
        path.write_bytes(after[:cut] + before[cut:] + b"\0" * (cut % 2))
        counts.append(len(startile.Trace.load(path).tasks))
    assert (min(counts), max(counts)) == (1, 3)


@pytest.mark.parametrize(
    "save_again",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(f"{text}é".encode()[:-1]),
    ],
)
def test_a_torn_stream_that_was_saved_again_opens(tmp_path, save_again):
    with streaming(path := tmp_path / "run.json") as rt:
        run(rt, 3)
        rt._engine.recorder.flush()
        torn = path.read_text()[:-20]
    path.write_bytes(save_again(torn))
    assert startile.Trace.load(path).tasks == rt.trace.tasks


def test_what_was_written_before_a_crash_opens(tmp_path):
    program = """
        import os, sys, time, startile
        rt = startile.Runtime(trace_file=sys.argv[1])
        x, step = rt.zeros(1), startile.codelet(("rw",))(lambda x: None)
        while startile.Trace.load(sys.argv[1]).tasks_run < 20:
            rt.submit(step, x)
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """
    assert python(program, tmp_path / "run.json").returncode == -9
    summary = startile.Trace.load(tmp_path / "run.json").summary()
    assert summary.tasks >= 20
    assert "The trace is incomplete" in str(summary)


def test_a_full_disk_ends_the_stream_and_not_the_run(tmp_path):
    program = """
        import resource, sys, startile
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        @startile.codelet(("rw",))
        def step(x): x += 1
        with startile.Runtime(trace_file=sys.argv[1], home=False) as rt:
            x = rt.zeros(1)
            for _ in range(200):
                rt.submit(step, x)
            print(x.read())
    """
    result = python(program, tmp_path / "run.json", PYTHONDONTWRITEBYTECODE="1")
    assert (result.stdout, "stops early" in result.stderr) == ("[200.]\n", True)
    loaded = startile.Trace.load(tmp_path / "run.json")
    assert (loaded.complete, 0 < loaded.tasks_run < 200) == (False, True)


def test_trace_file_must_be_a_file_name():
    with pytest.raises(startile.ArgumentTypeError, match="trace_file must be a file name"):
        virtual(trace_file=3)


def test_saving_over_a_runtimes_own_trace_file_loses_no_record(tmp_path):
    path = tmp_path / "run.json"
    with startile.Runtime(cpu=1, home=False, trace_file=path, trace_limit=1) as rt:
        x = rt.zeros(1)
        for _ in range(3):
            rt.run(increment, x)
        rt.trace.save(path)
        assert len(startile.Trace.load(path).tasks) == 3
        rt.run(increment, x)
    assert len(startile.Trace.load(path).tasks) == 4
