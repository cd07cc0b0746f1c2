import contextlib
import json
import os
import pickle
import pty
import shlex
import signal
import subprocess
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import startile
from harness import command
from oracle import DTYPES, assert_accurate, random_qkv
from startile._call import Call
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


def load_out(path, dtype, name="out"):
    if path.endswith(".safetensors"):
        tensor = safetensors.torch.load_file(path)[name]
        assert str(tensor.dtype) == f"torch.{dtype}"
        return tensor.double().numpy().astype(dtype)
    array = np.load(path)[name] if path.endswith(".npz") else np.load(f"{path}/{name}.npy")
    return array.view(dtype)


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
def test_other_names_and_bystanders(source, names, capsys):
    arrays = random_qkv()
    save(source, **dict(zip(names.split(), arrays, strict=True)), tokens=np.arange(3))
    assert main(["run", source, "-o", "out.npz"]) == 0
    assert_accurate(load_out("out.npz", "f4"), None, *arrays)
    assert capsys.readouterr().err == ""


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


def assert_same_as_the_function(source, flags, q, k, v, **options):
    assert main(["run", source, "-o", "out.npz", "--lse", *shlex.split(flags)]) == 0
    expected = startile.attention(q, k, v, return_lse=True, **options)
    for name, array in zip(("out", "lse"), expected, strict=True):
        np.testing.assert_array_equal(np.load("out.npz")[name], array, strict=True)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--window 3,1", {"window": (3, 1)}),
        ("--window '(None, 2)' --q-offset -1", {"window": (None, 2), "q_offset": -1}),
        ("--window 2,none --q-offset bottom_right", {"window": (2, None)}),
        ("--dilation '4:1, 8:2'", {"dilation": [(4, 1), (8, 2)]}),
        ("--softcap 0.5", {"softcap": 0.5}),
        ("--dropout 0.5 --seed 7", {"dropout": 0.5, "seed": 7}),
        ("--dropout 0 --seed 7", {}),
        ("--kv-lens 5,7", {"kv_lens": [5, 7]}),
        ("--kv-lens '[5, 0]'", {"kv_lens": [5, 0]}),
        ("--alibi .5,2.5e-1 --q-offset 1,2", {"alibi": [0.5, 0.25], "q_offset": [1, 2]}),
        ("--sinks -1,2", {"sinks": [-1.0, 2.0]}),
    ],
)
def test_options_spelled_out(flags, options):
    assert_same_as_the_function("in.npz", flags, *save_qkv(batch=2, queries=9), **options)


def test_dropout_without_a_seed_differs_from_run_to_run():
    save_qkv()
    for output in ("a.npy", "b.npy"):
        assert main(["run", "in.npz", "-o", output, "--dropout", "0.5"]) == 0
    assert not np.array_equal(np.load("a.npy"), np.load("b.npy"))


@pytest.mark.parametrize("spelling", ["{}", "files/{}.npy"])
@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_arrays_by_name_and_by_file(source, spelling, capsys):
    q, k, v = random_qkv(batch=2, queries=9)
    rng = np.random.default_rng(0)
    arrays = {
        "mask": rng.random((2, 1, 9, 9)) < 0.7,
        "bias": rng.standard_normal((2, 9, 9)).astype(ml_dtypes.bfloat16),
        "kv_lens": np.array([5, 7], np.int32),
        "q_offset": np.array([-1, 2]),
        "alibi": np.array([0.5, 0.25]),
        "sinks": np.array([1, -1], np.float16),
    }
    save("files", **arrays)
    save(source, q=q, k=k, v=v, **(arrays if spelling == "{}" else {}))
    flags = " ".join(f"--{name.replace('_', '-')} {spelling.format(name)}" for name in arrays)
    assert_same_as_the_function(source, flags, q, k, v, **arrays)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_a_paged_cache_with_any_integer_type(source, dtype):
    q, k, v = random_qkv(batch=5, queries=1, keys=4)
    table, lengths = np.array([[4, 0], [1, 3]], dtype), np.array([7, 5], dtype)
    save(source, q=q[:2], k=k, v=v, Table=table, lengths=lengths)
    flags = "--page-table table --kv-lens lengths"
    assert_same_as_the_function(source, flags, q[:2], k, v, page_table=table, kv_lens=lengths)


def test_packed_sequences():
    q, k, v = (x[0].swapaxes(0, 1) for x in random_qkv(queries=9))
    save("in.npz", q=q, k=k, v=v, starts=[0, 2, 9])
    for flags, bounds in [
        ("--cu-seqlens 0,4,9", ([0, 4, 9], [0, 4, 9])),
        ("--cu-seqlens-q 0,4,9 --cu-seqlens-k starts", ([0, 4, 9], [0, 2, 9])),
    ]:
        assert_same_as_the_function(
            "in.npz", f"--layout thd {flags}", q, k, v, layout="thd", cu_seqlens=bounds
        )


def test_packed_queries_over_a_paged_cache():
    q, k, v = random_qkv(batch=3, queries=1, keys=4)
    q, table = q[:, :, 0], np.array([[2, 0], [1, 1]])
    save("in.npz", q=q, k=k, v=v, table=table)
    flags = "--layout thd --cu-seqlens 0,2,3 --page-table table --kv-lens 6,3"
    options = {"cu_seqlens": ([0, 2, 3], None), "page_table": table, "kv_lens": [6, 3]}
    assert_same_as_the_function("in.npz", flags, q, k, v, layout="thd", **options)


@pytest.mark.parametrize(("dtype", "lse_dtype"), [("float16", "float32"), ("float64", "float64")])
@pytest.mark.parametrize("output", ["out.npz", "out.safetensors", "out", "in"])
def test_the_lse_goes_beside_the_output(output, dtype, lse_dtype, capsys):
    arrays = save_qkv("in", dtype=dtype)
    for _ in range(2):  # A run may replace the results of the one before.
        assert main(["run", "in", "-o", output, "--lse", "--json"]) == 0
        assert os.path.isfile(json.loads(capsys.readouterr().out)["lse"])
    assert_accurate(load_out(output, dtype), load_out(output, lse_dtype, "lse"), *arrays)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("mask", "--mask mask"),
        ("Attn_Mask", "--mask Attn_Mask"),
        ("cu_seqlens_q", "--cu-seqlens cu_seqlens_q"),
        ("cu_seqlens_k", "--cu-seqlens-k cu_seqlens_k"),
        ("block_table", "--page-table block_table"),
        ("is_causal", "--causal"),
    ],
)
@pytest.mark.parametrize("source", ["in.npz", "in.safetensors", "in"])
def test_an_unused_array_named_like_an_option_is_pointed_out(source, name, advice, capsys):
    q, k, v = random_qkv()
    save(source, q=q, k=k, v=v, unbiased=np.zeros(1), **{name: np.zeros(1)})
    assert_same_as_the_function(source, "", q, k, v)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"startile: warning: the array {name} in {source} is ignored")
    assert advice in line


def test_an_array_of_the_input_folder_given_by_its_path_counts_as_used(capsys):
    q, k, v = random_qkv()
    save("in", q=q, k=k, v=v, mask=np.tri(33, dtype=bool))
    assert main(["run", "in", "-o", "out.npz", "--mask", "in/mask.npy"]) == 0
    assert capsys.readouterr().err == ""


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
        ("run in.npz -o out.npy --lse", "one array"),
        ("run in.npz -o out --lse --trace out/lse.npy", "would overwrite"),
        ("walk", "walk"),
    ],
)
def test_bad_command_lines(refused, arguments, message):
    save_qkv()
    refused(arguments, message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--window 256", "LEFT,RIGHT"),
        ("--window 1.5,0", "LEFT,RIGHT"),
        ("--window -1,0", "window"),
        ("--dilation 8,2", "SEGMENT:RATE"),
        ("--dilation 8:0", "dilation"),
        ("--softcap nan", "softcap"),
        ("--dropout 1", "dropout"),
        ("--seed 3", "--dropout"),
        ("--causal --q-offset top-left", "top_left"),
        ("--mask absent", "--mask: in.npz has no array named absent"),
        ("--mask absent.npy", "--mask: cannot read absent.npy"),
        ("--mask=", "no array named"),
        ("--mask q", "mask"),
        ("--bias q", "bias"),
        ("--kv-lens 5;7", "commas"),
        ("--kv-lens 2.5", "integers"),
        ("--kv-lens 34", "kv_lens"),
        (f"--kv-lens {10**30}", "kv_lens"),
        ("--kv-lens q", "kv_lens"),
        ("--alibi 1,2,3", "alibi"),
        ("--sinks 1,2,3", "sinks"),
        ("--cu-seqlens 0,33", "thd"),
        ("--cu-seqlens-k 0,33", "needs --cu-seqlens"),
        ("--page-table mask", "page_table"),
    ],
)
def test_bad_options(refused, flags, message):
    q, k, v = random_qkv()
    save("in.npz", q=q, k=k, v=v, mask=np.ones(33, bool))  # Its warning must not add a line.
    refused(f"run in.npz -o out {flags}", message)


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


@pytest.mark.parametrize(
    "header",
    [
        "'descr': '<f4', 'shape': (2, 2), []: 1",
        "'descr': (), 'shape': (2, 2)",
        "'descr': '<f4', 'shape': (1000000000, 1000000000)",
    ],
)
def test_a_header_that_parses_and_is_wrong(refused, header):
    text = f"{{'fortran_order': False, {header}}}\n".encode()
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("q.npy", b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text)
    refused("run in.npz -o out.npz", "damaged")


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
    save_qkv("good.npz")
    os.rename("plain.npz", "plain.npy")
    for file in ("in/q.npy", "plain.npy"):
        refused(f"run good.npz -o out.npz --mask {file}", "pickle")


def test_wrong_contents(refused, tmp_path):
    q, k, v = random_qkv()
    save("two.npz", **{"q": q, "k": k, "\x1b[2J\nx": v})
    refused("run two.npz -o out.npz", "no array named v or value")
    save("twice.npz", q=q, Query=q, k=k, v=v)
    refused("run twice.npz -o out.npz", "more than one query")
    save("ints.safetensors", q=q.astype("i4"), k=k, v=v)
    refused("run ints.safetensors -o out.npz", "int32")
    eight_bit = {name: torch.zeros(2, 2, dtype=torch.float8_e5m2) for name in "qkv"}
    safetensors.torch.save_file(eight_bit, "fp8.safetensors")
    refused("run fp8.safetensors -o out.npz", "F8_E5M2")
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


def test_a_long_run_shows_a_progress_bar_on_a_terminal():
    save_qkv()
    program = """
        import sys, time
        from startile._call import Call
        from startile.cli import main

        forward = Call.forward
        Call.forward = lambda self, out: (forward(self, out), time.sleep(2))[0]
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


LINK = "link = {latency_seconds = 0, bytes_per_second = 1}"
CPU = '[[device]]\nkind = "cpu"\nflops_per_second = 1e9\nbytes_per_second = 1e9\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("workers = 0x" + "f" * 5000, "64-bit"),
        (f"name = '{'a' * 5000}'", "over 1,000 characters"),
        ("workers =\N{NO-BREAK SPACE}2", r"'workers =\xa02'"),
        ("name = ''", "empty"),
        ("name" + ".a" * 2000 + " = 1", "nested"),
        (
            f"memory_bytes = '{'9' * 400}GB'\n{LINK}",
            "size",
        ),
    ],
    ids=lambda text: text[:9],
)
def test_odd_values_in_a_machine_file(refused, tmp_path, line, message):
    (tmp_path / "machine.toml").write_text(CPU + line, "utf-8")
    refused("machine machine.toml", message)


@pytest.mark.parametrize(
    ("kind", "advice"), [("cdua", "cuda"), ("GPU", "cuda"), ("cup", "cpu"), ("tpu", None)]
)
def test_a_mistyped_kind_is_pointed_out(capsys, tmp_path, kind, advice):
    (tmp_path / "machine.toml").write_text(CPU.replace("cpu", kind))
    assert main(["machine", "machine.toml"]) == 0
    printed = capsys.readouterr()
    assert f"no implementation for the kind or stand_in of: {kind}" in printed.out
    assert f"did you mean {advice!r}" in printed.err if advice else not printed.err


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


def test_a_run_under_a_memory_limit_gives_the_same_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    arrays = np.random.default_rng(0).standard_normal((3, 4, 600, 32), np.float32)
    for name, array in zip("qkv", arrays, strict=True):
        np.save(f"in/{name}.npy", array)
    assert main(["run", "in", "-o", "out.npy", "--memory-limit", "300KB", "--trace", "t.json"]) == 0
    np.testing.assert_allclose(np.load("out.npy"), startile.attention(*arrays), atol=1e-5)
    trace = startile.Trace.load("t.json")
    assert (trace.tasks_run, trace.peak_bytes["host"] <= 300_000) == (len(trace.tasks), True)
