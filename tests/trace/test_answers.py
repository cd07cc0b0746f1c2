"""Every answer, from Python and from the command line, for a run of each engine."""

import contextlib
import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import startile
from clusters import Cluster
from startile.cli import main
from startile.runtime.trace.sections import printable
from traces import HOSTILE, device, taking, virtual


@pytest.fixture(scope="module", params=["threads", "virtual", "replay", "cluster"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def path(engine, tmp_path_factory):
    path = tmp_path_factory.mktemp(engine) / "run.json"
    with contextlib.ExitStack() as stack:
        if engine == "cluster":
            rt = stack.enter_context(contextlib.closing(Cluster())).runtime(trace_file=path)
        else:
            clock = "virtual" if engine == "virtual" else "wall"
            rt = startile.Runtime(cpu=2, home=False, clock=clock, trace_file=path)
        q = stack.enter_context(rt).register(np.ones((2, 64, 8), np.float32))
        with rt.capture() if engine == "replay" else contextlib.nullcontext() as graph:
            out = startile.attention(q, q, q, causal=True, fuse=False, tile=(32, 32))
        if graph:
            graph.run()
        out.read()
    return path


def printed(capsys, *arguments):
    assert main(["trace", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_summary(engine, path, capsys):
    text, summary = printed(capsys, "summary", path), startile.Trace.load(path).summary()
    assert text == f"{summary}\n"
    assert ("(measured)" in text, "(modelled)" in text) == (engine != "virtual", True)
    figures = json.loads(printed(capsys, "summary", path, "--json"))
    assert (figures["cause"], figures["critical_path"]) == (summary.cause, [*summary.critical_path])
    assert sum(worker["tasks"] for worker in figures["workers"]) == summary.tasks > 10
    assert summary.lower_bound <= summary.makespan
    assert max(summary.peak_bytes.values()) > 0
    assert (summary.bytes_moved > 0) == (engine == "cluster")


def test_explain(engine, path, capsys):
    last = startile.Trace.load(path).tasks[-1]
    assert f"on {last.worker}" in printed(capsys, "explain", path, last.id)
    answer = json.loads(printed(capsys, "explain", path, last.id, "--json"))
    assert answer["task"]["regions"][0]["mode"] == last.regions[0].mode
    assert ("replayed" in answer["why"]) == (engine == "replay")
    assert answer["dependencies"]


def test_simulate(path, capsys, tmp_path):
    text = printed(capsys, "simulate", path, "--policy", "lws", "-o", tmp_path / "lws.json")
    assert "policy dmdas lws" in " ".join(text.split())
    both = json.loads(printed(capsys, "simulate", path, "--policy", "lws", "--json"))
    simulated = startile.Trace.load(tmp_path / "lws.json").summary()
    assert (both["first"]["tasks"], both["second"]["clock"]) == (simulated.tasks, "virtual")
    assert both["second"]["makespan"] == simulated.makespan


def test_report_and_notebook(path, capsys, tmp_path):
    printed(capsys, "report", path, "-o", tmp_path / "page.html")
    trace = startile.Trace.load(path)
    assert (tmp_path / "page.html").read_text() == trace.to_html()
    assert "<iframe" in trace._repr_html_()


def test_table_and_graph(path):
    trace = startile.Trace.load(path)
    table, dot = trace.to_pandas(), trace.to_dot()
    assert list(table.index) == [task.id for task in trace.tasks]
    assert table["duration"].sum() == pytest.approx(trace.summary().busy)
    assert set(table.index[table["critical"]]) == set(trace.summary().critical_path)
    assert all(f" {id} -> {task.id};" in dot for task in trace.tasks for id in task.dependencies)


@pytest.fixture
def hostile(tmp_path):
    with virtual(cpu=0, devices=[device(HOSTILE, 1, 1e3)]) as rt, rt.label(HOSTILE):
        x, work = rt.register(np.zeros(1)), taking(HOSTILE, **{HOSTILE: 1})
        rt.submit(work, x, tag=HOSTILE, group=HOSTILE)
        rt.submit(work, x)
    rt.trace.save(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_names_stay_text_on_a_terminal(hostile, capsys):
    for command in (["summary"], ["explain", 0], ["explain", 1], ["simulate"]):
        text = printed(capsys, command[0], hostile, *command[1:])
        assert text.replace("\n", "").isprintable()
        assert "[red]\\x1b[31m" in text or command == ["simulate"]
    assert json.loads(printed(capsys, "explain", hostile, 0, "--json"))["task"]["label"] == HOSTILE
    assert startile.Trace.load(hostile).to_pandas()["label"][0] == HOSTILE


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_names_stay_text_in_graphviz(hostile):
    dot = startile.Trace.load(hostile).to_dot().encode()
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, check=True).stdout
    assert f"1: {printable(HOSTILE)}" in ElementTree.fromstring(svg).itertext()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("summary absent.json", "cannot read absent.json"),
        ("explain run.json 7", "no task 7"),
        ("explain run.json seven", "Invalid value"),
        ("simulate run.json --policy best", "best"),
        ("simulate run.json --machine run.json", "run.json"),
        ("simulate short.json", "the trace dropped"),
        ("simulate run.json -o run.json", "would overwrite"),
        ("report run.json -o ./run.json", "would overwrite"),
        ("report run.json -o absent/page.html", "cannot write"),
        ("report run.json", "--output"),
    ],
)
def test_a_mistake_gives_one_line(hostile, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(hostile.parent)
    with virtual(cpu=1, trace_limit=0) as rt:
        rt.submit(taking(cpu=1), rt.zeros(1))
    rt.trace.save("short.json")
    before = hostile.read_bytes()
    assert main(["trace", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert (message in line, hostile.read_bytes()) == (True, before)


def test_the_bare_command_lists_its_parts(capsys):
    assert "simulate" in printed(capsys)


def test_without_pandas(rt, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(startile.UnsupportedError, match="pandas extra"):
        rt.trace.to_pandas()


def test_compare_shows_what_changed(capsys, tmp_path):
    for name, seconds in (("a", 1), ("b", 4)):
        with virtual(cpu=2) as rt:
            for label, codelet in (
                ("same", taking("x", cpu=2)),
                ("grew", taking("y", cpu=seconds)),
            ):
                with rt.label(label):
                    rt.submit(codelet, rt.zeros(1))
        rt.trace.save(tmp_path / name)
    text = " ".join(printed(capsys, "compare", tmp_path / "a", tmp_path / "b").split())
    assert all(f"{name} 1 s in 1 task 4 s in 1 task +3 s" in text for name in ("y", "grew"))
    figures = json.loads(printed(capsys, "compare", tmp_path / "a", tmp_path / "b", "--json"))
    assert [change["name"] for change in figures["labels"]] == ["grew", "same"]
    growth = sum(b - a for a, b in (change["seconds"] for change in figures["causes"]))
    assert growth == pytest.approx(2, rel=1e-3)


def test_simulate_loads_a_users_policy(capsys, tmp_path):
    with virtual(cpu=1) as rt:
        for _ in range(3):
            rt.submit(taking(cpu=1), rt.zeros(1))
    rt.trace.save(file := tmp_path / "run.json")
    (source := tmp_path / "mine.py").write_text(
        "class Stack(list):\n"
        "    def push(self, task, view): self.append(task)\n"
        "    def pop(self, worker, view): return super().pop() if self else None\n"
    )
    printed(capsys, "simulate", file, "--policy", f"{source}:Stack", "-o", tmp_path / "new.json")
    tasks = startile.Trace.load(tmp_path / "new.json").tasks
    assert tasks[2].start < tasks[1].start
    assert "lws" in printed(capsys, "simulate", file, "--policy", "startile.policies:Lws")
    assert main(["trace", "simulate", str(file), "--policy", f"{source}:Missing"]) != 0
    assert "gives no policy: KeyError: 'Missing'" in capsys.readouterr().err
