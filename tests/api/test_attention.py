import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import startile
from calls import STRIDINGS
from harness import explode, increment
from oracle import DTYPES, assert_accurate, dense, random_qkv
from startile.kernels.cpu.kernel import Kernel

both_forms = pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])


@settings(max_examples=400)
@given(st.data())
def test_any_mix_of_options_matches_the_oracle(rt, data):
    draw = data.draw
    batch, kv_heads, group = draw(st.tuples(*[st.integers(1, 3)] * 3))
    queries, keys = draw(st.integers(1, 50)), draw(st.integers(0, 50))
    size, value_size = draw(st.integers(1, 20)), draw(st.integers(1, 20))
    dtype, seed = draw(st.sampled_from(DTYPES)), draw(st.integers(0, 9))
    arrays = random_qkv(
        batch, kv_heads * group, kv_heads, queries, keys, size, value_size, dtype, seed
    )
    offset = st.integers(-55, 55)
    meaning = {
        "causal": draw(st.booleans()),
        "scale": draw(st.none() | st.sampled_from([0.0, -0.7, 1.0])),
        "q_offset": draw(offset | st.lists(offset, min_size=batch, max_size=batch)),
    }
    layout, as_handles = draw(st.sampled_from(["bhld", "blhd"])), draw(st.booleans())

    def swap(x):
        return x.swapaxes(1, 2) if layout == "blhd" else x

    inputs = [draw(st.sampled_from(STRIDINGS))(swap(x)) for x in arrays]
    before = [x.copy() for x in inputs]
    out = draw(st.none() | st.sampled_from(STRIDINGS))
    results = startile.attention(
        *(map(rt.register, inputs) if as_handles else inputs),
        **meaning,
        layout=layout,
        out=out and out(swap(np.ones((batch, kv_heads * group, queries, value_size), dtype))),
        tile=draw(st.none() | st.tuples(st.integers(5, 60), st.integers(5, 60))),
        fuse=draw(st.sampled_from(["auto", True, False])),
        return_lse=True,
    )
    out, lse = (swap(x.read() if isinstance(x, startile.Handle) else x) for x in results)
    assert lse.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_accurate(out, lse, *arrays, **meaning)
    assert all(map(np.array_equal, inputs, before))


@both_forms
@pytest.mark.parametrize("workers", [1, 2, 7])
@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        ({"batch": 2, "heads": 6, "kv_heads": 2, "queries": 700, "size": 64}, True),
        ({"heads": 1, "queries": 2500, "size": 32}, True),
        ({"heads": 1, "queries": 3, "keys": 200_000, "size": 32}, False),
    ],
    ids=["many heads", "long", "split keys"],
)
def test_automatic_tiling_of_large_calls(shape, causal, workers, fuse):
    q, k, v = random_qkv(**shape)
    v += 3  # An offset shows up error that builds along a sum.
    with startile.Runtime(cpu=workers, home=False):
        out, lse = startile.attention(q, k, v, causal=causal, fuse=fuse, return_lse=True)
    assert_accurate(out, lse, q, k, v, causal=causal)


@both_forms
@pytest.mark.parametrize("tile", [(1, 1), (2, 3), (3, 2), (1000, 1)])
def test_tiny_tiles(rt, tile, fuse):
    q, k, v = random_qkv(queries=7, keys=9)
    out = startile.attention(q, k, v, causal=True, q_offset=-2, tile=tile, fuse=fuse)
    assert_accurate(out, None, q, k, v, causal=True, q_offset=-2)


@both_forms
def test_a_tile_fixes_the_bits_under_every_policy_and_worker_count(fuse):
    q, k, v = random_qkv(heads=2, queries=150, keys=900, size=32)
    results = set()
    for policy, workers in [("eager", 1), ("dmda", 2), ("dmdas", 5), ("dmdas", 5)]:
        with startile.Runtime(cpu=workers, policy=policy, home=False):
            results.add(startile.attention(q, k, v, tile=(100, 128), fuse=fuse).tobytes())
    assert len(results) == 1


@both_forms
def test_a_repeated_call_gives_the_same_bits(rt, fuse):
    q, k, v = random_qkv(heads=1, queries=5, keys=100_000, size=32)
    assert len({startile.attention(q, k, v, fuse=fuse).tobytes() for _ in range(5)}) == 1


def test_leading_axes_are_optional(rt):
    q, k, v = random_qkv()
    out, lse = startile.attention(q, k, v, return_lse=True)
    for index in (0, (0, 1)):
        part, part_lse = startile.attention(q[index], k[index], v[index], return_lse=True)
        assert np.array_equal(part, out[index])
        assert np.array_equal(part_lse, lse[index])
    lhd = [x[0].swapaxes(0, 1) for x in (q, k, v)]
    assert np.array_equal(startile.attention(*lhd, layout="blhd"), out[0].swapaxes(0, 1))


@both_forms
@pytest.mark.parametrize(
    "axis", range(6), ids=["batch", "heads", "queries", "keys", "size", "value_size"]
)
def test_an_empty_axis(rt, axis, fuse):
    b, h, queries, keys, size, value_size = (0 if i == axis else 2 for i in range(6))
    q, k, v = (
        np.ones((b, h, queries, size)),
        np.ones((b, h, keys, size)),
        np.ones((b, h, keys, value_size)),
    )
    out, lse = startile.attention(q, k, v, scale=0, fuse=fuse, return_lse=True)
    assert np.array_equal(out, np.full((b, h, queries, value_size), float(keys > 0)))
    assert np.allclose(lse, np.full((b, h, queries), np.log(2) if keys else -np.inf))


def test_broadcast_and_shared_inputs_need_no_copy(rt):
    x = random_qkv(heads=1)[0]
    wide = np.broadcast_to(x, (5, 3, *x.shape[2:]))
    assert np.array_equal(
        startile.attention(wide, wide, wide)[4, 2], startile.attention(x, x, x)[0, 0]
    )
    assert rt.trace.tasks[0].regions[0].bytes == x.nbytes


def test_the_other_byte_order(rt):
    q, k, v = random_qkv()
    assert np.array_equal(startile.attention(q.astype(">f4"), k, v), startile.attention(q, k, v))


def test_out_is_written_and_returned(rt, tmp_path):
    q, k, v = random_qkv()
    expected = startile.attention(q, k, v)
    mapped = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", q.dtype, q.shape)
    for out in (np.empty_like(q), mapped, rt.empty(q.shape, q.dtype), torch.empty(q.shape)):
        assert startile.attention(q, k, v, out=out) is out
        assert np.array_equal(out.read() if isinstance(out, startile.Handle) else out, expected)


def test_out_may_be_another_part_of_an_inputs_array(rt):
    packed = np.stack([*random_qkv(), np.zeros((1, 2, 33, 8), "f4")], axis=-1)
    expected = startile.attention(*np.moveaxis(packed, -1, 0)[:3])
    for source in (packed, rt.register(packed.copy())):
        q, k, v, out = (source[..., i] for i in range(4))
        startile.attention(q, k, v, out=out)
        assert np.array_equal(out.read() if isinstance(out, startile.Handle) else out, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_tensors_come_back_as_tensors(rt, dtype):
    q, k, v = (torch.from_numpy(x).to(dtype) for x in random_qkv())
    out, lse = startile.attention(q, k, v, causal=True, return_lse=True)
    assert (out.dtype, lse.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    expected = dense(*(x.double().numpy() for x in (q, k, v)), causal=True)[0]
    # Some processors round the weights to bfloat16 too.
    loosely = {"atol": 1e-2, "rtol": 2e-2} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(out, torch.from_numpy(expected).to(dtype), **loosely)


@both_forms
def test_handles_join_the_graph_without_waiting(rt, fuse):
    q, k, v = random_qkv()
    hq, hk, hv = (rt.register(x.copy()) for x in (q, k, v))
    with hv.acquire("rw") as values:
        out = startile.attention(hq, hk, hv, fuse=fuse)
        rt.submit(increment, out)
        values *= 2
    np.testing.assert_allclose(out.read(), dense(q, k, 2 * v)[0] + 1, atol=1e-5)


def test_a_failure_upstream_spoils_only_its_head(rt):
    hq, hk, hv = map(rt.register, random_qkv(queries=600))
    rt.submit(explode, hv[:, 1])
    out = startile.attention(hq, hk, hv, tile=(600, 600))
    assert np.isfinite(out[:, 0].read()).all()
    with pytest.raises(startile.TaskError, match="boom"):
        out.read()


def test_the_staged_graph(rt):
    startile.attention(*random_qkv(heads=1, queries=64), causal=True, tile=(8, 8), fuse=False)
    counts = {name: summary.tasks for name, summary in rt.trace.summary(by="codelet").items()}
    assert counts == {"qk": 36, "softmax": 36, "pv": 36, "merge": 8}
    groups = {}
    for task in rt.trace.tasks:
        groups.setdefault(task.group, set()).add(tuple(json.loads(task.tag)["queries"]))
    assert sorted(groups.values(), key=min) == [{(i, i + 8)} for i in range(0, 64, 8)]


def test_a_small_call_runs_on_the_calling_thread(rt, monkeypatch):
    threads, call = [], Kernel.__call__
    monkeypatch.setattr(
        Kernel,
        "__call__",
        lambda *a, **k: threads.append(threading.current_thread()) or call(*a, **k),
    )
    q, k, v = random_qkv(heads=8, queries=64, size=64)
    startile.attention(q, k, v, out=np.empty_like(q))
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("policy", ["eager", "dmdas"])
def test_staged_memory_is_far_below_the_score_matrix(policy):
    q, k, v = random_qkv(heads=1, queries=16_384, size=4)  # Its scores would take 1 GiB.
    with startile.Runtime(cpu=2, policy=policy, home=False):
        tracemalloc.start()
        try:
            startile.attention(q, k, v, fuse=False)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert 1 << 20 < peak < 96 << 20


def test_threads_share_a_runtime_and_their_inputs(rt):
    q, k, v = random_qkv(queries=200)
    calls = [
        {"scale": 0.1 * i, "fuse": bool(i % 2), "tile": (64, 64) if i % 3 else None}
        for i in range(48)
    ]
    with ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(lambda call: startile.attention(q, k, v, runtime=rt, **call), calls)
        )
    for call, out in zip(calls, results, strict=True):
        assert np.array_equal(out, startile.attention(q, k, v, **call))


def test_which_runtime_a_call_uses(rt):
    q = np.ones((2, 2))
    with startile.Runtime(cpu=1, home=False) as inner:
        startile.attention(q, q, q)
        assert (len(rt.trace.tasks), len(inner.trace.tasks)) == (0, 1)
        startile.attention(q, q, q, runtime=rt)
        startile.attention(rt.register(q), q, q)
        assert (len(rt.trace.tasks), len(inner.trace.tasks)) == (2, 1)
    assert startile.get_runtime() is rt


@both_forms
@pytest.mark.parametrize("gap", [16, 18, 22, 24])
def test_small_weights_survive_beside_a_dominant_key(fuse, gap):
    q, k, v = random_qkv(heads=1, queries=16, keys=65_536, size=16)
    q[..., 0], k[..., 0] = 4, 0
    k[..., 0, :] = [gap, *[0] * 15]
    with startile.Runtime(cpu=1, home=False):
        out, lse = startile.attention(q, k, v, fuse=fuse, return_lse=True)
    assert_accurate(out, lse, q, k, v)


def test_autograd_learns_that_out_was_overwritten(rt):
    q, out = torch.ones(2, 2), torch.ones(2, 2)
    loss = (out * torch.ones(2, requires_grad=True)).sum()
    startile.attention(q, q, q, out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
