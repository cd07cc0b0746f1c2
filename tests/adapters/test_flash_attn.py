"""`startile.flash_attn` against plain formulas, written from FlashAttention's documentation."""

import inspect
import itertools

import pytest
import torch
from torch.testing import assert_close

import startile
from startile import flash_attn as fa

SLOPES = torch.tensor([[0.5, 0.25, 0.1, 0.0], [0.0, 0.3, 0.2, 0.7]])
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.2},
    {"window_size": (3, -1)},
    {"window_size": (-1, 2), "softcap": 1.5},
    {"window_size": (2, 4), "causal": True, "softcap": -1.0},
    {"alibi_slopes": SLOPES},
]


def randn(*shape, dtype=torch.float64, seed=itertools.count()):  # noqa: B008
    generator = torch.Generator().manual_seed(next(seed))
    return torch.randn(*shape, generator=generator, dtype=torch.float64).to(dtype)


def plain(q, k, v, b, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
          alibi_slopes=None):  # fmt: skip
    """(out, lse, weights) of sequence `b`, which is given as (tokens, heads, size)."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap > 0 else scores
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[b, :, None, None].double() * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    is_empty = ~seen.any(1)
    scores = scores.masked_fill(~seen & ~is_empty[:, None], -torch.inf)
    weights = scores.softmax(2) * seen
    lse = scores.logsumexp(2).masked_fill(is_empty, torch.inf)
    return torch.einsum("hij,jhd->ihd", weights, v), lse, weights


def assert_same_with_gradients(ours, theirs, inputs):
    dout = randn(*ours.shape)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(x, inputs, dout) for x in (ours, theirs)))


def test_the_signatures_are_flash_attentions():
    rest = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    rest += " return_attn_probs"
    expected = {
        "func": f"q k v {rest}",
        "kvpacked_func": f"q kv {rest}",
        "qkvpacked_func": f"qkv {rest}",
        "varlen_func": f"q k v {lengths} {rest} block_table",
        "varlen_kvpacked_func": f"q kv {lengths} {rest}",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {rest}",
        "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved "
        "alibi_slopes num_splits return_softmax_lse",
    }
    found = {x: " ".join(inspect.signature(getattr(fa, x)).parameters) for x in fa.__all__}
    assert found == {f"flash_attn_{name}": names for name, names in expected.items()}


@pytest.mark.parametrize("options", OPTIONS, ids=lambda x: " ".join(x))
@pytest.mark.parametrize(("queries", "keys"), [(5, 12), (12, 5)])
def test_a_batch(rt, options, queries, keys):
    q, kv = randn(2, queries, 4, 8).requires_grad_(), randn(2, keys, 2, 2, 8).requires_grad_()
    out, lse, weights = fa.flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **options)
    exact = [plain(q[b], *kv[b].unbind(1), b, **options) for b in range(2)]
    assert_same_with_gradients(out, torch.stack([x[0] for x in exact]), (q, kv))
    assert_close(lse, torch.stack([x[1] for x in exact]))
    assert weights.shape == (0,)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda x: " ".join(x))
def test_sequences_end_to_end(rt, options):
    q, kv = randn(13, 4, 8).requires_grad_(), randn(12, 2, 2, 8).requires_grad_()
    cu_q, cu_k = torch.tensor([[0, 4, 13], [0, 9, 12]], dtype=torch.int32)
    out, lse, _ = fa.flash_attn_varlen_kvpacked_func(
        q, kv, cu_q, cu_k, 9, 9, return_attn_probs=True, deterministic=True, **options
    )
    pairs = zip(q.split([4, 9]), kv.split([9, 3]), strict=True)
    exact = [plain(x, *y.unbind(1), b, **options) for b, (x, y) in enumerate(pairs)]
    assert_same_with_gradients(out, torch.cat([x[0] for x in exact]), (q, kv))
    assert_close(lse, torch.cat([x[1] for x in exact], 1))

    pages = torch.cat([kv.detach()[[9, 10, 11, 0]], kv.detach()[:9], randn(3, 2, 2, 8)])
    k, v = pages.unflatten(0, (4, 4)).unbind(2)
    table = torch.tensor([[1, 2, 3], [0, -1, -1]], dtype=torch.int32)
    paged = fa.flash_attn_varlen_func(
        q.detach(), k, v, cu_q, cu_k, 9, 9, block_table=table, **options
    )
    assert_close(paged, out)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_packed_q_k_and_v(rt, dtype):
    qkv = randn(2, 7, 3, 4, 8, dtype=dtype).requires_grad_()
    exact = torch.stack([plain(*x.double().unbind(1), 0, causal=True)[0] for x in qkv])
    out = fa.flash_attn_qkvpacked_func(qkv, 0.0, None, True)
    flat = fa.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), torch.tensor([0, 7, 14]), 7, causal=True
    )
    for found in (out, flat.view_as(out)):
        assert found.dtype == dtype
        assert_close(found.double(), exact, atol=4 * torch.finfo(dtype).eps, rtol=0)
        assert torch.autograd.grad(found.sum(), qkv)[0].shape == qkv.shape


def test_the_weights_tell_what_dropout_took_out(rt):
    q, k, v = randn(3, 2, 9, 4, 8)
    ends, flat = torch.tensor([0, 9, 15]), [x.flatten(0, 1) for x in (q, k, v)]
    for lengths, call in (
        ((9, 9), lambda **x: fa.flash_attn_func(q, k, v, **x)),
        ((9, 6), lambda **x: fa.flash_attn_varlen_func(*flat, ends, ends, 9, 9, **x)),
    ):  # fmt: skip
        torch.manual_seed(0)
        out, _, weights = call(dropout_p=0.4, causal=True, return_attn_probs=True)
        torch.manual_seed(0)
        assert torch.equal(call(dropout_p=0.4, causal=True), out)
        assert 0.3 < (weights < 0).sum() / (weights != 0).sum() < 0.5
        for b, n in enumerate(lengths):
            own = weights[b, :, :n, :n]
            assert_close(own.abs(), plain(q[b, :n], k[b, :n], v[b, :n], b, causal=True)[2])
            kept = torch.einsum("hij,jhd->ihd", own.clamp(min=0) / 0.6, v[b, :n])
            assert_close(out.view_as(q)[b, :n], kept)


def test_it_compiles_whole(rt):
    def layer(qkv):
        return fa.flash_attn_qkvpacked_func(qkv * 2, causal=True, window_size=(3, -1))

    qkv = randn(2, 7, 3, 4, 8).requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(compiled(qkv), layer(qkv), (qkv,))


def rotated(x, positions, angles, interleaved):
    """As a product of complex numbers."""
    pairs = angles.shape[1]
    order = (
        torch.arange(2 * pairs).view(pairs, 2)
        if interleaved
        else torch.arange(2 * pairs).view(2, pairs).T
    )
    turned = (
        torch.view_as_complex(x[..., order].contiguous()) * (1j * angles[positions, None]).exp()
    )
    x = x.clone()
    x[..., order] = torch.view_as_real(turned)
    return x


@pytest.mark.parametrize("options", OPTIONS, ids=lambda x: " ".join(x))
@pytest.mark.parametrize("form", ["rows", "index", "leftpad", "pages"])
@pytest.mark.parametrize("interleaved", [None, True, False])
def test_a_step_on_a_cache(rt, options, form, interleaved):
    (q, (k, v)), logical = (randn(2, 3, 4, 8), randn(2, 2, 3, 2, 8)), randn(2, 3, 12, 2, 8)
    lengths, rows, left = [9, 2], [2, 0] if form == "index" else [0, 1], [0, 0]
    given = {
        "cache_seqlens": torch.tensor(lengths, dtype=torch.int32),
        "num_splits": 2 * bool(options),
    }
    caches, order = logical.clone(), torch.randperm(9, generator=torch.Generator().manual_seed(0))
    if form == "index":
        given["cache_batch_idx"] = torch.tensor(rows)
    elif form == "leftpad":
        given["cache_leftpad"] = torch.tensor(left := [4, 1])
    elif form == "pages":
        caches, given["block_table"] = (
            caches.view(2, 9, 4, 2, 8)[:, order],
            order.argsort()[:6].view(2, 3),
        )
    if interleaved is not None:
        angles = randn(12, 3)
        given |= {
            "rotary_cos": angles.cos(),
            "rotary_sin": angles.sin(),
            "rotary_interleaved": interleaved,
        }

    out, lse = fa.flash_attn_with_kvcache(
        q, *caches, k, v, return_softmax_lse=True, **given, **options
    )
    for b, (n, row) in enumerate(zip(lengths, rows, strict=True)):
        queries, keys, places = q[b], k[b], torch.arange(n, n + 3)
        if interleaved is not None:
            is_placed = options.keys() & {"causal", "window_size"}
            queries = rotated(queries, places if is_placed else places[:1], angles, interleaved)
            keys = rotated(keys, places, angles, interleaved)
        logical[0, row, places], logical[1, row, places] = keys, v[b]
        exact = plain(queries, *logical[:, row, left[b] : n + 3], b, **options)
        assert_close((out[b], lse[b]), exact[:2])
    assert_close(caches, logical.view(2, 9, 4, 2, 8)[:, order] if form == "pages" else logical)


def test_a_cache_with_no_new_tokens(rt):
    q, (k, v) = randn(2, 1, 4, 8), randn(2, 2, 6, 2, 8)
    assert_close(fa.flash_attn_with_kvcache(q, k, v), fa.flash_attn_func(q, k, v))
    short = fa.flash_attn_func(q, k[:, :4], v[:, :4])
    assert_close(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=4), short)


def test_a_backward_pass_through_a_cache_raises(rt):
    q, (k, v) = randn(1, 1, 2, 8).requires_grad_(), randn(2, 1, 6, 2, 8)
    out = fa.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=2)
    assert not k.requires_grad
    with pytest.raises(startile.UnsupportedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 5}, r"cache_seqlens\[0\] is 5, but the cache has room for 0 to 4"),
        ({"cache_seqlens": torch.tensor([1, -1])}, r"cache_seqlens\[1\] is -1"),
        ({"cache_seqlens": None}, "go together"),
        ({"cache_batch_idx": torch.tensor([0, -1])}, r"cache_batch_idx\[1\] is -1"),
        ({"block_table": torch.tensor([[0], [-1]])}, "block_table has -1 for a new token"),
        ({"block_table": torch.tensor([[9, 0], [0, 1]]), "cache_seqlens": 6}, "out of range"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "over 2 positions"),
        ({"rotary_cos": torch.ones(9, 4)}, "go together"),
        ({"v": randn(2, 1, 2, 8)}, r"v is \(2, 1, 2, 8\)"),
        ({"v": torch.ones(2, 2, 2, 8)}, "its cache is torch.float64"),
        ({"q": randn(2, 2, 3, 8)}, "do not divide"),
        ({"q": randn(2, 2, 8)}, "must have 4 axes"),
        ({"window_size": 3}, "window_size must be"),
    ],
)
def test_a_mistake_leaves_the_caches_as_they_were(rt, changes, message):
    before, (q, k, v) = randn(2, 2, 6, 2, 8), randn(3, 2, 2, 2, 8)
    given = {"q": q, "k": k, "v": v, "cache_seqlens": 1} | changes
    k_cache, v_cache = caches = before.clone()
    with pytest.raises(startile.StartileError, match=message):
        fa.flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **given)
    assert torch.equal(caches, before)
