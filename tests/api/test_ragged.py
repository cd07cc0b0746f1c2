"""One task serves many sequences of unequal lengths."""

import tracemalloc

import numpy as np
import pytest

import startile
from calls import OPTIONS, Call, check, random_call
from oracle import assert_accurate

pytestmark = pytest.mark.cpu_only

RNG = np.random.default_rng(0)


def runtime(workers=2, flops_per_second=1e11, **settings):
    """On a slow device, even a small call is cut into many tasks."""
    cpu = startile.Device("fake", "cpu", "fake", workers, flops_per_second, 1e10)
    return startile.Runtime(cpu=0, devices=[cpu], home=False, **settings)


def packed(queries, keys=None, heads=2, kv_heads=2, spare=0, **meaning):
    cu_q, cu_k = (np.cumsum([0, *n]) for n in (queries, queries if keys is None else keys))
    q, dout = RNG.standard_normal((2, cu_q[-1] + spare, heads, 8), np.float32)
    k, v = RNG.standard_normal((2, cu_k[-1], kv_heads, 8), np.float32)
    return Call(q, k, v, dout, {"layout": "thd", "cu_seqlens": (cu_q, cu_k)} | meaning, {})


def codelets(rt):
    names = [task.codelet for task in rt.trace.tasks]
    rt.trace.clear()
    return names


@pytest.mark.parametrize("rate", [1e11, 3e8, 3e7])
def test_every_option_matches_the_oracle_however_the_batch_is_cut(rate):
    with runtime(3, rate) as rt:
        for seed in range(40):
            draw = np.random.default_rng(seed).random(len(OPTIONS))
            options = [name for name, x in zip(OPTIONS, draw, strict=True) if x < 0.4]
            options = {*options, "kv_lens"} - {"dilation"}
            call = random_call(seed, dtype="float32", options=options, fuse=True)
            check(rt, call.changed(how={}))
        assert any("ragged" in task.footprint_text for task in rt.trace.tasks)


@pytest.mark.parametrize("rate", [1e11, 1e9])
@pytest.mark.parametrize("sinks", [None, np.float32([0.5, -1, 2, 0])], ids=["plain", "sinks"])
def test_many_packed_sequences_with_empty_ones_and_spare_queries(rate, sinks):
    queries, keys = RNG.integers(0, 12, (2, 60))
    meaning = {"causal": True, "q_offset": "bottom_right", "dropout": 0.25, "seed": 3}
    meaning |= {"sinks": sinks, "bias": RNG.standard_normal((60, 1, 1, keys.max()), np.float32)}
    with runtime(2, rate) as rt:
        check(rt, packed(queries, keys, heads=4, spare=5, **meaning))


def test_the_number_of_tasks_follows_the_work_and_not_the_sequences():
    with runtime() as rt:
        packed(RNG.integers(1, 9, 50)).forward(rt)
        assert codelets(rt) == ["decode"]
        packed(RNG.integers(1, 40, 5000)).backward(rt)
        names = codelets(rt)
        assert 2 <= names.count("flash") <= names.count("backward") <= 16


def test_a_long_sequence_among_short_ones_is_split_among_the_workers():
    call = packed([1] * 41, [5] * 20 + [9000] + [7] * 20, heads=1, kv_heads=1)
    with runtime(4, 1e8) as rt:
        assert_accurate(*call.forward(rt), *call.qkv, **call.meaning)
        costs = [task.cost["flops"] for task in rt.trace.tasks]
        assert len(costs) < 20
        assert max(costs) < sum(costs) / 4


def test_decoding_sequences_keep_their_kernel_beside_a_prompt():
    call = packed([1, 1, 1, 30, 2, 40], [300, 4, 400, 30, 2, 40])
    with runtime() as rt:
        assert_accurate(*call.forward(rt), *call.qkv, **call.meaning)
        assert codelets(rt) == ["decode", "flash"]


def test_the_trace_counts_the_visible_pairs():
    lengths = RNG.integers(1, 30, 20)
    with runtime() as rt:
        packed(lengths, causal=True).forward(rt)
        (task,) = rt.trace.tasks
    assert task.cost["flops"] == 2 * 2 * 16 * (lengths * (lengths + 1) // 2).sum()


def test_where_data_moves_each_sequence_has_its_own_task():
    call = packed([3, 9, 20])
    with runtime(memory_limit="64MiB") as rt:
        assert_accurate(*call.forward(rt), *call.qkv, **call.meaning)
        assert codelets(rt) == ["decode", "flash", "flash"]


def test_offsets_and_windows_beyond_64_bits_still_cancel(rt):
    q, k, v = RNG.standard_normal((3, 2, 1, 6, 4), np.float32)
    far = startile.attention(q, k, v, q_offset=[2**70 + 1, 2**70 + 3], window=(2**70, None))
    near = startile.attention(q, k, v, q_offset=[1, 3], window=(0, None))
    np.testing.assert_array_equal(far, near)


def test_a_kept_plan_serves_only_calls_with_the_same_pages(rt):
    q, pool = RNG.standard_normal((2, 1, 1, 8), "f4"), RNG.standard_normal((9, 1, 4, 8), "f4")
    for table in ([[0], [1]], [[7], [5]], [[0], [1]]):
        meaning = {"page_table": table, "kv_lens": [4, 2]}
        out, lse = startile.attention(rt.register(q), pool, pool, return_lse=True, **meaning)
        assert_accurate(out.read(), lse.read(), q, pool, pool, **meaning)


def test_kept_plans_are_bounded_in_bytes_with_their_page_tables(rt):
    q, pool = rt.zeros((2, 1, 1, 1), "f4"), rt.zeros((40, 1, 1, 1), "f4")
    tracemalloc.start()
    try:
        for page in range(40):
            table = np.full((2, 1 << 15), page)  # Half a MiB.
            startile.attention(q, pool, pool, page_table=table, kv_lens=[1 << 15, 1]).read()
        assert tracemalloc.get_traced_memory()[0] < 8 << 20
    finally:
        tracemalloc.stop()
