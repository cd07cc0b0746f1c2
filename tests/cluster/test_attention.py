"""Attention on a cluster: from NumPy arrays, and from `dask.array`s that never leave it."""

import contextlib
import random
import types
from collections import Counter

import dask.array as da
import numpy as np
import pytest

import calls
import startile
from clusters import moved, persisted
from harness import increment
from oracle import assert_accurate, assert_gradients_accurate, dense_gradients, random_qkv
from startile.codelets.tiling.balance import balance

CLUSTER = {"workers": 3, "limit_bytes": 32 << 20}


@pytest.fixture(scope="module")
def rt(cluster):
    with contextlib.closing(cluster.runtime(home=None)) as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def fresh_trace(rt):
    rt.wait()
    rt.trace.clear()
    yield
    assert not rt.trace.recoveries


@pytest.fixture
def compute(cluster):
    return lambda x: None if x is None else x.compute(scheduler=cluster.client)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", range(len(calls.OPTIONS) // 2))
def test_every_option_forward_and_backward(rt, seed):
    options = calls.OPTIONS[2 * seed : 2 * seed + 2]
    calls.check(rt, calls.random_call(seed, dtype=np.float32, options=options))


@pytest.mark.parametrize("seed", range(len(calls.OPTIONS) // 2))
def test_every_option_with_every_operand_in_ragged_chunks(rt, compute, seed):
    draw = random.Random(seed)

    def chunked(x):
        return da.from_array(x, [max(1, -(-n // draw.choice([1, 2, 3]))) for n in x.shape])

    options = {*calls.OPTIONS[seed::6], *draw.sample(calls.OPTIONS, 3)}
    call = calls.random_call(
        seed, dtype=np.float32, options=options, layout=calls.LAYOUTS[seed % 3]
    )
    out, lse, gradients = call.mapped(chunked).changed(handles=frozenset()).backward(rt)
    assert_accurate(compute(out), compute(lse), *call.qkv, **call.meaning)
    gradients = type(gradients)(*map(compute, gradients))
    assert_gradients_accurate(gradients, call.dout, *call.qkv, **call.meaning)
    # Rows that see no key owe nothing to the inputs, and may come inline with a result.
    assert {t.reason for t in rt.trace.transfers if t.destination == "host"} <= {"checkpoint"}


def sharded(cluster, arrays, shard):
    return [persisted(cluster, x, (-1, -1, shard, -1), lambda i: i[2] % 3) for x in arrays]


def test_queries_stay_put_and_each_shard_visits_each_worker_once(cluster, rt, compute):
    q, k, v = normal(3, 1, 2, 1536, 64)
    out = startile.attention(*sharded(cluster, (q, k, v), 512), runtime=rt)
    assert out.chunks == ((1,), (2,), (512,) * 3, (64,))
    np.testing.assert_allclose(compute(out), startile.attention(q, k, v), atol=1e-5)
    assert moved(rt.trace, "host") == moved(rt.trace, destination="host") == 0
    assert moved(rt.trace) == 2 * (k.nbytes + v.nbytes)
    first = {}
    for task in rt.trace.tasks:
        if task.codelet == "flash":
            first.setdefault(task.worker, task.regions[1].offset // 64 % 1536 // 512)
    assert first == {f"worker{i}/cpu:0": i for i in range(3)}


def test_causal_work_is_balanced_forward_and_backward(cluster, rt, compute, tmp_path):
    *inputs, dout = normal(4, 1, 2, 1536, 16)
    *chunked, chunked_dout = sharded(cluster, (*inputs, dout), 512)
    out, vjp = startile.attention_vjp(*chunked, causal=True, runtime=rt)
    gradients = vjp(chunked_dout)
    assert_accurate(compute(out), None, *inputs, causal=True)
    found = type(gradients)(*map(compute, gradients))
    assert_gradients_accurate(found, dout, *inputs, causal=True)
    for codelet in ("flash", "backward"):
        flops = Counter()
        for task in (task for task in rt.trace.tasks if task.codelet == codelet):
            assert task.reason.startswith("unrolled there")
            flops[task.worker] += task.cost["flops"]
        assert len(flops) == 3
        assert max(flops.values()) < 1.06 * flops.total() / 3  # Left in place it would be 1.67.
    np.testing.assert_array_equal(compute(vjp(chunked_dout).dk), found.dk)

    assert "given its share of a call" in str(rt.trace.explain(task))
    assert len({task.id for task in rt.trace.tasks}) == rt.trace.summary().tasks
    rt.trace.save(tmp_path / "run.json")
    assert startile.Trace.load(tmp_path / "run.json").simulate().summary().tasks


def test_balancing_moves_only_the_surplus_and_follows_speeds():
    def hosts(holders, speeds):
        blocks = [types.SimpleNamespace(seconds=1)] * len(holders)
        return [host for _, host in balance(blocks, holders, speeds)]

    assert hosts([*"aabb"], {"a": 1, "b": 1}) == [*"aabb"]
    assert hosts([*"aaaaab"], {"a": 1, "b": 1}) == [*"bbaaab"]
    assert hosts([None, "gone", None, None], {"a": 3, "b": 1}).count("a") == 3


def test_a_task_that_fails_on_a_worker_fails_as_it_would_anywhere(cluster, rt):
    table, inputs = np.zeros(100, np.float32), sharded(cluster, normal(3, 1, 1, 192, 8), 64)
    with pytest.raises(startile.TaskError, match="index out of range"):
        startile.attention(*inputs, score_mod=lambda s, b, h, i, j: s + table[j], runtime=rt)
    assert "the client submitted some tasks one by one" in rt.trace.recoveries[0].cause
    for _ in range(100):
        with contextlib.suppress(startile.TaskError):
            rt.wait()
    rt.trace.clear()


def test_one_query_goes_to_the_keys(cluster, rt, compute):
    q, (k, v) = normal(1, 2, 1, 64), normal(2, 1, 2, 6144, 64)
    out = startile.attention(q, *sharded(cluster, (k, v), 2048), runtime=rt)
    np.testing.assert_allclose(out, startile.attention(q, k, v), atol=1e-5)
    assert moved(rt.trace) < k.nbytes / 100


def test_a_sequence_larger_than_a_workers_memory(rt, compute):
    """One head's q, k, v and output are 64 MiB, and a worker holds 24."""
    shape, chunks = (1, 1, 65536, 64), (1, 1, 8192, 64)
    q, k, v = (
        da.random.default_rng(i).standard_normal(shape, chunks, dtype=np.float32) for i in range(3)
    )
    out = startile.attention(q, k, v, window=(300, 0), runtime=rt)
    assert moved(rt.trace, "host") == moved(rt.trace, destination="host") == 0
    assert max(sum(r.bytes for r in task.regions) for task in rt.trace.tasks) <= 8 << 20
    rows = np.s_[:, :, 8192 - 400 : 8192 + 100]
    expected = startile.attention(*(compute(x[rows]) for x in (q, k, v)), window=(300, 0))
    np.testing.assert_allclose(compute(out[rows])[:, :, 300:], expected[:, :, 300:], atol=1e-5)


def test_a_handle_on_a_dask_array_is_written_sliced_and_handed_back(cluster, rt, compute):
    values = np.arange(24.0).reshape(4, 6)
    array = da.from_array(values, (3, 4)).T
    handle = rt.register(array)
    rt.submit(increment, handle[1:5, ::2])
    expected = values.T.copy()
    expected[1:5, ::2] += 1
    np.testing.assert_array_equal(compute(handle.transpose().to_dask((2, 6))), expected.T)
    np.testing.assert_array_equal(handle.reshape(-1)[5:9].read(), expected.reshape(-1)[5:9])
    np.testing.assert_array_equal(compute(array), values.T)


def test_merging_dask_arrays(rt, compute):
    q, k, v = normal(3, 1, 2, 40, 8)
    halves = np.s_[:, :, :15], np.s_[:, :, 15:]
    parts = [startile.attention(q, k[half], v[half], return_lse=True) for half in halves]
    out, _ = startile.merge_attention([[*map(da.from_array, part)] for part in parts], runtime=rt)
    np.testing.assert_allclose(compute(out), startile.attention(q, k, v), atol=1e-6)


def test_dask_arrays_work_without_a_cluster():
    q, k, v = normal(3, 1, 2, 40, 8)
    out = startile.attention(*(da.from_array(x, (1, 1, 16, 8)) for x in (q, k, v)))
    assert out.chunks[2] == (16, 16, 8)
    np.testing.assert_array_equal(out.compute(), startile.attention(q, k, v))


def test_bad_dask_arrays(rt):
    x = da.ones((4, 4), chunks=2)

    def unreadable(block):
        raise OSError("no such file")

    with pytest.raises(ValueError, match="unknown size"):
        rt.register(x[x[:, 0] > 0])
    with pytest.raises(TypeError, match=r"out cannot be a dask\.array"):
        startile.attention(x, x, x, out=x, runtime=rt)
    with pytest.raises(ValueError, match="chunks="):
        rt.zeros(4).to_dask((1, 2, 3))
    with pytest.raises(startile.ClusterError, match="OSError: no such file"):
        rt.register(x.map_blocks(unreadable, meta=x._meta))
    with pytest.raises(ValueError, match="not what it declares: Cannot cast"):
        rt.register(x.map_blocks(np.sqrt, dtype=int))
    with pytest.raises(ValueError, match=r"is \(1, 2\), where its chunks say \(2, 2\)"):
        rt.register(x.map_blocks(lambda block: block[:1], meta=x._meta))
    assert rt.register(x[:0]).read().shape == (0, 4)
    assert rt.register(x).read().sum() == 16


def test_score_and_mask_functions_travel_to_the_workers(cluster, rt):
    inputs, (i, j) = random_qkv(queries=520), np.ogrid[:520, :520]
    table = np.linspace(-1, 1, 1040, dtype=np.float32)
    q, k, v = (persisted(cluster, x, (1, 2, 130, 8), lambda index: index[2] % 3) for x in inputs)
    out, vjp = startile.attention_vjp(
        q, k, v, score_mod=lambda s, b, h, i, j: s + table[i - j],
        mask_mod=lambda b, h, i, j: abs(i - j) < 100,
    )  # fmt: skip
    meaning = {"bias": table[i - j], "window": (99, 99)}
    assert_accurate(out.compute(), None, *inputs, **meaning)
    expected = np.zeros(1040)
    np.add.at(expected, i - j, dense_gradients(inputs[0], *inputs, **meaning)["dbias"])
    found = vjp(q, captured=[table]).dcaptured[0].compute()
    np.testing.assert_allclose(found, expected, atol=1e-4)
