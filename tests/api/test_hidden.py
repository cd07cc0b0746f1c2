"""What a query cannot see does not reach its results, and tiles that nobody sees cost nothing."""

import json
import tracemalloc

import numpy as np
import pytest

import startile
from calls import check, random_call, sealed, slots_in_use
from oracle import assert_gradients_accurate, dense, dense_gradients, random_qkv

HIDING = ["causal", "window", "mask", "bias", "kv_lens", "dilation"]
both_forms = pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])


def calls_hiding_by(option, rng):
    """Alone, and with the options that change the scores or where the keys are."""
    for others in ([], ["softcap", "alibi"], ["sinks", "dropout"], ["page_table"]):
        yield random_call(int(rng.integers(1 << 30)), options=[option, *others], decode=False)
    for decode, longest in ((False, 100), (True, 200)):
        seed = int(rng.integers(1 << 30))
        yield random_call(seed, dtype="f4", options=[option], longest=longest, decode=decode)


def generator(*names):
    return np.random.default_rng(list(repr(names).encode()))


def unseen(call):
    """The rows of K and V that no query sees, and the rows of Q that see no key."""
    meaning = call.meaning | {"alibi": None, "dropout": 0, "sinks": None}
    if (bias := meaning.get("bias")) is not None:
        meaning["bias"] = np.where(bias == -np.inf, -np.inf, 0)
    blank = [np.zeros((*x.shape[:-1], 1)) for x in call.qkv]
    dv = dense_gradients(blank[0] + 1, *blank, **meaning)["dv"]
    return dv[..., 0] == 0, dense(*blank, **meaning)[1] == -np.inf


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("option", HIDING)
def test_poison_that_nobody_sees_reaches_nothing(rt, option, poison):
    poisoned = 0
    for call in calls_hiding_by(option, generator(option, poison)):
        (keys, queries), call = unseen(call), call.mapped(np.copy)
        poisoned += np.isfinite(call.k[keys]).sum() + queries.sum()
        call.k[keys], call.v[keys], call.q[queries] = poison, poison, poison
        assert np.isfinite(dense(*call.qkv, **call.meaning)[0]).all()
        check(rt, call)
    assert poisoned


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
@pytest.mark.parametrize("option", HIDING)
def test_nan_reaches_exactly_what_sees_it(rt, option, name):
    rng = generator(option, name)
    for call in calls_hiding_by(option, rng):
        x = call.operands[name].copy()
        if x.size:
            x.flat[rng.integers(0, x.size, 2)] = np.nan
        check(rt, call.changed(**{name: x}))


def test_a_row_that_sees_nothing_passes_on_none_of_its_dout(rt):
    q, k, v = random_qkv()
    options = {"causal": True, "q_offset": -3, "bias": k[0, 0, :, 0], "sinks": np.ones(2, "f4")}
    _, vjp = startile.attention_vjp(q, k, v, **options)
    dout = q.copy()
    dout[:, :, :3] = np.nan
    assert_gradients_accurate(vjp(dout), q, q, k, v, **options)


@pytest.mark.parametrize("option", ["causal", "window", "mask", "kv_lens", "dilation"])
def test_nan_in_a_bias_reaches_its_row_only_if_visible(rt, option):
    rng = np.random.default_rng(0)
    for seed in range(8):
        call = random_call(seed, options=[option], layout="bhld")
        bias = np.zeros((*call.q.shape[:3], call.k.shape[2]), call.q.dtype)
        bias.flat[rng.integers(0, bias.size, 8)] = np.nan
        check(rt, call.changed(bias=bias))


@pytest.mark.parametrize("paged", [False, True], ids=["kv_lens", "page_table"])
@pytest.mark.parametrize("seed", range(16))
def test_slots_not_in_use_are_never_read(rt, seed, paged):
    others = [[], ["causal"], ["bias", "window"], ["mask", "dropout"]][seed % 4]
    call = random_call(seed, options=["kv_lens", *["page_table"] * paged, *others])
    used = slots_in_use(call.q, call.k, call.meaning)
    check(rt, call.changed(k=sealed(call.k, used), v=sealed(call.v, used)))


def tiles_with_tasks(rt, shape):
    """The (batch, heads, queries, keys) that each task with some keys was given."""
    tags = (json.loads(task.tag) for task in rt.trace.tasks if task.tag)
    for tag in tags:
        if tag.get("keys") and tag["keys"][0] < tag["keys"][1]:
            covered = np.zeros(shape, bool)
            covered[tuple(slice(*tag[n]) for n in ("batch", "heads", "queries", "keys"))] = True
            yield covered


BLOCKS = np.kron(np.random.default_rng(0).random((2, 1, 8, 8)) < 0.3, np.ones((16, 16), bool))


@pytest.mark.parametrize("form", ["fused", "staged", "backward"])
@pytest.mark.parametrize(
    "hiding",
    [
        {"window": (20, 5)},
        {"dilation": [(16, 1), (32, 2)]},
        {"kv_lens": [40, 0]},
        {"mask": BLOCKS},
        {"mask": np.arange(128) // 32 % 2 == 0},
        {"mask": BLOCKS, "causal": True, "kv_lens": [100, 128], "q_offset": 0},
    ],
    ids="+".join,
)
def test_a_hidden_tile_gets_no_task(rt, hiding, form):
    q, k, v = random_qkv(batch=2, heads=1, queries=128)
    visible = dense(q, k, np.broadcast_to(np.eye(128), (2, 1, 128, 128)), **hiding)[0] > 0
    if form == "backward":
        _, vjp = startile.attention_vjp(q, k, v, **hiding, tile=(16, 16))
        rt.trace.clear()
        vjp(q)
    else:
        startile.attention(q, k, v, **hiding, tile=(16, 16), fuse=form == "fused")

    def tiles(pairs):
        return pairs.reshape(2, 8, 16, 8, 16).any((2, 4))

    covered = np.any([*tiles_with_tasks(rt, visible.shape)], axis=0)
    assert np.array_equal(tiles(covered), tiles(visible))


@pytest.mark.parametrize("form", ["fused", "staged", "backward"])
@pytest.mark.parametrize("tile", [None, (512, 512)], ids=str)
@pytest.mark.parametrize(
    "sparse",
    [{"window": (100, 0)}, {"dilation": [(64, 1), (256, 4)]}],
    ids=["window", "dilation"],
)
def test_sparse_work_is_linear_in_length(rt, sparse, tile, form):
    def work(length):
        q, k, v = random_qkv(heads=1, queries=length)
        rt.trace.clear()
        _, vjp = startile.attention_vjp(q, k, v, **sparse, tile=tile, fuse=form != "staged")
        if form == "backward":
            vjp(q)
        tasks = rt.trace.tasks
        return len(tasks), sum(task.cost["flops"] for task in tasks)

    (few, small), (many, large) = work(8192), work(4 * 8192)
    assert many <= 5 * few
    assert 3.9 * small <= large <= 4.1 * small


def test_a_mask_of_one_column_takes_memory_linear_in_length(rt):
    x, mask = np.ones((1 << 18, 1), np.float32), np.arange(1 << 18)[:, None] % 3 > 0
    startile.attention(x[:99], x[:99], x[:99])  # Compiles.
    tracemalloc.start()
    try:
        out = startile.attention(x, x, x, window=(7, 0), mask=mask)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(out, mask, atol=1e-6)


@both_forms
def test_a_tile_cut_by_a_window_has_its_own_footprint_and_cost(rt, fuse):
    q, k, v = random_qkv(heads=1, queries=256)
    for window in (None, (7, 0)):
        startile.attention(q, k, v, window=window, tile=(256, 256), fuse=fuse)
    whole, cut = (task for task in rt.trace.tasks if task.codelet in ("flash", "qk"))
    assert whole.footprint != cut.footprint
    assert cut.cost["flops"] < whole.cost["flops"] / 4
