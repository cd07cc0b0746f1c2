"""Attention where memory is short, on other devices, on the virtual clock, and captured."""

import numpy as np
import pytest

import startile
from harness import ROOT, python

RNG = np.random.default_rng(0)
Q, K, V, DOUT = RNG.standard_normal((4, 2, 4, 300, 32), np.float32)
OPTIONS = {
    "plain": {},
    "causal, staged": {"causal": True, "fuse": False},
    "window and sinks": {"window": (40, 0), "sinks": np.arange(4.0)},
    "mask": {"mask": RNG.random((300, 300)) < 0.5},
    "bias": {"bias": RNG.standard_normal((4, 300, 300), np.float32)},
    "dilation": {"dilation": [(50, 1), (100, 2)]},
    "dropout": {"dropout": 0.2, "seed": 3, "causal": True},
    "tiles": {"tile": (32, 64), "causal": True},
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def accelerator(memory_bytes):
    return startile.Device(
        "card", "card", "card", 1, 1e12, 1e11,
        memory_bytes=memory_bytes, link=startile.Link(1e-6, 1e11), stand_in="cpu",
    )  # fmt: skip


def owned(rt, array):
    handle = rt.empty(array.shape, array.dtype)
    handle.write(array)
    return handle


def both_passes(q, k, v, dout, **options):
    out, vjp = startile.attention_vjp(q, k, v, **options)
    return [out, *(gradient for gradient in vjp(dout) if gradient is not None)]


def assert_like_a_plain_run(results, arrays, options):
    with startile.Runtime(cpu=2, home=False):
        expected = both_passes(*arrays, **options)
    for result, wanted in zip(results, expected, strict=True):
        tolerance = 1e-4 if wanted.itemsize > 2 else 1e-2
        np.testing.assert_allclose(result, wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("name", "dtype"), [*((name, "f4") for name in OPTIONS), ("plain", "f2")])
def test_both_passes_in_a_quarter_of_the_memory(name, dtype):
    arrays, options = [x.astype(dtype) for x in (Q, K, V, DOUT)], OPTIONS[name]
    limit = arrays[0].nbytes
    with startile.Runtime(cpu=2, memory_limit=limit, home=False) as rt:
        results = [x.read() for x in both_passes(*(owned(rt, x) for x in arrays), **options)]
    assert rt.trace.peak_bytes["host"] <= limit
    assert_like_a_plain_run(results, arrays, options)


def test_one_head_whose_keys_alone_exceed_the_limit():
    arrays = [x.reshape(2400, 32) for x in (Q, K, V, DOUT)]
    with startile.Runtime(cpu=1, memory_limit=Q.nbytes, home=False) as rt:
        results = [x.read() for x in both_passes(*(owned(rt, x) for x in arrays), causal=True)]
    assert_like_a_plain_run(results, arrays, {"causal": True})


@pytest.mark.parametrize("kept", ["in handles", "in mapped files"])
def test_the_process_stays_within_the_limit_on_four_times_the_data(kept, tmp_path):
    result = python("""
        import re, sys, numpy as np, startile
        def kilobytes(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        shape, limit, folder = (64, 4096, 64), 64 << 20, sys.argv[2]
        head = np.random.default_rng(0).standard_normal(shape[1:], np.float32)
        expected = startile.attention(head, head, head, window=(64, 0))
        if sys.argv[1] == "in mapped files":
            for name in "qkvo":
                with open(f"{folder}/{name}", "wb") as file:
                    file.writelines([head.data] * shape[0])
        open("/proc/self/clear_refs", "w").write("5")
        before = kilobytes("VmRSS")
        with startile.Runtime(cpu=2, memory_limit=limit, spill_dir=folder) as rt:
            if sys.argv[1] == "in handles":
                q, k, v, o = (rt.empty(shape, "f4") for _ in range(4))
                for x in (q, k, v):
                    x.write(head)
            else:
                q, k, v, o = (
                    rt.register(np.memmap(f"{folder}/{name}", "f4", mode, shape=shape))
                    for name, mode in zip("qkvo", ["r", "r", "r", "r+"])
                )
            startile.attention(q, k, v, window=(64, 0), out=o)
            assert all(np.allclose(one.read(), expected, atol=1e-5) for one in o)
        print((kilobytes("VmHWM") - before - limit / 1024) / 1024)
    """, kept, tmp_path)  # fmt: skip
    assert result.stderr == ""
    assert float(result.stdout) < 12  # MiB: the test's own arrays, and the kernels' workspaces.


@every_option
@pytest.mark.parametrize("clock", ["wall", "virtual"])
def test_arrays_come_back_from_a_small_device(options, clock):
    with startile.Runtime(cpu=1, devices=[accelerator(400_000)], clock=clock, home=False) as rt:
        results = [x.copy() for x in both_passes(Q, K, V, DOUT, **options)]
    assert "card" in {task.kind for task in rt.trace.tasks}
    assert_like_a_plain_run(results, (Q, K, V, DOUT), options)


def test_on_restricts_the_workers():
    with startile.Runtime(cpu=1, devices=[accelerator("1GiB")], home=False) as rt:
        for kind in ("cpu", "card"):
            rt.trace.clear()
            startile.attention(Q, K, V, on=kind, tile=(100, 100))
            assert {task.kind for task in rt.trace.tasks} == {kind}
        with pytest.raises(ValueError, match=r"on='cuda'.*\['card', 'cpu'\]"):
            startile.attention(Q, K, V, on="cuda")


@pytest.mark.parametrize("causal", [False, True])
def test_dmdas_nears_the_bound_on_unequal_workers(causal):
    settings = {"clock": "virtual", "compute": False, "home": False}
    with startile.Runtime(cpu=4, devices=[accelerator("16GiB")], **settings) as rt:
        q, k, v = (rt.empty((16, 8192, 128), "f4") for _ in range(3))
        startile.attention(q, k, v, causal=causal)
    summary = rt.trace.summary()
    assert summary.lower_bound < summary.makespan < 1.1 * summary.lower_bound
    assert set(rt.trace.summary(by="kind")) == {"cpu", "card"}


def test_a_described_cluster_runs_what_no_memory_here_could_hold():
    settings = {"clock": "virtual", "compute": False, "home": False}
    with startile.Runtime(machine=ROOT / "examples/cluster.toml", **settings) as rt:
        q, k, v = (rt.empty((8, 64, 8192, 128), "f4") for _ in range(3))
        startile.attention(q, k, v, on="cuda")
        with pytest.raises(startile.StateError, match="compute=False"):
            startile.attention(Q, K, V)
    assert len({task.worker for task in rt.trace.tasks}) == 512
    assert all(task.candidates_omitted > 400 for task in rt.trace.tasks)


@every_option
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_both_passes_replay_compiled_on_new_contents(rt, options, dtype):
    handles = [rt.empty(Q.shape, dtype) for _ in range(4)]
    with rt.capture() as graph:
        results = both_passes(*handles, **options)
    assert graph.why_not_compiled is None
    for arrays in ((Q, K, V, DOUT), (V, Q, DOUT, K)):
        arrays = [x.astype(dtype) for x in arrays]
        for handle, array in zip(handles, arrays, strict=True):
            handle.write(array)
        graph.run()
        assert_like_a_plain_run([x.read() for x in results], arrays, options)


def test_a_replay_reads_its_seed_and_its_mask_anew(rt):
    mask, seed = np.zeros((300, 300), bool), rt.zeros(1, np.int64)
    with rt.capture() as graph:
        out = startile.attention(*map(rt.register, (Q, K, V)), mask=mask, dropout=0.5, seed=seed)
    for value in (1, 2):
        mask[...] = np.tri(300, k=100 * value, dtype=bool)
        seed.write(value)
        graph.run()
        expected = startile.attention(Q, K, V, mask=mask, dropout=0.5, seed=value)
        np.testing.assert_allclose(out.read(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="one int64"):
        startile.attention(Q, K, V, dropout=0.5, seed=rt.zeros(2, np.int64))


def test_arrays_cannot_be_captured(rt):
    with rt.capture() as graph, pytest.raises(startile.StateError, match="pass q as a handle"):
        startile.attention(Q, K, V)
    assert len(graph) == 0


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("where", [{"memory_limit": "1MiB"}, {"devices": [accelerator("1MiB")]}])
def test_only_the_pages_in_use_are_moved(where, fuse):
    k, v = RNG.standard_normal((2, 512, 2, 16, 32), np.float32)
    arrays = Q[:, :, :5], k, v, DOUT[:, :, :5]
    options = {"page_table": [[511, 0, 7], [300, 0, 300]], "kv_lens": [40, 48], "fuse": fuse}
    with startile.Runtime(cpu=1, home=False, **where) as rt:
        handles = [owned(rt, x) for x in arrays]
        rt.wait()
        rt.trace.clear()
        results = both_passes(*handles, on=rt.devices[-1].kind, **options)
        rt.wait()
        assert sum(t.bytes for t in rt.trace.transfers if t.reason != "evict") < k.nbytes / 4
        results = [x.read() for x in results]
    assert_like_a_plain_run(results, arrays, options)


def test_dilation_under_a_limit_takes_no_more_tasks_than_its_size_asks():
    with startile.Runtime(cpu=2, memory_limit="1MiB", clock="virtual", compute=False) as rt:
        q, k, v = (rt.empty((4, 4096, 32), "f4") for _ in range(3))
        startile.attention(q, k, v, dilation=[(256, 1), (1024, 4), (4096, 16)])
    assert len(rt.trace.tasks) < 2000


def test_sinks_whose_one_head_exceeds_the_limit():
    arrays, options = [x.reshape(8, 1, 300, 32) for x in (Q, K, V, DOUT)], {"sinks": np.ones(1)}
    with startile.Runtime(cpu=1, memory_limit=Q.nbytes, home=False) as rt:
        results = [x.read() for x in both_passes(*(owned(rt, x) for x in arrays), **options)]
    assert_like_a_plain_run(results, arrays, options)


def test_a_kernels_error_keeps_its_meaning_in_a_compiled_run(rt):
    q, pool = rt.zeros((1, 1, 1, 8), "f4"), rt.zeros((2, 1, 4, 8), "f4")
    with rt.capture() as graph:
        startile.attention(q, pool, pool, page_table=[[0, 1]], kv_lens=[8])
    (table,) = (root.array for root in graph._recording.leases if root.shape == (1, 2))
    table[0, 1] = 99
    with pytest.raises(startile.TaskError, match=r"IndexError: .* page out of range"):
        graph.run()
    assert graph.compiled
