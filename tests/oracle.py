"""Attention and its gradients by the dense formulas, written apart from the kernels, and the
accuracy rule.

Every function takes the arrays and the meaning options of `startile.attention`, in any layout.
Only dropout's keep-mask comes from Startile itself, since any fair one is right.
"""

import ml_dtypes
import numpy as np

import startile

DTYPES = [np.dtype(t) for t in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)]
GRADIENTS = ("dq", "dk", "dv", "dbias", "dsinks")


def dense(q, k, v, *, dtype=np.float64, **options):
    """(out, lse), with every step rounded to `dtype`."""
    values, _ = _evaluate(None, q, k, v, dtype, **options)
    return values["out"], values["lse"]


def dense_gradients(dout, q, k, v, *, dtype=np.float64, **options):
    """The gradients of sum(out * dout) by name, with None for an absent bias or sinks. The option
    `dlse` adds sum(lse * dlse)."""
    values, _ = _evaluate(dout, q, k, v, dtype, **options)
    return {name: values.get(name) for name in GRADIENTS}


def assert_accurate(out, lse, q, k, v, **options):
    """FlashAttention's rule: at most twice the error of the plain formula in the input's dtype,
    plus one rounding of the result and a few of the numbers that were summed."""
    assert out.dtype == q.dtype
    ours = {"out": out} if lse is None else {"out": out, "lse": lse}
    _assert_within(2, ours, None, q, k, v, options)


def assert_gradients_accurate(gradients, dout, q, k, v, **options):
    """The same rule at three times the error, for an object with `.dq` and so on."""
    inputs = (q, k, v, options.get("bias"), options.get("sinks"))
    ours = {}
    for name, x in zip(GRADIENTS, inputs, strict=True):
        gradient = getattr(gradients, name)
        if x is None:
            assert gradient is None, name
        else:
            ours[name] = gradient.read() if isinstance(gradient, startile.Handle) else gradient
            assert ours[name].dtype == x.dtype, name
    _assert_within(3, ours, dout, q, k, v, options)


def assert_merge_gradients_accurate(gradients, parts, dout, dlse):
    """Against the formula in float64, within a few roundings of each dtype."""
    outs, lses = (np.stack(column).astype(float) for column in zip(*parts, strict=True))
    top = np.nan_to_num(lses.max(0), neginf=0)
    weights = np.exp(lses - top)
    weights /= np.maximum(weights.sum(0), 1e-300)
    outs, dout = np.where(weights[..., None] > 0, outs, 0), dout.astype(float)
    products = (outs * dout).sum(-1)
    dlses = weights * (products - (weights * products).sum(0) + (0 if dlse is None else dlse))
    wide = _eps(_wide(parts[0][0].dtype)) * (8 + np.abs(outs * dout).sum(-1).max(initial=0))
    for found, expected, part in zip(
        gradients, zip(weights[..., None] * dout, dlses, strict=True), parts, strict=True
    ):
        for ours, truth, x in zip(found, expected, part, strict=True):
            assert (ours.shape, ours.dtype) == (x.shape, x.dtype)
            np.testing.assert_allclose(ours.astype(float), truth, _eps(x.dtype), 4 * wide)


def random_parts(shape, dtype, count=3):
    """For `merge_attention`, with a dout and a dlse. A row that saw no key has an out of NaN."""
    rng = np.random.default_rng(0)
    outs, lses = (
        rng.standard_normal((count + 1, *shape)),
        3 * rng.standard_normal((count + 1, *shape[:-1])),
    )
    empty = rng.random(lses.shape) < 0.3
    empty[0] = False
    outs[empty], lses[empty] = np.nan, -np.inf
    (dout, dlse), *parts = (
        (outs[n].astype(dtype), lses[n, ...].astype(_wide(dtype))) for n in range(count + 1)
    )
    return parts, dout, dlse


def kept(shape, dropout, seed, dtype=np.float32, **how):
    """Which of the (batch, heads, queries, keys) weights dropout keeps, read off as the output for
    equal scores and V = identity."""
    batch, heads, queries, keys = shape
    q, k = (np.zeros((batch, heads, n, 1), dtype) for n in (queries, keys))
    v = np.broadcast_to(np.eye(keys, dtype=dtype), (batch, heads, keys, keys))
    return startile.attention(q, k, v, dropout=dropout, seed=seed, **how) != 0


def random_qkv(batch=1, heads=2, kv_heads=None, queries=33, keys=None, size=8, value_size=None,
               dtype=np.float32, seed=0):  # fmt: skip
    rng, keys = np.random.default_rng(seed), queries if keys is None else keys
    kv = (batch, kv_heads or heads, keys)
    shapes = (batch, heads, queries, size), (*kv, size), (*kv, value_size or size)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def places(q, k, layout="bhld", kv_lens=None, cu_seqlens=None, page_table=None):
    """For each sequence, the indices that give its queries and its valid keys as
    (length, heads, size)."""
    cu_q, cu_k = cu_seqlens or (None, None)

    def place(x, cu, b, length=None):
        if layout == "thd":
            return (np.arange(cu[b], cu[b + 1])[:length],)
        if layout == "blhd":
            return b, np.arange(x.shape[1])[:length]
        return b, slice(None), np.arange(x.shape[2])[:length]

    for b in range(len(cu_q) - 1 if layout == "thd" else len(q)):
        length = None if kv_lens is None else int(kv_lens[b])
        if page_table is None:
            yield place(q, cu_q, b), place(k, cu_k, b, length)
        else:
            entries, slots = np.divmod(np.arange(length), k.shape[2])
            yield place(q, cu_q, b), (np.asarray(page_table[b], int)[entries], slice(None), slots)


def _assert_within(factor, ours, dout, q, k, v, options):
    finer = np.longdouble if q.dtype == np.float64 else np.float64
    exact, slack = _evaluate(dout, q, k, v, finer, **options)
    plain, _ = _evaluate(dout, q, k, v, q.dtype, **options)
    for name, result in ours.items():
        truth, value = exact[name], result.astype(float)
        assert value.shape == truth.shape, name
        finite = np.isfinite(truth)
        np.testing.assert_array_equal(value[~finite], truth[~finite], err_msg=name)
        error = np.abs(value[finite] - truth[finite])
        rough = np.abs(plain[name][finite] - truth[finite])
        info = ml_dtypes.finfo(result.dtype)
        rounding = float(info.eps) * np.maximum(np.abs(truth[finite]), float(info.tiny))
        allowed = factor * rough[np.isfinite(rough)].max(initial=0) + rounding + slack[name][finite]
        wrong = ~(error <= allowed)
        assert not wrong.any(), (
            f"{name}{np.argwhere(finite)[wrong][0].tolist()} is off by {error[wrong][0]:.3g}, "
            f"and {allowed[wrong][0]:.3g} is allowed ({wrong.sum()} of {wrong.size} are wrong)"
        )


def _evaluate(dout, q, k, v, dtype, *, layout="bhld", kv_lens=None, cu_seqlens=None,
              page_table=None, q_offset=0, mask=None, bias=None, alibi=None, sinks=None,
              dropout=0.0, seed=None, dlse=None, **rest):  # fmt: skip
    """Two dicts of arrays by name: the results, and how far rounding may move each element."""
    shapes = {"out": (*q.shape[:-1], v.shape[-1]), "lse": q.shape[:-1]}
    if dout is not None:
        inputs = zip(GRADIENTS, (q, k, v, bias, sinks), strict=True)
        shapes |= {name: x.shape for name, x in inputs if x is not None}

    def full(x, ndim=3 if layout == "thd" else 4):
        return x if x is None else x[(None,) * (ndim - x.ndim)]

    def corner(x, b, queries, keys):
        return x if x is None else full(x, 4)[b % len(full(x, 4)), :, :queries, :keys]

    dlse = (np.zeros(shapes["lse"]) if dlse is None else dlse)[..., None]
    q, k, v, dout, dlse = map(full, (q, k, v, dout, dlse))
    sequences = list(places(q, k, layout, kv_lens, cu_seqlens, page_table))
    batch, heads = len(sequences), q.shape[2 if layout == "blhd" else 1]
    keep = None
    if dropout and batch:
        longest = [max(len(place[-1]) for place in side) for side in zip(*sequences, strict=True)]
        with startile.Runtime(cpu=1, devices=[], home=False):  # Not the device under test.
            keep = kept((batch, heads, *longest), dropout, seed)

    values, slack = ({n: np.zeros(s, _wide(dtype)) for n, s in shapes.items()} for _ in range(2))
    values["lse"][...] = -np.inf
    for b, (rows, columns) in enumerate(sequences):
        queries, keys = len(rows[-1]), len(columns[-1])
        if q_offset is None or isinstance(q_offset, str):
            offset = keys - queries if q_offset == "bottom_right" else 0
        else:
            offset = int(np.broadcast_to(q_offset, batch)[b])
        with np.errstate(all="ignore"):
            results = _sequence(
                None if dout is None else dout[rows].swapaxes(0, 1),
                *(x.swapaxes(0, 1) for x in (q[rows], k[columns], v[columns])),
                dtype,
                dlse=dlse[rows].swapaxes(0, 1),
                offset=offset,
                mask=corner(mask, b, queries, keys),
                bias=corner(bias, b, queries, keys),
                alibi=None if alibi is None else np.broadcast_to(alibi, (batch, heads))[b],
                sinks=sinks,
                keep=1 if keep is None else corner(keep, b, queries, keys),
                dropout=dropout,
                **rest,
            )
            for name, parts in results:
                for whole, part in zip((values[name], slack[name]), parts, strict=True):
                    if name == "lse":
                        full(whole[..., None])[rows] = part.swapaxes(0, 1)
                    elif name in ("out", "dq"):
                        full(whole)[rows] = part.swapaxes(0, 1)
                    elif name in ("dk", "dv"):
                        np.add.at(full(whole), columns, part.swapaxes(0, 1))
                    elif name == "dbias":
                        view = corner(whole, b, queries, keys)
                        broadcast = tuple(axis for axis in range(3) if view.shape[axis] == 1)
                        view += part.sum(broadcast, keepdims=True)
                    else:
                        whole += part
    return values, slack


def _sequence(dout, q, k, v, dtype, *, dlse, offset, mask, bias, alibi, sinks, keep, dropout,
              causal=False, scale=None, window=None, softcap=None, dilation=None):  # fmt: skip
    """Yields (name, (value, slack)) for one sequence of (heads, length, size) arrays."""
    wide, (heads, queries, size), (kv_heads, keys, _) = _wide(dtype), q.shape, k.shape
    eps = _eps(_wide(q.dtype))

    def rounded(x):
        return x.astype(dtype, copy=False).astype(wide, copy=False)

    q, k, v = rounded(q), *(rounded(x).repeat(heads // kv_heads, 0) for x in (k, v))
    scale = 1 / np.sqrt(wide(size or 1)) if scale is None else wide(scale)
    h, p, j = np.ogrid[:heads, offset : offset + queries, :keys]

    visible = np.ones((heads, queries, keys), bool)
    left, right = window or (None, None)
    if causal:
        visible &= j <= p
    if left is not None:
        visible &= p - left <= j
    if right is not None:
        visible &= j <= p + right
    if mask is not None:
        visible &= mask

    addends = []
    if bias is not None:
        addends.append(bias.astype(wide))
        visible &= addends[-1] != -np.inf
    if alibi is not None:
        addends.append(-alibi.astype(wide)[:, None, None] * np.abs(p - j).astype(wide))
    if dilation is not None:
        joining = sum(
            (p // w == j // w) & (p % w % r == h % r) & (j % w % r == h % r) for w, r in dilation
        )
        addends.append(np.log(joining.astype(wide)))
        visible &= joining > 0

    scores, slope = rounded(rounded(q @ k.mT) * scale), 1
    if softcap is not None:
        tanh = rounded(np.tanh(rounded(scores / wide(softcap))))
        scores, slope = rounded(tanh * wide(softcap)), rounded(1 - tanh**2)
    magnitude = np.abs(scores) + sum(map(np.abs, addends))
    for addend in addends:
        scores = rounded(scores + addend)

    scores = np.where(visible, scores, -np.inf)
    sink = np.full(heads, -np.inf, wide) if sinks is None else sinks.astype(wide)
    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink[:, None, None])
    shift = np.where(top == -np.inf, 0, top)
    weights, sunk = np.exp(scores - shift), np.exp(sink[:, None, None] - shift)
    total = weights.sum(-1, keepdims=True) + sunk
    weights, sunk = (rounded(x / np.where(total == 0, 1, total)) for x in (weights, sunk))
    boost = keep * wide(1) / (1 - wide(dropout))
    dropped = rounded(weights * boost)
    out, lse = rounded(_selecting(dropped, v, visible)), top + np.log(total)

    # A weight's relative slack: a few roundings, and one of each score, which matters as far as
    # that score has rivals.
    magnitude = np.where(weights > 0, magnitude, 0)
    blur = (weights * (1 - weights) * magnitude).sum(-1, keepdims=True)
    largest = np.abs(v[np.isfinite(v)]).max(initial=0) / (1 - dropout)
    yield "out", (out, np.broadcast_to(eps * (4 + blur) * largest, out.shape))
    yield "lse", (lse, eps * (4 * np.maximum(np.abs(lse), 1) + blur))
    if dout is None:
        return

    def by_key(x, y):
        grouped = (kv_heads, heads // kv_heads, keys, y.shape[-1])
        return _selecting(x.mT, y, visible.mT).reshape(grouped).sum(1)

    dout = rounded(dout)
    dweights = np.where(visible, rounded(rounded(dout @ v.mT) * boost), 0)
    dlse = dlse.astype(wide)
    mean = (weights * dweights).sum(-1, keepdims=True) - dlse
    dscores = np.where(visible, rounded(weights * (dweights - mean)), 0)
    dproducts = rounded(rounded(dscores * slope) * scale)

    # The difference in dscores cancels, so its slack goes by its terms.
    relative = eps * (4 + blur + (1 - weights) * magnitude)
    terms = np.where(visible, np.abs(dout) @ np.abs(v).mT * boost, 0)
    mean_slack = (weights * relative * terms).sum(-1, keepdims=True)
    score_slack = np.where(visible, weights * (relative * (terms + np.abs(dlse)) + mean_slack), 0)
    product_slack = score_slack * abs(scale)

    dq = rounded(_selecting(dproducts, k, visible))
    yield "dq", (dq, _selecting(product_slack, np.abs(k), visible))
    yield "dk", (rounded(by_key(dproducts, q)), by_key(product_slack, np.abs(q)))
    yield "dv", (rounded(by_key(dropped, dout)), by_key(dropped * relative, np.abs(dout)))
    if bias is not None:
        yield "dbias", (dscores, score_slack)
    if sinks is not None:
        # A sink only scales its row's output, so an output of zeros does not depend on it.
        scaled, counted = (out != 0).any(-1, keepdims=True), (sink != -np.inf)[:, None, None]
        lse_slack = eps * (4 + blur + np.abs(np.where(counted, sink[:, None, None], 0))) * abs(dlse)
        parts = np.where(scaled, -mean, dlse), np.where(scaled, mean_slack, 0) + lse_slack
        dsinks, slack = (np.where(counted, sunk * x, 0).sum((1, 2)) for x in parts)
        yield "dsinks", (rounded(dsinks), slack)


def _selecting(a, b, visible):
    """a @ b over the visible entries of `a`. Masks select: a hidden NaN is not multiplied in."""
    a, finite = np.where(visible, a, 0), np.isfinite(b).all((0, 2))
    if finite.all():
        return a @ b
    product = a[..., finite] @ b[:, finite]
    for j in np.flatnonzero(~finite):
        product += np.where(visible[..., j, None], a[..., j, None] * b[:, None, j], 0)
    return product


def _wide(dtype):
    return np.float32 if np.dtype(dtype).itemsize < 8 else np.dtype(dtype).type


def _eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)
