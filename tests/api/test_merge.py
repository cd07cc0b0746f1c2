"""`merge_attention` joins the results for disjoint sets of keys into the result for them all."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import startile
from calls import STRIDINGS, read
from oracle import (
    DTYPES,
    assert_accurate,
    assert_merge_gradients_accurate,
    dense,
    random_parts,
    random_qkv,
)


def parts(q, k, v, cuts, **options):
    """Causal attention to each range of keys, so that early queries leave empty states."""
    return [
        startile.attention(
            q, k[:, :, a:b], v[:, :, a:b], causal=True, q_offset=-a, return_lse=True, **options
        )
        for a, b in itertools.pairwise(cuts)
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cuts", [(0, 40), (0, 17, 40), (0, 0, 1, 9, 39, 40), range(41)], ids=len)
def test_ranges_of_keys_merge_into_the_whole(rt, dtype, cuts):
    q, k, v = random_qkv(2, 3, queries=40, value_size=19, dtype=dtype)
    states = parts(q, k, v, cuts)
    for ordered in (states, states[::-1]):
        out, lse = startile.merge_attention(ordered)
        assert lse.dtype == states[0][1].dtype
        assert_accurate(out, lse, q, k, v, causal=True)


@pytest.mark.parametrize("shape", [(5,), (7, 1), (3, 7, 17), (2, 3, 7, 33), (2, 0, 4), (3, 0)])
@pytest.mark.parametrize("striding", STRIDINGS)
def test_any_shape_and_strides_match_the_formula(rt, shape, striding):
    rng = np.random.default_rng(0)
    outs, lses = rng.standard_normal((3, *shape)), 5 * rng.standard_normal((3, *shape[:-1]))
    total = np.logaddexp.reduce(lses)
    out, lse = startile.merge_attention(
        [(striding(outs[i]), striding(lses[i]) if shape[:-1] else lses[i, ...]) for i in range(3)]
    )
    assert (out.shape, lse.shape) == (shape, shape[:-1])
    np.testing.assert_allclose(out, (outs * np.exp(lses - total)[..., None]).sum(0), atol=1e-14)
    np.testing.assert_allclose(lse, total, atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_empty_state_is_the_identity(rt, dtype):
    ((out, lse),) = parts(*random_qkv(dtype=dtype), (1, 33))
    lse[0, 0, 5] = ml_dtypes.finfo(lse.dtype).min
    empty = np.zeros_like(out), np.full_like(lse, -np.inf)
    for states in ([(out, lse)], [empty, (out, lse)], [(out, lse), empty, empty]):
        assert all(map(np.array_equal, startile.merge_attention(states), (out, lse)))


def test_a_sink_given_to_one_part_counts_once(rt):
    q, k, v = random_qkv()
    sinks = np.float32([0, 3])
    states = parts(q, k, v, (0, 10)) + parts(q, k, v, (10, 33), sinks=sinks)
    assert_accurate(*startile.merge_attention(states), q, k, v, causal=True, sinks=sinks)


@pytest.mark.parametrize("which", [0, 1], ids=["out", "lse"])
def test_nan_reaches_its_row_alone(rt, which):
    states = parts(*random_qkv(), (0, 10, 33))
    states[1][which][0, 1, 20] = np.nan
    out, _ = startile.merge_attention(states)
    assert np.argwhere(np.isnan(out).any(-1)).tolist() == [[0, 1, 20]]


@pytest.mark.parametrize("kind", [torch.Tensor, startile.Handle])
def test_what_goes_in_comes_out(rt, kind):
    arrays = random_qkv()
    convert = torch.from_numpy if kind is torch.Tensor else rt.register
    results = startile.merge_attention(parts(*map(convert, arrays), (0, 10, 33)))
    assert all(isinstance(x, kind) for x in results)
    assert_accurate(*(np.asarray(read(x)) for x in results), *arrays, causal=True)


def test_handles_merge_without_waiting(rt):
    q, k, v = random_qkv()
    hq, hk, hv = (rt.register(x.copy()) for x in (q, k, v))
    with hv.acquire("rw") as values:
        out, _ = startile.merge_attention(parts(hq, hk, hv, (0, 10, 33)))
        values *= 2
    np.testing.assert_allclose(out.read(), dense(q, k, 2 * v, causal=True)[0], atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 0, 4), (3, 0), (3, 70_000, 8)], ids=str)
def test_gradients_of_no_rows_no_columns_and_several_tasks(rt, shape):
    states, dout, dlse = random_parts(shape, np.float32)
    gradients = startile.merge_attention_vjp(states)[1](dout, dlse)
    assert_merge_gradients_accurate(gradients, states, dout, dlse)


def test_parts_whose_lse_is_the_lowest_number_share_the_gradient(rt):
    part = np.ones((1, 4), "f4"), np.full(1, np.finfo("f4").min)
    gradients = startile.merge_attention_vjp([part, part])[1](part[0], np.ones(1, "f4"))
    assert {x for pair in gradients for array in pair for x in array.flat} == {0.5}


def test_jax_arrays_have_gradients(rt):
    import jax

    states, dout, dlse = random_parts((3, 4), np.float32)
    _, vjp = jax.vjp(startile.merge_attention, states)
    (gradients,) = jax.tree.map(np.asarray, vjp((dout, dlse)))
    assert_merge_gradients_accurate(gradients, states, dout, dlse)
