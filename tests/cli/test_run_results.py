"""`startile run`: what it writes, and what it may never replace."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from harness import python
from oracle import assert_accurate, random_qkv
from runs import load_out, save, save_qkv
from startile._ops.call import Call
from startile.cli import main


@pytest.mark.parametrize(("dtype", "lse_dtype"), [("float16", "float32"), ("float64", "float64")])
@pytest.mark.parametrize("output", ["out.npz", "out.safetensors", "out", "in"])
def test_the_lse_goes_beside_the_output(output, dtype, lse_dtype, capsys):
    arrays = save_qkv("in", dtype=dtype)
    for _ in range(2):  # A run may replace the results of the one before.
        assert main(["run", "in", "-o", output, "--lse", "--json"]) == 0
        assert os.path.isfile(json.loads(capsys.readouterr().out)["lse"])
    assert_accurate(load_out(output, dtype), load_out(output, lse_dtype, "lse"), *arrays)


def test_no_output_replaces_an_array_that_the_run_reads(refused):
    q, k, v = random_qkv()
    save("in", q=q, k=k, v=v, lse=np.zeros(33, "f4"))
    save("other", out=np.zeros(33, "f4"))
    os.symlink("other/out.npy", "link.npy")
    for flags in (
        "-o in/k.npy",
        "-o in --lse --bias lse",
        "-o other --bias other/out.npy",
        "-o other/out.npy --bias link.npy",
        "-o link.npy --bias other/out.npy",
        "-o out.npz --bias link.npy --trace other/out.npy",
    ):
        refused(f"run in {flags}", "would overwrite")


@pytest.mark.parametrize("output", ["out.npz", "out.safetensors", "out"])
def test_an_interrupted_run_leaves_the_old_output_or_none(output, monkeypatch):
    save_qkv()

    def interrupted():
        with monkeypatch.context() as patch:
            patch.setattr(Call, "forward", lambda self, out: signal_interrupt())
            return main(["run", "in.npz", "-o", output, "--scale", "9", "--lse"])

    def signal_interrupt():
        raise KeyboardInterrupt

    assert interrupted() == 130
    assert os.listdir() == ["in.npz"]
    assert main(["run", "in.npz", "-o", output]) == 0
    old = load_out(output, "float32")
    assert interrupted() == 130
    assert np.array_equal(load_out(output, "float32"), old)


def test_a_lone_npy_output_and_a_trace_inside_a_new_folder():
    arrays = save_qkv()
    assert main(["run", "in.npz", "-o", "result.npy"]) == 0
    assert_accurate(np.load("result.npy"), None, *arrays)
    assert main(["run", "in.npz", "-o", "new", "--trace", "new/t.json"]) == 0
    assert sorted(os.listdir("new")) == ["out.npy", "t.json"]


@pytest.mark.parametrize("ignored", [False, True], ids=["default", "nohup"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_a_terminated_run_leaves_nothing(monkeypatch, request, number, ignored):
    save_qkv()
    previous = signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, previous))
    monkeypatch.setattr(Call, "forward", lambda self, out: (signal.raise_signal(number), None))
    assert main(["run", "in.npz", "-o", "new"]) == (0 if ignored else 130)
    assert sorted(os.listdir()) == ["in.npz", *["new"] * ignored]


def test_an_empty_output_name_is_not_the_current_folder(capsys):
    save_qkv()
    assert main(["run", "in.npz", "-o", ""]) == 2
    assert "it is empty" in capsys.readouterr().err


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_no_output_replaces_a_file_that_an_option_reads(refused):
    save_qkv()
    save("m.npz", m=np.ones(33, bool))
    for flags in ("--mask m.npz", "--padding-mask m.npz:m"):
        refused(f"run in.npz -o m.npz {flags}", "would overwrite m.npz")


@pytest.mark.parametrize("output", ["copy", "copy/out.npy"])
def test_a_run_without_the_lse_removes_that_of_an_earlier_run(output):
    arrays = save_qkv()
    assert main(["run", "in.npz", "-o", "results", "--lse", "--causal"]) == 0
    shutil.copytree("results", "copy", copy_function=shutil.copyfile)
    Path("copy/notes.txt").touch()
    assert main(["run", "in.npz", "-o", output]) == 0
    assert sorted(os.listdir("copy")) == ["notes.txt", "out.npy"]
    assert_accurate(load_out("copy", "f4"), None, *arrays)


def test_a_run_replaces_the_files_that_it_writes_whoever_wrote_them():
    arrays = save_qkv()
    os.mkdir("results")
    for name in ("out", "lse"):
        np.save(f"results/{name}.npy", [1])
    assert main(["run", "in.npz", "-o", "results", "--lse"]) == 0
    assert_accurate(np.load("results/out.npy"), np.load("results/lse.npy"), *arrays)


def test_a_run_into_a_folder_removes_no_file_of_the_users(refused):
    save_qkv()
    assert main(["run", "in.npz", "-o", "results", "--lse"]) == 0
    np.save("results/lse.npy", np.load("results/lse.npy") * 2)
    before = contents("results")
    refused("run in.npz -o results", "results/lse.npy is not marked as Startile's")
    assert contents("results") == before


def test_nor_one_that_appears_during_the_run(monkeypatch):
    save_qkv()
    monkeypatch.setattr(Call, "forward", lambda self, out: (np.save("new/lse.npy", [1]), None))
    assert main(["run", "in.npz", "-o", "new"]) == 2
    assert (os.listdir("new"), np.load("new/lse.npy")) == (["lse.npy"], 1)


def test_a_file_that_is_named_as_the_output_is_replaced_and_its_neighbours_stay(refused):
    arrays = save_qkv()
    save("mine", other=[1], lse=[2])
    refused("run in.npz -o mine/out.npy", "mine/lse.npy is not marked as Startile's")
    assert main(["run", "in.npz", "-o", "mine/other.npy"]) == 0
    assert_accurate(np.load("mine/other.npy"), None, *arrays)
    assert np.load("mine/lse.npy") == 2


def test_an_earlier_lse_that_the_run_reads_is_not_removed(refused):
    save_qkv()
    assert main(["run", "in.npz", "-o", "results", "--lse"]) == 0
    before = contents("results")
    for output in ("results", "results/out.npy"):
        flags = "--bias results/lse.npy --bias-axes bhk"
        refused(f"run in.npz -o {output} {flags}", "would remove results/lse.npy")
    assert contents("results") == before


def test_an_empty_result_is_written_and_replaced():
    save_qkv(queries=0, keys=3)
    for _ in range(2):
        assert main(["run", "in.npz", "-o", "results", "--lse"]) == 0
    assert np.load("results/out.npy").shape == (1, 2, 0, 8)


@pytest.mark.parametrize(("flags", "renames"), [([], 0), (["--lse"], 0), (["--lse"], 1)])
def test_a_run_killed_between_files_leaves_one_runs_results(flags, renames):
    save_qkv()
    assert main(["run", "in.npz", "-o", "results", "--lse"]) == 0
    assert main(["run", "in.npz", "-o", "expected", "--causal"]) == 0
    old, new = contents("results"), contents("expected")
    program = """
        import itertools, os, sys
        from startile.cli import main

        def replace(*paths, replace=os.replace, count=itertools.count()):
            if next(count) == int(sys.argv[1]):
                os.kill(os.getpid(), 9)
            replace(*paths)

        os.replace = replace
        main(["run", "in.npz", "-o", "results", "--causal", *sys.argv[2:]])
    """
    assert python(program, renames, *flags).returncode == -9
    left = {name: data for name, data in contents("results").items() if name[0] != "."}
    assert left == {"out.npy": (new if renames else old)["out.npy"]}
    assert len(os.listdir("results")) > 1
    assert main(["run", "in.npz", "-o", "results"]) == 0
    assert os.listdir("results") == ["out.npy"]
