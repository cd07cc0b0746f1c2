"""Dropout's keep-mask is fair, and is a function of (seed, batch, head, query, key) alone."""

import itertools

import numpy as np
import pytest

import startile
from oracle import DTYPES, dense, kept, random_qkv

SHAPE = (3, 4, 96, 96)


def assert_rate(events, probability):
    """Within five standard deviations."""
    deviation = np.sqrt(probability * (1 - probability) / events.size)
    assert abs(events.mean() - probability) < 5 * deviation


@pytest.mark.parametrize("dropout", [0.001, 0.01, 0.1, 0.5, 0.9, 0.999])
def test_the_rate(rt, dropout):
    assert_rate(~kept((4, 8, 200, 200), dropout, seed=1), dropout)


@pytest.mark.parametrize("axis", range(4), ids=["batch", "head", "query", "key"])
def test_each_index_is_fair_and_independent_of_the_others(rt, axis):
    slices = np.moveaxis(kept((8, 8, 70, 70), 0.5, seed=0), axis, 0)
    for one in slices:
        assert_rate(one, 0.5)
    for one, other in itertools.combinations(slices, 2):
        assert_rate(one == other, 0.5)


def test_indices_do_not_stand_in_for_each_other(rt):
    keep = kept((12, 12, 12, 12), 0.5, seed=0)
    for a, b in itertools.combinations(range(4), 2):
        pair = np.moveaxis(keep, (a, b), (0, 1))
        assert_rate((pair == pair.swapaxes(0, 1))[np.triu_indices(12, 1)], 0.5)
        assert_rate(pair[1:, 1:] == pair[:-1, :-1], 0.5)
        assert_rate(pair[1:, :-1] == pair[:-1, 1:], 0.5)
        corners = pair[::2, ::2] ^ pair[::2, 1::2] ^ pair[1::2, ::2] ^ pair[1::2, 1::2]
        assert_rate(corners, 0.5)


def test_every_bit_of_the_seed_counts(rt):
    base = kept(SHAPE, 0.5, seed=0)
    for bit in range(64):
        assert_rate(kept(SHAPE, 0.5, seed=1 << bit) == base, 0.5)


def test_the_next_seed_is_not_a_shifted_or_shuffled_mask(rt):
    rows = [kept(SHAPE, 0.5, seed).reshape(-1, SHAPE[3]) for seed in range(4)]
    assert len(np.unique(np.concatenate(rows), axis=0)) == 4 * len(rows[0])
    for one, other in itertools.permutations(rows, 2):
        assert_rate(one[:, 1:] == other[:, :-1], 0.5)


def test_the_seed_is_taken_modulo_two_to_the_64(rt):
    for seed, same in ((-1, 2**64 - 1), (2**64 + 7, 7), (np.uint64(2**63), -(2**63))):
        assert np.array_equal(kept(SHAPE, 0.5, seed), kept(SHAPE, 0.5, same))


def test_no_seed_draws_a_fresh_one(rt):
    assert not np.array_equal(kept(SHAPE, 0.5, None), kept(SHAPE, 0.5, None))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("queries", [1, 8, 37])
def test_the_mask_is_the_same_for_every_shape_tiling_and_dtype(rt, queries, fuse, dtype):
    expected = kept(SHAPE, 0.3, seed=9)[:2, :2, :queries, :71]
    for tile in (None, (13, 17), (32, 64)):
        assert np.array_equal(kept(expected.shape, 0.3, 9, dtype, tile=tile, fuse=fuse), expected)


@pytest.mark.parametrize("queries", [2, 20])
def test_the_mask_is_the_same_in_every_layout_and_at_any_position(rt, queries):
    expected = kept((2, 4, queries, 24), 0.3, seed=9)
    q, k = np.zeros((2, queries, 4, 1), "f4"), np.zeros((2, 24, 2, 1), "f4")
    v = np.broadcast_to(np.eye(24, dtype="f4")[:, None], (2, 24, 2, 24))

    def keep(*arrays, **options):
        out = startile.attention(*arrays, dropout=0.3, seed=9, **options)
        return out.reshape(2, queries, 4, 24).swapaxes(1, 2) != 0

    assert np.array_equal(keep(q, k, v, layout="blhd"), expected)
    assert np.array_equal(keep(q, k, v, layout="blhd", causal=True, q_offset=30), expected)
    packed, starts = map(np.concatenate, (q, k, v)), ([0, queries, 2 * queries], [0, 24, 48])
    assert np.array_equal(keep(*packed, layout="thd", cu_seqlens=starts), expected)
    pools = (x[0].reshape(4, 6, 2, -1).swapaxes(1, 2)[::-1] for x in (k, v))
    paging = {"page_table": [[3, 2, 1, 0]] * 2, "kv_lens": [24, 24]}
    assert np.array_equal(keep(q, *pools, layout="blhd", **paging), expected)


@pytest.mark.parametrize("tile", [None, (5, 17), (33, 33)], ids=str)
def test_the_backward_pass_has_the_same_mask(rt, tile):
    x = np.zeros((2, 3, 50, 1), "f4")
    _, vjp = startile.attention_vjp(x, x, x.repeat(50, -1), dropout=0.3, seed=9, tile=tile)
    dv = vjp(np.broadcast_to(np.eye(50, dtype="f4"), (2, 3, 50, 50))).dv
    assert np.array_equal(dv.mT != 0, kept((2, 3, 50, 50), 0.3, seed=9))


def test_kept_weights_are_scaled_up_and_lse_ignores_dropout(rt):
    q, k, _ = random_qkv(dtype=np.float64)
    v = np.broadcast_to(np.eye(33), (1, 2, 33, 33))
    out, lse = startile.attention(q, k, v, dropout=0.3, seed=9, return_lse=True)
    weights, expected_lse = dense(q, k, v)
    np.testing.assert_allclose(out, np.where(out == 0, 0, weights / 0.7), rtol=1e-13)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-13)
