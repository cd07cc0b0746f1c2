"""Cases reduced from public bug reports against other attention libraries.

Q and K are zero unless stated, so the answer is the mean of the visible values.
"""

import math

import numpy as np
import pytest

import startile
from oracle import random_qkv


@pytest.fixture(params=[None, (1, 1), (2, 3)], ids=str)
def tile(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["fused", "staged"])
def attend(request, tile, rt):
    return lambda *arrays, **options: startile.attention(
        *arrays, tile=tile, fuse=request.param, **options
    )


def rows(values, size=8, dtype=np.float32):
    return np.array(values, dtype)[..., None].repeat(size, -1)


def test_a_row_that_sees_nothing_gives_zero(attend):
    out, lse = attend(
        rows([0, 0]), rows([0, 0]), rows([1, 3]), causal=True, q_offset=-1, return_lse=True
    )
    assert np.array_equal(out, rows([0, 1]))
    assert np.array_equal(lse, [-np.inf, 0])


def test_leading_keys_whose_scores_are_minus_infinity(attend):
    assert np.array_equal(
        attend(rows([1]), rows([-np.inf, -np.inf, 0, 0]), rows([9, 9, 1, 3])), rows([2])
    )


def test_nan_in_a_hidden_key_or_value(attend):
    k, v = rows([0, 0, np.nan, np.nan]), rows([1, 3, np.nan, np.nan])
    assert np.array_equal(attend(rows([1, 1]), k, v, causal=True, q_offset=0), rows([1, 2]))
    assert np.array_equal(attend(rows([1] * 4), k, v, causal=True)[:2], rows([1, 2]))


def test_huge_equal_scores(attend):
    assert attend(rows([1e4], 1), rows([1e4, 1e4], 1), rows([1, 3], 1)).item() == 2


@pytest.mark.parametrize("keys", [2, 7])
def test_a_nan_query_gives_nan(attend, keys):
    out, lse = attend(rows([np.nan]), rows([1] * keys), rows([1] * keys), return_lse=True)
    assert np.isnan(out).all()
    assert np.isnan(lse).all()


def test_float16_scores_beyond_its_range(attend):
    q, k, v = (rows(values, 64, np.float16) for values in ([256], [256, 256], [1, 3]))
    assert np.array_equal(attend(q, k, v), rows([2], 64))


@pytest.mark.parametrize(("scale", "expected"), [(0, [1, 3]), (-1, [1, 2])])
def test_zero_and_negative_scale_with_a_mask(attend, scale, expected):
    out = attend(
        rows([1, 1], 1), rows([0, math.log(3)], 1), rows([1, 5], 1), causal=True, scale=scale
    )
    np.testing.assert_allclose(out, rows(expected, 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("q_offset", "expected"),
    [
        ("bottom_right", [0, 0, 0, 1, 2]),
        ("top_left", [1, 2, 2, 2, 2]),
        (10**30, [2] * 5),
        (-(10**30), [0] * 5),
    ],
)
def test_more_queries_than_keys(attend, q_offset, expected):
    out = attend(rows([0] * 5), rows([0, 0]), rows([1, 3]), causal=True, q_offset=q_offset)
    assert np.array_equal(out, rows(expected))


@pytest.mark.parametrize(
    "view", [np.s_[..., ::2], np.s_[..., ::-1, :], np.s_[..., ::-1], "transposed"], ids=str
)
def test_views_give_the_same_bits_as_copies(attend, view):
    views = [x.mT if view == "transposed" else x[view] for x in random_qkv(queries=10, size=18)]
    assert np.array_equal(attend(*views), attend(*map(np.ascontiguousarray, views)))


def test_grouped_heads_take_their_neighbours_key_head(attend):
    out = attend(rows([[0]] * 4), rows([[0]] * 2), rows([[10], [20]]))
    assert np.array_equal(out, rows([[10], [10], [20], [20]]))
