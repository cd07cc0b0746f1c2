"""Cases reduced from public bug reports against other attention libraries, numbered 1 to 17, and
after them more of the same kinds.

Q and K are zero unless stated, so the answer is the mean of the visible values.
"""

import math

import ml_dtypes
import numpy as np
import pytest

import startile
from oracle import DTYPES, random_qkv


@pytest.fixture(params=[None, (1, 1), (1, 2), (2, 3)], ids=str)
def tile(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["fused", "staged"])
def how(request, tile, rt):
    return {"tile": tile, "fuse": request.param}


@pytest.fixture(params=["attention", "attention_vjp"])
def attend(request, how):
    """Both entry points, since only `attention` has a kernel for so few queries."""
    if request.param == "attention":
        return lambda *arrays, **options: startile.attention(*arrays, **options, **how)
    return lambda *arrays, **options: startile.attention_vjp(*arrays, **options, **how)[0]


def rows(values, size=8, dtype=np.float32):
    return np.array(values, dtype)[..., None].repeat(size, -1)


def zeros(count):
    return rows([0] * count)


def test_01_a_wholly_masked_row_gives_zero(attend):
    mask = np.array([[True, True], [False, False]])
    out, lse = attend(zeros(2), zeros(2), rows([1, 3]), mask=mask, return_lse=True)
    assert np.array_equal(out, rows([2, 0]))
    np.testing.assert_allclose(lse, [math.log(2), -np.inf], rtol=1e-6)


@pytest.mark.parametrize(
    "hiding",
    [
        {"mask": np.array([False, False, True, True])},
        {"bias": np.array([-np.inf, -np.inf, 0, 0], np.float32)},
        {"window": (1, 0), "q_offset": 3},
    ],
    ids=["mask", "bias", "window"],
)
def test_02_the_first_key_tile_is_hidden(attend, hiding):
    assert np.array_equal(attend(zeros(1), zeros(4), rows([9, 9, 1, 3]), **hiding), rows([2]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_03_the_lowest_bias_is_just_added(attend, dtype):
    lowest = ml_dtypes.finfo(dtype).min
    bias = np.array([[0, lowest], [lowest, lowest]], dtype)
    q, k, v = (rows(values, 8, dtype) for values in ([0, 0], [0, 0], [1, 3]))
    assert np.array_equal(attend(q, k, v, bias=bias), rows([1, 2]))


def test_04_nan_in_a_masked_key(attend):
    out = attend(rows([1]), rows([0, np.nan]), rows([1, 3]), mask=np.array([True, False]))
    assert np.array_equal(out, rows([1]))


def test_05_the_gradient_of_huge_equal_scores(how):
    out, vjp = startile.attention_vjp(rows([1e4], 1), rows([1e4, 1e4], 1), rows([1, 3], 1), **how)
    assert out.item() == 2
    assert np.array_equal(vjp(rows([1], 1)).dv, rows([0.5, 0.5], 1))


def test_06_nan_in_the_cache_past_its_length(attend):
    k, v = rows([0, 0, np.nan, np.nan]), rows([1, 3, np.nan, np.nan])
    assert np.array_equal(attend(zeros(1), k, v, kv_lens=[2]), rows([2]))


@pytest.mark.parametrize("keys", [2, 7])
def test_07_a_nan_query_gives_nan(attend, keys):
    out, lse = attend(rows([np.nan]), rows([1] * keys), rows([1] * keys), return_lse=True)
    assert np.isnan(out).all()
    assert np.isnan(lse).all()


def test_08_float16_scores_beyond_its_range(attend):
    q, k, v = (rows(values, 64, np.float16) for values in ([256], [256, 256], [1, 3]))
    assert np.array_equal(attend(q, k, v), rows([2], 64))


@pytest.mark.parametrize(("scale", "expected"), [(0, [1, 3]), (-1, [1, 2])])
def test_09_zero_and_negative_scale_with_a_mask(attend, scale, expected):
    q, k, v = (rows(values, 1) for values in ([1, 1], [0, math.log(3)], [1, 5]))
    out = attend(q, k, v, causal=True, scale=scale)
    np.testing.assert_allclose(out, rows(expected, 1), rtol=1e-6)


def test_10_empty_packed_sequences_with_grouped_heads(attend):
    q, k, v = rows([[0, 0]] * 2), rows([[0]] * 3), rows([[1], [3], [7]])
    out = attend(q, k, v, layout="thd", cu_seqlens=([0, 0, 1, 1, 2], [0, 0, 2, 2, 3]))
    assert np.array_equal(out, rows([[2, 2], [7, 7]]))


@pytest.mark.parametrize(
    ("q_offset", "expected"),
    [
        ("bottom_right", [0, 0, 0, 1, 2]),
        ("top_left", [1, 2, 2, 2, 2]),
        (10**30, [2] * 5),
        (-(10**30), [0] * 5),
    ],
)
def test_11_more_queries_than_keys(attend, q_offset, expected):
    out = attend(zeros(5), zeros(2), rows([1, 3]), causal=True, q_offset=q_offset)
    assert np.array_equal(out, rows(expected))


@pytest.mark.parametrize("queries", [2, 9])
@pytest.mark.parametrize(
    "view", [np.s_[..., ::2], np.s_[..., ::-1, :], np.s_[..., ::-1], "transposed"], ids=str
)
def test_12_views_give_the_same_bits_as_copies(attend, view, queries):
    def viewed(x):
        return np.ascontiguousarray(x.mT).mT if view == "transposed" else x[view]

    views = [viewed(x) for x in random_qkv(heads=1, queries=queries, keys=5, size=18)]
    assert np.array_equal(attend(*views), attend(*map(np.ascontiguousarray, views)))


def test_13_a_window_with_no_other_mask(attend):
    out = attend(zeros(4), zeros(4), rows([0, 1, 2, 3]), window=(1, 0))
    assert np.array_equal(out, rows([0, 0.5, 1.5, 2.5]))


def test_14_softcap_does_not_revive_a_hidden_key(attend):
    bias = np.array([0, -np.inf], np.float32)
    out = attend(zeros(1), zeros(2), rows([1, 1000]), bias=bias, softcap=1)
    assert np.array_equal(out, rows([1]))


def test_15_grouped_heads_take_their_neighbours_key_head(attend):
    out = attend(rows([[0]] * 4), rows([[0]] * 2), rows([[10], [20]]))
    assert np.array_equal(out, rows([[10], [10], [20], [20]]))


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([(1, 0), (3, 200)], (3, 200)),
        ([(3, 200), (1, 0)], (3, 200)),
        ([(0, -np.inf), (0, -np.inf)], (0, -np.inf)),
    ],
)
def test_16_merging_far_apart_and_empty_states(rt, states, expected):
    out, lse = startile.merge_attention([(rows([o]), np.float32([lse])) for o, lse in states])
    assert np.array_equal(out, rows([expected[0]]))
    assert np.array_equal(lse, [expected[1]])


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("tile", [None, (3, 65), (65, 2), (7, 9), (16, 16), (64, 64)], ids=str)
def test_17_backward_drops_the_weights_that_forward_did(rt, tile, fuse):
    v, dout = np.eye(65, dtype="f4"), np.random.default_rng(0).standard_normal((65, 65), "f4")
    out, vjp = startile.attention_vjp(
        zeros(65), zeros(65), v, causal=True, dropout=0.5, tile=tile, fuse=fuse
    )
    assert 0.4 < np.count_nonzero(out) / np.tri(65).sum() < 0.6
    np.testing.assert_allclose(vjp(dout).dv, out.T @ dout, atol=1e-5)


def test_a_row_before_the_first_key_gives_zero(attend):
    out, lse = attend(zeros(2), zeros(2), rows([1, 3]), causal=True, q_offset=-1, return_lse=True)
    assert np.array_equal(out, rows([0, 1]))
    assert np.array_equal(lse, [-np.inf, 0])


def test_leading_keys_whose_scores_are_minus_infinity(attend):
    out = attend(rows([1]), rows([-np.inf, -np.inf, 0, 0]), rows([9, 9, 1, 3]))
    assert np.array_equal(out, rows([2]))


def test_nan_in_a_future_key_or_value(attend):
    k, v = rows([0, 0, np.nan, np.nan]), rows([1, 3, np.nan, np.nan])
    assert np.array_equal(attend(rows([1, 1]), k, v, causal=True, q_offset=0), rows([1, 2]))
    assert np.array_equal(attend(rows([1] * 4), k, v, causal=True)[:2], rows([1, 2]))


def test_the_gradient_of_a_row_of_the_lowest_bias(how):
    bias = np.full(2, np.finfo("f4").min)
    gradients = startile.attention_vjp(zeros(1), zeros(2), rows([1, 3]), bias=bias, **how)[1](
        rows([1])
    )
    assert np.array_equal(gradients.dv, rows([0.5, 0.5]))
    assert np.array_equal(gradients.dbias, [-4, 4])
