"""The forward pass under every option, alone and in any mix."""

import itertools

import numpy as np
import pytest
import torch

import startile
from calls import LAYOUTS, OPTIONS, check, check_forward, random_call
from harness import increment
from oracle import DTYPES, assert_accurate, dense, random_qkv

both_forms = pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
all_kernels = pytest.mark.parametrize(
    "kernel",
    [{"fuse": True, "decode": False}, {"fuse": True, "decode": True}, {"fuse": False}],
    ids=["fused", "decode", "staged"],
)


@all_kernels
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_alone(rt, option, kernel):
    for seed, dtype in enumerate(DTYPES * 2, 8 * OPTIONS.index(option)):
        layout = LAYOUTS[seed % 3]
        check_forward(rt, random_call(seed, dtype=dtype, options=[option], layout=layout, **kernel))


@all_kernels
def test_each_pair_of_options(rt, kernel):
    for seed, pair in enumerate(itertools.combinations(OPTIONS, 2)):
        check_forward(rt, random_call(seed, options=pair, **kernel))


@pytest.mark.parametrize("first", range(1000, 1100, 50))
def test_any_mix_of_options_and_no_input_is_written(rt, first):
    for seed in range(first, first + 50):
        call = random_call(seed)
        before = [x.tobytes() for x in call.operands.values()]
        check_forward(rt, call)
        assert [x.tobytes() for x in call.operands.values()] == before


@pytest.mark.parametrize("seed", range(2000, 2020))
def test_long_sequences(rt, seed):
    check_forward(rt, random_call(seed, longest=450))


@pytest.mark.parametrize("seed", range(3000, 3018))
def test_tiny_tiles(rt, seed):
    call = random_call(seed, longest=7)
    check(rt, call.changed(how=call.how | {"tile": (1 + seed % 2, 1 + seed % 3)}))


@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
@pytest.mark.parametrize("workers", [1, 5])
def test_decoding_splits_a_long_cache(workers, paged):
    q, k, v = random_qkv(2, 8, 2, queries=1, keys=16_000, size=32)
    options = {"kv_lens": [16_000, 9_001], "causal": True, "q_offset": "bottom_right"}
    options |= {"sinks": np.arange(8, dtype="f4"), "softcap": 5.0}
    if paged:
        k, v = (x.reshape(2000, 2, 16, 32) for x in (k, v))
        options["page_table"] = np.random.default_rng(0).permutation(2000).reshape(2, 1000)
    with startile.Runtime(cpu=workers, home=False) as rt:
        out, lse = startile.attention(q, k, v, **options, return_lse=True)
        assert "decode" in {task.codelet for task in rt.trace.tasks}
    assert_accurate(out, lse, q, k, v, **options)


@both_forms
@pytest.mark.parametrize("tile", [None, (1, 1)], ids=str)
def test_a_sink_counts_once_even_in_a_row_that_sees_nothing(rt, tile, fuse):
    x, v = np.zeros((1, 3, 1), "f4"), np.full((1, 3, 1), 12, "f4")
    options = {"sinks": np.log(np.float32([2])), "causal": True, "q_offset": -1}
    out, lse = startile.attention(x, x, v, **options, tile=tile, fuse=fuse, return_lse=True)
    np.testing.assert_allclose(out.ravel(), [0, 4, 6], rtol=1e-6)
    np.testing.assert_allclose(np.exp(lse).ravel(), [2, 3, 4], rtol=1e-6)


@both_forms
def test_dilation_is_longnet(rt, fuse):
    """Each pattern attends among its own positions, and they mix by their denominators."""
    q, k, v = random_qkv(heads=3, queries=45, dtype=np.float64)
    patterns = [(8, 1), (16, 2), (20, 3), (64, 5)]
    numerator, denominator = np.zeros_like(q), np.zeros((1, 3, 45, 1))
    for (w, r), h in itertools.product(patterns, range(3)):
        for start in range(0, 45, w):
            part = np.s_[:, h : h + 1, start + h % r : start + w : r]
            out, lse = dense(q[part], k[part], v[part], causal=True)
            numerator[part] += out * np.exp(lse[..., None])
            denominator[part] += np.exp(lse[..., None])
    out = startile.attention(q, k, v, dilation=patterns, causal=True, fuse=fuse)
    np.testing.assert_allclose(out, numerator / denominator, atol=1e-13)


@both_forms
@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize(
    ("extreme", "modest"),
    [
        ({"window": (10**30, 2**63)}, {}),
        ({"window": (2**32 + 1, 0)}, {"causal": True}),
        (
            {"window": (2**40 + 2, None), "q_offset": 2**40 + 5},
            {"window": (2, None), "q_offset": 5},
        ),
        ({"window": (3, 3), "q_offset": 2**32}, {"kv_lens": [0]}),
        ({"dilation": [(2**48, 1)]}, {}),
        ({"dilation": [(2**32 + 4, 2)]}, {"dilation": [(100, 2)]}),
        ({"dilation": [(64, 1)], "q_offset": 2**32}, {"kv_lens": [0]}),
        ({"softcap": 1e30}, {}),
        ({"tile": (10**400, 10**400)}, {}),
        ({"sinks": np.full(2, -1e30, "f4")}, {}),
        ({"dropout": 0.0, "seed": 5}, {}),
    ],
    ids=lambda options: "+".join(options),
)
def test_extreme_values_keep_their_meaning(rt, extreme, modest, queries, fuse):
    q, k, v = random_qkv(queries=queries, keys=20)
    out, lse = startile.attention(q, k, v, **{"q_offset": 0} | extreme, fuse=fuse, return_lse=True)
    assert_accurate(out, lse, q, k, v, **modest)


@both_forms
@pytest.mark.parametrize("q_offset", [-(2**33), 5_000, 2**33])
def test_alibi_far_from_the_keys(rt, q_offset, fuse):
    q, k, v = random_qkv(dtype=np.float64)
    options = {"alibi": [0.3, -0.01], "q_offset": q_offset}
    out, lse = startile.attention(q, k, v, **options, fuse=fuse, return_lse=True)
    assert_accurate(out, lse, q, k, v, **options)


@pytest.mark.parametrize(("dtype", "other"), [("f4", "f8"), ("f2", "f4"), ("f8", "f2")])
def test_bias_and_sinks_have_a_dtype_of_their_own(rt, dtype, other):
    for seed in range(3):
        call = random_call(seed, dtype=dtype, options=["causal", "sinks"], decode=False, fuse=True)
        sinks = call.meaning["sinks"].astype(other)
        check(rt, call.changed(sinks=sinks, bias=np.arange(len(sinks), dtype=other)[:, None, None]))


def test_a_wider_bias_stays_finite_beyond_the_range_of_the_scores(rt):
    x, v = np.zeros((9, 1), "f4"), np.arange(9, dtype="f4")[:, None]
    out = startile.attention(x, x, v, bias=np.full(9, np.finfo("f8").min))
    np.testing.assert_allclose(out, np.full((9, 1), 4), rtol=1e-6)


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_broadcast_operand_is_not_expanded(rt, name):
    q, k, v = random_qkv(2, 4, queries=300)
    row = np.arange(300) % 3 > 0 if name == "mask" else np.arange(300, dtype="f4") / 300
    for operand in (row, np.broadcast_to(row, (2, 4, 300, 300))):
        out = startile.attention(q, k, v, **{name: operand})
        assert_accurate(out, None, q, k, v, **{name: row})
    assert max(region.bytes for task in rt.trace.tasks for region in task.regions) <= q.nbytes


@both_forms
def test_mask_bias_and_sinks_as_handles_join_the_graph(rt, fuse):
    q, k, v = random_qkv()
    mask, bias, sinks = np.tri(33, dtype=bool), np.eye(33, dtype="f4"), np.zeros(2, "f4")
    named = {"mask": np.zeros_like(mask), "bias": np.zeros_like(bias), "sinks": sinks - 1}
    handles = {name: rt.register(x) for name, x in named.items()}
    with handles["mask"].acquire("w") as late_mask, handles["bias"].acquire("w") as late_bias:
        rt.submit(increment, handles["sinks"])
        out = startile.attention(*map(rt.register, (q, k, v)), **handles, tile=(8, 8), fuse=fuse)
        late_mask[...], late_bias[...] = mask, bias
    assert_accurate(out.read(), None, q, k, v, mask=mask, bias=bias, sinks=sinks)


@both_forms
def test_host_options_are_copied_at_the_call(rt, fuse):
    q, k, v = random_qkv(batch=2, queries=12)
    options = {
        "kv_lens": np.array([20, 7]),
        "page_table": np.array([[1, 0], [0, -1]]),
        "q_offset": np.array([8, 3]),
        "alibi": np.float32([0.5, 0.25]),
    }
    passed, handles = {n: x.copy() for n, x in options.items()}, [*map(rt.register, (q, k, v))]
    with handles[0].acquire("rw"):
        out = startile.attention(*handles, **passed, fuse=fuse)
        for x in passed.values():
            x[...] = 0
    assert_accurate(out.read(), None, q, k, v, **options)


def test_a_plan_is_not_reused_for_other_contents(rt):
    q, k, v = random_qkv(batch=2, queries=32)
    rng = np.random.default_rng(0)
    mask, kv_lens, table = np.empty((32, 32), bool), np.empty(2, int), np.empty((2, 1), int)
    options = {"mask": mask, "kv_lens": kv_lens, "page_table": table}
    for _ in range(8):
        mask[...] = np.kron(rng.random((4, 4)) < 0.5, np.ones((8, 8)))
        kv_lens[...], table[:, 0] = rng.integers(31, 33, 2), rng.permutation(2)
        out = startile.attention(q, k, v, **options, tile=(8, 8))
        assert_accurate(out, None, q, k, v, **options)


@pytest.mark.parametrize("seed", range(4000, 4012))
def test_out_is_written_in_full(rt, seed):
    call = random_call(seed, options=["kv_lens", "window", "mask"], layout=LAYOUTS[seed % 3])
    out = np.full(call.dout.shape, np.nan, call.q.dtype)
    startile.attention(*call.qkv, **call.meaning, **call.how, out=out)
    assert_accurate(out, None, *call.qkv, **call.meaning)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_array_option_may_be_a_tensor(rt, layout):
    call = random_call(1, dtype=np.float32, options=OPTIONS, layout=layout)

    def tensor(x):
        return torch.from_numpy(np.array(x))

    arrays = ("mask", "bias", "sinks", "kv_lens", "page_table", "alibi")
    options = call.meaning | {name: tensor(call.meaning[name]) for name in arrays}
    if layout == "thd":
        options["cu_seqlens"] = tensor(options["cu_seqlens"][0]), None
    out = startile.attention(*map(tensor, call.qkv), **options)
    assert_accurate(out.numpy(), None, *call.qkv, **call.meaning)


def test_leading_axes_are_optional_with_options_too(rt):
    q, k, v = (x[0] for x in random_qkv())
    options = {"mask": np.tri(33, dtype=bool), "kv_lens": [30], "q_offset": 0, "window": (9, 9)}
    for arrays, heads in (((q, k, v), 2), ((q[0], k[0], v[0]), 1)):
        options |= {"sinks": np.ones(heads, "f4"), "alibi": [0.5] * heads}
        out, lse = startile.attention(*arrays, **options, return_lse=True)
        assert_accurate(out, lse, *arrays, **options)
