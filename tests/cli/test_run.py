"""`startile run`: its options, and how it ends."""

import contextlib
import json
import os
import pty
import subprocess

import numpy as np
import pytest

import startile
from harness import command
from oracle import assert_accurate, random_qkv
from runs import assert_same_as_the_function, load_out, save, save_qkv
from startile.cli import main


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


def test_a_long_run_shows_a_progress_bar_on_a_terminal():
    save_qkv()
    program = """
        import sys, time
        from startile._ops.call import Call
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


def test_a_run_under_a_memory_limit_gives_the_same_result(tmp_path):
    (tmp_path / "in").mkdir()
    arrays = np.random.default_rng(0).standard_normal((3, 4, 600, 32), np.float32)
    for name, array in zip("qkv", arrays, strict=True):
        np.save(f"in/{name}.npy", array)
    assert main(["run", "in", "-o", "out.npy", "--memory-limit", "300KB", "--trace", "t.json"]) == 0
    np.testing.assert_allclose(np.load("out.npy"), startile.attention(*arrays), atol=1e-5)
    trace = startile.Trace.load("t.json")
    assert (trace.tasks_run, trace.peak_bytes["host"] <= 300_000) == (len(trace.tasks), True)
