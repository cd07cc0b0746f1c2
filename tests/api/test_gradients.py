"""`attention_vjp` under every option: its values, its bits, its memory and its saved inputs."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import startile
from calls import (
    LAYOUTS,
    OPTIONS,
    assert_matches_finite_differences,
    check_backward,
    random_call,
    read,
    smooth_call,
)
from oracle import DTYPES, GRADIENTS, assert_gradients_accurate, random_qkv


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_alone(rt, option):
    for seed, dtype in enumerate(DTYPES * 2, 100 + 8 * OPTIONS.index(option)):
        check_backward(
            rt, random_call(seed, dtype=dtype, options=[option], layout=LAYOUTS[seed % 3])
        )


def test_each_pair_of_options(rt):
    for seed, pair in enumerate(itertools.combinations(OPTIONS, 2), 200):
        check_backward(rt, random_call(seed, options=pair))


@pytest.mark.parametrize("first", range(5000, 5100, 50))
def test_any_mix_of_options_and_no_input_is_written(rt, first):
    for seed in range(first, first + 50):
        call = random_call(seed)
        before = [x.tobytes() for x in call.operands.values()]
        check_backward(rt, call)
        assert [x.tobytes() for x in call.operands.values()] == before


@pytest.mark.parametrize("seed", range(6000, 6012))
def test_long_sequences(rt, seed):
    check_backward(rt, random_call(seed, longest=450))


@pytest.mark.parametrize("seed", range(9))
def test_finite_differences(rt, seed):
    call = smooth_call(seed)
    gradients = call.backward(rt)[2]
    named = {name: getattr(gradients, name) for name in GRADIENTS}
    assert_matches_finite_differences(named, call, lambda call: call.forward(rt)[0])


@pytest.mark.parametrize("tile", [None, (4, 5)], ids=str)
@pytest.mark.parametrize("axes", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_dbias_sums_over_the_axes_that_broadcast(rt, axes, tile):
    q, k, v = random_qkv(2, 4, 2, queries=9, keys=13)
    shape = np.where(axes, (2, 4, 9, 13), 1)
    small = np.random.default_rng(0).standard_normal(shape, "f4")
    for bias in (small, np.broadcast_to(small, (2, 4, 9, 13))):
        _, vjp = startile.attention_vjp(q, k, v, bias=bias, tile=tile)
        assert_gradients_accurate(vjp(q), q, q, k, v, bias=bias)


def test_one_array_as_q_k_and_v_and_broadcast_over_heads(rt):
    x = np.broadcast_to(random_qkv(heads=1)[0], (2, 3, 33, 8))
    _, vjp = startile.attention_vjp(x, x, x, causal=True)
    assert_gradients_accurate(vjp(x), x, x, x, x, causal=True)


@pytest.mark.parametrize("index", [0, (0, 0)], ids=["hld", "ld"])
def test_leading_axes_are_optional(rt, index):
    q, k, v = (x[index] for x in random_qkv())
    bias = np.eye(33, dtype="f4")
    _, vjp = startile.attention_vjp(q, k, v, bias=bias)
    assert_gradients_accurate(vjp(q), q, q, k, v, bias=bias)


@pytest.mark.parametrize(
    "axis", range(6), ids=["batch", "heads", "queries", "keys", "size", "value_size"]
)
def test_an_empty_axis(rt, axis):
    b, h, queries, keys, size, value_size = (0 if i == axis else 2 for i in range(6))
    shapes = (b, h, queries, size), (b, h, keys, size), (b, h, keys, value_size), (1,)
    q, k, v, bias = (np.ones(shape, "f4") for shape in shapes)
    out, vjp = startile.attention_vjp(q, k, v, bias=bias, scale=0)
    gradients = vjp(np.ones_like(out))
    assert np.array_equal(gradients.dq, 0 * q)
    assert np.array_equal(gradients.dk, 0 * k)
    assert np.array_equal(gradients.dv, v * (queries > 0))
    assert np.array_equal(gradients.dbias, [0])


def bits(rt, call):
    out, lse, gradients = call.backward(rt)
    results = (*call.forward(rt), out, lse, *(getattr(gradients, name) for name in GRADIENTS))
    return tuple(read(x).tobytes() for x in results if x is not None)


@pytest.mark.parametrize("seed", range(7000, 7012))
def test_a_tile_fixes_the_bits_under_every_policy_and_worker_count(seed):
    options = ["bias", "sinks", *OPTIONS[seed % 4 :: 4]]
    call = random_call(seed, dtype=np.float32, longest=100, options=options)
    call, results = call.changed(how=call.how | {"tile": (24, 20)}), set()
    for policy, workers in [("eager", 1), ("dmda", 2), ("dmdas", 5)]:
        with startile.Runtime(cpu=workers, policy=policy, home=False) as rt:
            results.add(bits(rt, call))
    assert len(results) == 1


@pytest.mark.parametrize("workers", [2, 5])
def test_a_large_call_is_accurate_and_repeats_its_bits(workers):
    q, k, v = random_qkv(heads=2, kv_heads=1, queries=900, size=32)
    options = {"causal": True, "bias": k[0, 0, :, 0], "sinks": np.float32([0, 3])}
    with startile.Runtime(cpu=workers, home=False):
        runs = [startile.attention_vjp(q, k, v, **options)[1](q) for _ in range(4)]
    for name in GRADIENTS:
        assert len({getattr(run, name).tobytes() for run in runs}) == 1, name
    assert_gradients_accurate(runs[0], q, q, k, v, **options)


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias and dropout"])
def test_memory_is_linear_in_length(extras):
    def peak_bytes(length):
        q, k, v = random_qkv(heads=1, queries=length, size=4)
        options = {"bias": np.zeros(length, "f4"), "dropout": 0.1} if extras else {}
        with startile.Runtime(cpu=2, home=False):
            tracemalloc.start()
            try:
                startile.attention_vjp(q, k, v, **options)[1](q)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    peak_bytes(64)  # Compiles.
    short, long = peak_bytes(3000), peak_bytes(12_000)
    assert long < 6 * short
    assert long < 12_000**2 * 4 / 25  # Of the score matrix.


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_16_bit_dq_does_not_gain_the_mean_of_the_keys(rt, dtype):
    q, k, v = random_qkv(heads=1, queries=64, keys=1024, size=64)
    dout, q, k, v = (x.astype(dtype) for x in (q[:, :, ::-1], 0.3 * q, k + 2, v + 2))
    assert_gradients_accurate(startile.attention_vjp(q, k, v)[1](dout), dout, q, k, v)


@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
def test_the_unused_part_of_a_16_bit_cache_gets_no_task(rt, paged):
    q, k, v = random_qkv(heads=1, queries=4, keys=32, size=64, dtype=np.float16)
    _, dk, dv, *_ = startile.attention_vjp(q, k, v)[1](q)
    cache = np.zeros((2, 4096, 1, 32, 64) if paged else (2, 1, 1, 4096 * 32, 64), np.float16)
    used = np.s_[:, 3000:3001] if paged else np.s_[..., :32, :]
    cache[used] = k, v
    rt.trace.clear()
    table = [[3000]] if paged else None
    gradients = startile.attention_vjp(q, *cache, kv_lens=[32], page_table=table)[1](q)
    cache[used] = dk, dv
    assert np.array_equal(gradients[1:3], cache)
    assert rt.trace.summary(by="codelet")["total"].tasks == 4  # For out, dq, dk and dv.


def test_slopes_that_want_a_gradient_are_refused():
    q, slopes = torch.ones(2, 3, 4), torch.ones(2, requires_grad=True)
    with pytest.raises(startile.UnsupportedError, match="alibi has no gradient"):
        startile.attention(q, q, q, alibi=slopes)


def test_a_misspelt_option_gets_a_hint():
    with pytest.raises(startile.ArgumentTypeError, match="did you mean 'return_lse'"):
        startile.attention_vjp(*random_qkv(), return_ls=True)


def test_vjp_is_repeatable_with_any_dout(rt):
    q, k, v = random_qkv()
    _, vjp = startile.attention_vjp(q, k, v, dropout=0.5)
    first, doubled, again = vjp(q), vjp(2 * q), vjp(q)
    for name in ("dq", "dk", "dv"):
        assert np.array_equal(getattr(first, name), getattr(again, name))
        assert np.array_equal(2 * getattr(first, name), getattr(doubled, name))


@pytest.mark.parametrize("kind", [np.ndarray, torch.Tensor, startile.Handle])
def test_results_are_of_the_kind_that_q_is(rt, kind):
    convert = {np.ndarray: np.asarray, torch.Tensor: torch.tensor, startile.Handle: rt.register}[
        kind
    ]
    q, k, v = random_qkv()
    extras = {"bias": np.eye(33, dtype="f4"), "sinks": np.ones(2, "f4")}
    expected = startile.attention_vjp(q, k, v, **extras)[1](q)
    out, vjp = startile.attention_vjp(convert(q), k, v, **extras)
    gradients = vjp(convert(q))
    assert isinstance(out, kind)
    for name in GRADIENTS:
        assert isinstance(getattr(gradients, name), kind)
        assert np.array_equal(read(getattr(gradients, name)), getattr(expected, name))


def test_handles_run_both_passes_without_waiting_on_the_forward_runtime(rt):
    q, k, v = random_qkv()
    hq, hk, hv = map(rt.register, (q, k, v))
    dout = rt.register(np.zeros_like(q))
    _, vjp = startile.attention_vjp(hq, hk, hv, tile=(8, 8))
    with startile.Runtime(cpu=1, home=False) as inner, dout.acquire("w") as late:
        gradients = vjp(dout)
        late[...] = k
        assert inner.trace.tasks == []
    assert_gradients_accurate(gradients, k, q, k, v)


@pytest.mark.parametrize("seed", range(6))
def test_the_lse_alone_has_the_gradient_that_finite_differences_give(rt, seed):
    call = smooth_call(seed)
    dlse = call.draw_dlse()
    gradients = call.changed(dout=0 * call.dout).backward(rt, dlse)[2]

    def lse_of(call):
        return np.nan_to_num(call.forward(rt)[1], neginf=0)

    named = {name: getattr(gradients, name) for name in GRADIENTS}
    assert_matches_finite_differences(named, call.changed(dout=dlse), lse_of)


def test_a_row_that_sees_no_key_ignores_its_dlse_unless_it_has_a_sink(rt):
    q, k, v = random_qkv(heads=1)
    dlse, options = np.zeros(q.shape[:-1], "f4"), {"causal": True, "q_offset": -1}
    dlse[..., 0] = np.nan
    gradients = startile.attention_vjp(q, k, v, **options)[1](0 * q, dlse)
    assert not any(x.any() for x in gradients[:3])
    dlse[..., 0] = 3
    assert startile.attention_vjp(q, k, v, sinks=[0.5], **options)[1](0 * q, dlse).dsinks == 3


@pytest.mark.parametrize("dlse", [np.zeros((1, 2, 32), "f4"), np.zeros((1, 2, 33), "f2")])
def test_a_dlse_unlike_the_lse_is_refused(rt, dlse):
    q, k, v = random_qkv(dtype=np.float16)
    with pytest.raises(startile.ArgumentError, match=r"dlse is .* lse is float32 \(1, 2, 33\)"):
        startile.attention_vjp(q, k, v)[1](q, dlse)
