"""Attention by the dense formula, written apart from the kernels, and the accuracy rule."""

import ml_dtypes
import numpy as np

DTYPES = [np.dtype(t) for t in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)]


def dense(q, k, v, *, causal=False, scale=None, q_offset=0, dtype=np.float64):
    """(out, lse) of (batch, heads, length, size) arrays, with every step rounded to `dtype`."""
    wide = np.float32 if np.dtype(dtype).itemsize < 8 else np.dtype(dtype).type

    def rounded(x):
        return np.asarray(x).astype(dtype).astype(wide)

    group = q.shape[1] // k.shape[1]
    q, k, v = rounded(q), rounded(k).repeat(group, 1), rounded(v).repeat(group, 1)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    position = np.arange(q.shape[2])[:, None] + np.reshape(q_offset, (-1, 1, 1, 1))
    visible = (np.arange(k.shape[2]) <= position) | (not causal)

    with np.errstate(all="ignore"):
        scores = np.where(visible, rounded(rounded(q @ k.mT) * wide(scale)), -np.inf)
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        weights = rounded(weights / np.where(total == 0, 1, total))
        if np.isfinite(v).all():
            out = weights @ v
        else:  # Masks select: a hidden NaN must not be multiplied in.
            out = np.where(visible[..., None], weights[..., None] * v[:, :, None], 0).sum(-2)
        return rounded(out), (top + np.log(total))[..., 0]


def assert_accurate(out, lse, q, k, v, **options):
    """FlashAttention's rule: at most twice the error of the plain formula in the input's dtype,
    plus one rounding of the result and a few of the numbers that were summed."""
    finer = np.longdouble if q.dtype == np.float64 else np.float64
    exact, plain = (dense(q, k, v, **options, dtype=dtype) for dtype in (finer, q.dtype))
    assert out.dtype == q.dtype
    summed = np.abs(v[np.isfinite(v)]).max(initial=0), 1
    for ours, truth, rough, term in zip((out, lse), exact, plain, summed, strict=True):
        if ours is None:
            continue
        assert ours.shape == truth.shape
        finite = np.isfinite(truth)
        np.testing.assert_array_equal(ours.astype(float)[~finite], truth[~finite])
        largest = np.abs(truth[finite]).max(initial=0)
        floor = _eps(ours.dtype) * largest + 4 * _eps(rough.dtype) * max(largest, float(term))
        error = np.abs(ours.astype(float)[finite] - truth[finite]).max(initial=0)
        assert error <= 2 * np.abs(rough[finite] - truth[finite]).max(initial=0) + floor


def _eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def random_qkv(batch=1, heads=2, kv_heads=None, queries=33, keys=None, size=8, value_size=None,
               dtype=np.float32, seed=0):  # fmt: skip
    rng, keys = np.random.default_rng(seed), queries if keys is None else keys
    kv = (batch, kv_heads or heads, keys)
    shapes = (batch, heads, queries, size), (*kv, size), (*kv, value_size or size)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]
