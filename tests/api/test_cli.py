import contextlib
import json
import os
import pickle
import pty
import signal
import subprocess

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import startile
from harness import command
from oracle import DTYPES, assert_accurate, random_qkv
from startile._attention import Call
from startile.cli import main


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, **arrays):
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    elif path.endswith(".safetensors"):
        safetensors.numpy.save_file(arrays, path)
    else:
        os.mkdir(path)
        for name, array in arrays.items():
            np.save(f"{path}/{name}.npy", array)


def load_out(path, dtype):
    if path.endswith(".safetensors"):
        tensor = safetensors.torch.load_file(path)["out"]
        assert str(tensor.dtype) == f"torch.{dtype}"
        return tensor.double().numpy().astype(dtype)
    return (np.load(path)["out"] if path.endswith(".npz") else np.load(f"{path}/out.npy")).view(
        dtype
    )


def save_qkv(path="in.npz", **shape):
    q, k, v = random_qkv(**shape)
    save(path, q=q, k=k, v=v)
    return q, k, v


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("output", ["out.npz", "out.safetensors", "out"])
@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_every_format_to_every_format(source, output, dtype):
    q, k, v = save_qkv(source, dtype=dtype)
    assert main(["run", source, "-o", output, "--causal"]) == 0
    assert_accurate(load_out(output, dtype), None, q, k, v, causal=True)
    assert set(os.listdir()) == {source, output}
    if os.path.isfile(output):
        open("usual", "x").close()
        assert os.stat(output).st_mode == os.stat("usual").st_mode


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
@pytest.mark.parametrize("names", ["Q K V", "query key value", "QUERY Key v"])
def test_other_names_and_bystanders(source, names):
    arrays = random_qkv()
    save(source, **dict(zip(names.split(), arrays, strict=True)), tokens=np.arange(3))
    assert main(["run", source, "-o", "out.npz"]) == 0
    assert_accurate(load_out("out.npz", "f4"), None, *arrays)


def test_files_saved_in_other_ways():
    q, k, v = random_qkv()
    odd = {"q": np.asfortranarray(q), "k": k.astype(">f4"), "v": v}
    np.savez_compressed("packed.npz", **odd, notes=np.array([{"never": "read"}]))
    os.rename("packed.npz", "packed.bin")
    save("a folder é", **odd)
    tensors = {"q": torch.from_numpy(q), "k": torch.from_numpy(k), "v": torch.from_numpy(v)}
    safetensors.torch.save_file(tensors, "torch.safetensors", metadata={"format": "pt"})
    for source in ("packed.bin", "a folder é", "torch.safetensors"):
        assert main(["run", source, "-o", "OUT.NPZ"]) == 0
        assert_accurate(np.load("OUT.NPZ")["out"], None, q, k, v)


def test_options_reach_the_call(capsys):
    q, k, v = random_qkv(batch=2, queries=9, keys=12)
    save("in", **{name: x.swapaxes(1, 2) for name, x in zip("qkv", (q, k, v), strict=True)})
    flags = "--causal --q-offset 3,-1 --scale 0.3 --layout blhd --tile 4,5 --no-fuse"
    flags += " --cpu 3 --policy eager"
    assert main(["run", "in", "-o", "in", "--trace", "t.json", "--json", *flags.split()]) == 0
    assert_accurate(
        load_out("in", "f4").swapaxes(1, 2), None, q, k, v, causal=True, q_offset=[3, -1], scale=0.3
    )
    trace = startile.Trace.load("t.json")
    assert (trace.policy, trace.devices[0].workers, trace.tasks[0].codelet) == ("eager", 3, "qk")
    assert json.loads(capsys.readouterr().out)["tasks"] == len(trace.tasks)


@pytest.fixture
def refused(capsys):
    def check(arguments, message):
        before = sorted(os.listdir())
        assert main(arguments.split()) == 2
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        assert message in printed.err
        assert sorted(os.listdir()) == before

    return check


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.npz -o out.npz", "No such file"),
        ("run in.npz", "--output"),
        ("run in.npz -o out.txt", "cannot tell a format"),
        ("run in.npz -o absent/out.npz", "cannot write"),
        ("run in.npz -o absent/out", "cannot make the folder"),
        ("run in.npz -o ./in.npz", "would overwrite"),
        ("run in.npz -o out.npz --trace in.npz", "would overwrite"),
        ("run in.npz -o out.npz --trace absent/t.json", "cannot write"),
        ("run in.npz -o out.npz --casual", "--casual"),
        ("run in.npz -o out.npz --tile 4x4", "4x4"),
        ("run in.npz -o out --layout thd", "thd"),
        ("run in.npz -o out.npz --cpu 0", "cpu"),
        ("run in.npz -o out.npz --policy fastest", "fastest"),
        ("demo --trace absent/t.json", "cannot write"),
        ("run in.npz -o -", "cannot tell a format"),
        ("run in.npz -o res --trace res", "would overwrite"),
        ("run in.npz -o out.npz --q-offset 3", "--causal"),
        (f"run in.npz -o {'x' * 300}.npz", "too long"),
        ("walk", "walk"),
    ],
)
def test_bad_command_lines(refused, arguments, message):
    save_qkv()
    refused(arguments, message)


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_truncated_files(refused, source):
    save_qkv(source)
    file = "in/k.npy" if source == "in" else source
    for size in (os.path.getsize(file) - 1, 700, 40, 12):
        os.truncate(file, size)
        refused(f"run {source} -o out.npz", "truncated")


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_damaged_headers_never_crash(source, capsys, tmp_path):
    save_qkv(source, queries=2, size=2)
    file, rng = tmp_path / ("in/q.npy" if source == "in" else source), np.random.default_rng(0)
    whole = np.frombuffer(file.read_bytes(), np.uint8)
    for _ in range(150):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        file.write_bytes(damaged.tobytes())
        assert main(["run", source, "-o", "out.npz"]) in (0, 2)


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def test_pickles_are_refused_unopened(refused, tmp_path):
    objects = dict.fromkeys("qkv", np.array([Bomb()]))
    save("in.npz", **objects)
    save("in", **objects)
    (tmp_path / "plain.npz").write_bytes(pickle.dumps(Bomb()))
    torch.save({"q": Bomb()}, "model.pt")
    for source in ("in.npz", "in", "plain.npz", "model.pt"):
        refused(f"run {source} -o out.npz", "pickle")


def test_wrong_contents(refused, tmp_path):
    q, k, v = random_qkv()
    save("two.npz", **{"q": q, "k": k, "\x1b[2J\nx": v})
    refused("run two.npz -o out.npz", "no array named v or value")
    save("twice.npz", q=q, Query=q, k=k, v=v)
    refused("run twice.npz -o out.npz", "more than one query")
    save("ints.safetensors", q=q.astype("i4"), k=k, v=v)
    refused("run ints.safetensors -o out.npz", "I32")
    save("mixed", q=q.astype(ml_dtypes.bfloat16), k=k, v=v)
    refused("run mixed -o out.npz", "one dtype")
    refused("run mixed/q.npy -o out.npz", "holds one array")
    (tmp_path / "empty.npz").touch()
    refused("run empty.npz -o out.npz", "empty")


@pytest.mark.parametrize("output", ["out.npz", "out.safetensors", "out"])
def test_an_interrupted_run_leaves_the_old_output_or_none(output, monkeypatch):
    save_qkv()

    def interrupted():
        with monkeypatch.context() as patch:
            patch.setattr(Call, "run", lambda self, out: signal_interrupt())
            return main(["run", "in.npz", "-o", output, "--scale", "9"])

    def signal_interrupt():
        raise KeyboardInterrupt

    assert interrupted() == 130
    assert os.listdir() == ["in.npz"]
    assert main(["run", "in.npz", "-o", output]) == 0
    old = load_out(output, "float32")
    assert interrupted() == 130
    assert np.array_equal(load_out(output, "float32"), old)


def test_a_long_run_shows_a_progress_bar_on_a_terminal():
    save_qkv()
    program = """
        import sys, time
        from startile._attention import Call
        from startile.cli import main

        run = Call.run
        Call.run = lambda self, out: (run(self, out), time.sleep(2))[0]
        sys.exit(main("run in.npz -o out.npz".split()))
    """
    ours, theirs = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(command(program), stderr=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b"100%" in shown


def test_demo_then_models(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("STARTILE_HOME", str(tmp_path / "home"))
    assert main(["models"]) == 0
    assert "No cost models" in capsys.readouterr().out
    assert main(["demo"]) == 0
    assert "Both match" in capsys.readouterr().out
    every = {"qk", "softmax", "pv", "merge", "flash"}
    assert {task.codelet for task in startile.Trace.load("startile-demo.json").tasks} == every
    assert main(["models", "--json"]) == 0
    assert {model["codelet"] for model in json.loads(capsys.readouterr().out)} == every


def test_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr("startile.cli.demo.attention", lambda q, *_, **__: q)
    assert main(["demo"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_models_prints_names_as_text(capsys, tmp_path, monkeypatch, refused):
    monkeypatch.setenv("STARTILE_HOME", str(tmp_path / "home"))
    with startile.Runtime() as rt:
        rt.submit(startile.codelet((), name="[red]:smile:\x1b[2J")(lambda: None))
    assert main(["models"]) == 0
    assert "[red]:smile:\\x1b[2J" in capsys.readouterr().out
    (tmp_path / "home" / "models.sqlite").write_text("not a database")
    refused("models", "models.sqlite")


def test_machine(capsys):
    assert main(["machine", "--json"]) == 0
    (cpu,) = json.loads(capsys.readouterr().out)["devices"]
    assert main(["machine"]) == 0
    assert cpu["model"] in capsys.readouterr().out


def test_a_lone_npy_output_and_a_trace_inside_a_new_folder():
    arrays = save_qkv()
    assert main(["run", "in.npz", "-o", "result.npy"]) == 0
    assert_accurate(np.load("result.npy"), None, *arrays)
    assert main(["run", "in.npz", "-o", "new", "--trace", "new/t.json"]) == 0
    assert sorted(os.listdir("new")) == ["out.npy", "t.json"]


def test_a_terminated_run_leaves_nothing(monkeypatch):
    save_qkv()
    monkeypatch.setattr(Call, "run", lambda self, out: signal.raise_signal(signal.SIGTERM))
    assert main(["run", "in.npz", "-o", "new"]) == 130
    assert os.listdir() == ["in.npz"]
