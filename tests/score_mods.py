"""Score and mask functions to test with, and an oracle that applies them to whole tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import startile


class Case(NamedTuple):
    score_mod: Callable | None = None
    mask_mod: Callable | None = None
    learned: tuple = ()
    """The captured arrays that have gradients."""


def cases(shape, xp=np, place=lambda x: x, dtype=np.float64):
    """For scores of this shape, with the functions of `xp`. `place` converts a NumPy array."""
    (batch, heads, queries, keys), rng = shape, np.random.default_rng(0)
    length = max(queries, keys)

    def normal(*shape):
        return place(rng.standard_normal(shape).astype(dtype))

    document = place(np.sort(rng.integers(0, 5, (batch, length))).astype(np.int32))
    prefix = place(rng.integers(0, keys, batch))
    ancestors = np.eye(queries, dtype=bool)
    for node in range(1, queries):
        ancestors[node] |= ancestors[rng.integers(node)]
    ancestors, before_tree = place(ancestors), max(0, keys - queries)
    relative, buckets, gain = normal(heads, 2 * length), normal(heads, 9), normal(heads)
    of_query, of_key, of_kind = normal(batch, queries, 3), normal(heads, keys, 3), normal(heads, 4)
    kinds = place(rng.integers(0, 4, (queries, keys), np.uint8).astype(np.int64))

    def same_document(b, h, i, j):
        return (document[b, i] == document[b, j]) & (j <= i)

    def near(i, j, sides, reach):
        """On a grid of these sides."""
        found, stride = True, 1
        for side in sides:
            found = found & (abs(i // stride % side - j // stride % side) <= reach)
            stride *= side
        return found

    def tree(b, h, i, j):
        return (j < before_tree) | ancestors[i, xp.clip(j - before_tree, 0, queries - 1)]

    def bucketed(score, b, h, i, j):
        bucket = xp.clip(xp.log2(abs(i - j) + 1.0), 0, 8)
        return score + buckets[h, bucket.long() if xp is torch else bucket.astype(int)]

    return {
        "documents": Case(lambda s, b, h, i, j: s + relative[h, i - j], same_document, (relative,)),
        "prefix": Case(None, lambda b, h, i, j: (j < prefix[b]) | (j <= i)),
        "plane": Case(None, lambda b, h, i, j: near(i, j, (13, 1000), 2)),
        "space": Case(None, lambda b, h, i, j: near(i, j, (5, 6, 1000), 1)),
        "tree": Case(None, tree),
        "strided": Case(None, lambda b, h, i, j: ~((i - j) % (h + 2) != 0) & (i != 3)),
        "buckets": Case(bucketed, None, (buckets,)),
        "gain": Case(lambda s, b, h, i, j: 3 * xp.tanh(s * gain[h]), None, (gain,)),
        "low rank": Case(
            lambda s, b, h, i, j: s + (of_query[b, i] * of_key[h, j]).sum(-1),
            None,
            (of_query, of_key),
        ),
        "edges": Case(
            lambda s, b, h, i, j: xp.where(
                kinds[i, j] == 0, -math.inf, s * of_kind[h, kinds[i, j]]
            ),
            None,
            (of_kind,),
        ),
    }


NAMES = [*cases((1, 1, 1, 1))]


def leaf(x):
    tensor = torch.from_numpy(x.astype(np.float64) if "float" in x.dtype.name else x)
    return tensor.requires_grad_(tensor.is_floating_point())


def dense(q, k, v, score_mod=None, mask_mod=None, keep=True):
    """(out, lse, largest score) of tensors."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod is not None:
        scores = score_mod(scores, *indices).to(q.dtype)
    keep = (scores != -math.inf) & keep & (True if mask_mod is None else mask_mod(*indices))
    has_key = keep.any(-1, keepdim=True)
    scores = scores.where(keep, -math.inf).where(has_key, 0)
    stats = (x.where(has_key[..., 0], -math.inf) for x in (scores.logsumexp(-1), scores.amax(-1)))
    return (scores.softmax(-1) * has_key) @ v, *stats


def assert_near(found, expected, tolerance, name=""):
    """Relative to the largest element."""
    found = found.read() if isinstance(found, startile.Handle) else found
    found, expected = (
        x.detach().double().numpy() if torch.is_tensor(x) else x.astype(np.float64)
        for x in (found, expected)
    )
    size = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(found, expected, 0, tolerance * size, err_msg=name, strict=True)


TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def check(name, q, k, v, place=lambda x: x, **how):
    """A case's results, and all its gradients with one for the lse too, against the oracle."""
    shape, rng = (*q.shape[:3], k.shape[2]), np.random.default_rng(1)
    wide, tolerance = np.float64 if q.dtype == np.float64 else np.float32, TOLERANCES[q.dtype.name]
    ours, theirs = cases(shape, np, place, wide)[name], cases(shape, torch, leaf, wide)[name]
    inputs = [*map(leaf, (q, k, v))]
    out, lse, _ = dense(*inputs, *theirs[:2])
    dout = rng.standard_normal(out.shape).astype(q.dtype)
    dlse = rng.standard_normal(lse.shape).astype(wide)
    loss = (out * leaf(dout)).sum() + (lse.nan_to_num(neginf=0) * leaf(dlse)).sum()
    gradients = torch.autograd.grad(loss, [*inputs, *theirs.learned])

    options = {"score_mod": ours.score_mod, "mask_mod": ours.mask_mod, "return_lse": True, **how}
    q, k, v, dout, dlse = map(place, (q, k, v, dout, dlse))
    results, vjp = startile.attention_vjp(q, k, v, **options)
    found = vjp(dout, dlse, captured=ours.learned)
    everything = *startile.attention(q, k, v, **options), *results, *found[:3], *found.dcaptured
    for n, pair in enumerate(zip(everything, (out, lse, out, lse, *gradients), strict=True)):
        assert_near(*pair, tolerance, f"result {n}")
