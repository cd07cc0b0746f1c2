import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import startile
from startile.codelets.options.attention import parse
from startile.codelets.tiling.costs import Form
from startile.codelets.tiling.plan import Plan
from startile.codelets.tiling.resources import Resources
from startile.kernels.tile import Visibility


def options(batch=1, heads=1, kv_heads=None, queries=64, keys=None, size=64, **given):
    keys = queries if keys is None else keys
    q, kv = (
        SimpleNamespace(shape=shape, dtype=np.dtype("f4"))
        for shape in ((batch, heads, queries, size), (batch, kv_heads or heads, keys, size))
    )
    return parse(q, kv, kv, **given)[0]


def plan(call, workers, flops_per_second, form=None, mask=None):
    form = form or (Form.FUSED if call.fuse else Form.STAGED)
    return Plan(call, form, Resources(workers, flops_per_second), mask)


def times_visible(shape, causal, q_offset, window, dilation):
    h, i, j = np.ogrid[: shape[1], : shape[2], : shape[3]]
    p = i + np.reshape(q_offset, (-1, 1, 1, 1))
    left, right = (np.inf if side is None else side for side in window)
    joined = [
        (p // w == j // w) & (p % w % r == h % r) & (j % w % r == h % r) for w, r in dilation or ()
    ]
    band = (p - left <= j) & (j <= p + (0 if causal else right))
    return np.broadcast_to(band * (sum(joined) if dilation else 1), shape)


@settings(max_examples=500)
@given(st.data())
def test_every_visible_pair_is_in_exactly_its_tiles_and_no_tile_is_hidden(data):
    draw = data.draw
    batch, kv_heads, group = draw(st.tuples(*[st.integers(1, 3)] * 3))
    queries, keys = draw(st.integers(1, 300)), draw(st.integers(0, 700))
    shape, side = (batch, kv_heads * group, queries, keys), st.none() | st.integers(0, 200)
    pattern = st.tuples(st.integers(5, 400), st.integers(1, 7))
    meaning = {
        "causal": draw(st.booleans()),
        "q_offset": draw(st.lists(st.integers(-310, 710), min_size=batch, max_size=batch)),
        "window": draw(st.tuples(side, side)),
        "dilation": draw(st.none() | st.lists(pattern, min_size=1, max_size=3)),
    }
    mask, rng = None, np.random.default_rng(draw(st.integers(0, 99)))
    if draw(st.booleans()):
        mask = rng.random([n if rng.random() < 0.7 else 1 for n in shape]) < 10 ** -rng.uniform(
            0, 5
        )
    tile = draw(st.none() | st.tuples(st.integers(20, 400), st.integers(20, 400)))
    planned = plan(
        options(batch, kv_heads * group, kv_heads, queries, keys, tile=tile, **meaning),
        draw(st.sampled_from([1, 2, 5, 64])),
        draw(st.sampled_from([1e8, 1e9, 1e11])),
        draw(st.sampled_from(Form)),
        mask,
    )

    kept = np.broadcast_to(True if mask is None else mask, shape)
    covered, written = np.zeros(shape, np.int8), np.zeros(shape[:3], np.int8)
    for tile in planned:
        written[tile.batch, tile.heads, tile.queries] += 1
        heads, used = np.arange(shape[1])[tile.heads], np.arange(kv_heads)[tile.kv_heads]
        assert np.array_equal(used.repeat(len(heads) // len(used)), heads // group)
        states = np.zeros((tile.slots, queries), int)
        for split in tile.splits:
            assert range(queries)[tile.queries][split.rows] == range(queries)[split.queries]
            states[split.slot, split.rows] += 1
            for span in split.tiles:
                box = tile.batch, tile.heads, split.queries, span.keys
                visible = Visibility(
                    **{n: x for n, x in span.args.items() if n in Visibility._fields}
                )
                starts, stops = visible.span(np.arange(visible.queries)[:, None], np)
                seen = (starts <= np.arange(visible.keys)) & (np.arange(visible.keys) < stops)
                assert (seen & kept[box]).any()
                covered[box] += seen & kept[box]
        assert states.max(initial=0) <= 1
    assert (written == 1).all()
    assert (covered == times_visible(shape, **meaning) * kept).all()


@pytest.mark.parametrize("form", Form)
def test_with_a_tile_the_plan_ignores_the_workers(form):
    call = options(heads=6, kv_heads=3, queries=100, keys=3000, tile=(64, 256))
    assert list(plan(call, 1, 8e10, form)) == list(plan(call, 48, 8e10, form))


def test_a_small_call_is_one_task():
    planned = plan(options(heads=8, queries=64), 64, 8e10)
    assert (planned.is_small, planned.count_tasks()) == (True, 1)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("workers", [2, 8, 32])
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 8, "queries": 8192},
        {"batch": 999, "queries": 512},
        {"queries": 1, "keys": 1 << 23},
        {"heads": 32, "kv_heads": 1, "queries": 1, "keys": 1 << 20},
        {"queries": 136, "keys": 1 << 20},
        {"heads": 3, "queries": 128, "keys": 1 << 18},
        {"heads": 9, "queries": 128, "keys": 1 << 18},
        {"heads": 64, "queries": 128, "keys": 8192, "tile": (128, 128)},
    ],
    ids=str,
)
def test_a_large_call_keeps_every_worker_busy(shape, workers, fuse):
    loads = np.zeros(workers)
    for tile in plan(options(**shape, fuse=fuse), workers, 8e10):
        rows = np.prod([axis.stop - axis.start for axis in (tile.batch, tile.heads, tile.queries)])
        for split in tile.splits:
            loads[loads.argmin()] += rows * (split.tiles[-1].keys.stop - split.tiles[0].keys.start)
    assert loads.mean() >= 0.75 * loads.max()


def test_staged_score_tiles_do_not_grow_with_length():
    for tile in plan(options(queries=65536, causal=True, fuse=False), 2, 8e10):
        for span in tile.splits[0].tiles:
            where = json.loads(span.tag)
            assert (
                np.prod([np.diff(where[axis]) for axis in ("heads", "queries", "keys")]) <= 4 << 20
            )


def test_a_huge_plan_is_made_as_it_is_used():
    first = next(iter(plan(options(queries=1 << 24, tile=(1, 1)), 2, 8e10)))
    assert first.queries == slice((1 << 24) - 1, 1 << 24, 1)


@pytest.mark.parametrize("workers", [12, 64, 128])
@pytest.mark.parametrize(
    ("shape", "has_backward", "least"),
    [
        ((32, 8, 4096, 4096), False, 0.8),
        ((32, 8, 1, 131_072), False, 0.85),
        ((32, 8, 4096, 4096), True, 0.65),
        ((32, 32, 4096, 4096), True, 0.65),
    ],
    ids=["prefill", "decoding", "training on grouped heads", "training"],
)
def test_many_cores_are_kept_busy_by_a_plan_that_can_be_recorded(
    workers, shape, has_backward, least
):
    heads, kv_heads, queries, keys = shape
    how = {"causal": True, "q_offset": "bottom_right"}
    settings = {"clock": "virtual", "compute": False, "home": False, "trace_limit": 10**6}
    cpu = startile.Device("many", "cpu", "many", workers, 1e11, 1e10)
    with startile.Runtime(cpu=0, devices=[cpu], **settings) as rt:
        q, dout = (rt.register(np.empty((1, heads, queries, 128), "f4")) for _ in range(2))
        k = rt.register(np.empty((1, kv_heads, keys, 128), "f4"))
        if has_backward:
            startile.attention_vjp(q, k, k, **how)[1](dout)
        else:
            startile.attention(q, k, k, **how)
    tasks = rt.trace.tasks
    busy = sum(task.end - task.start for task in tasks)
    assert busy / workers / max(task.end for task in tasks) > least
    call = options(1, heads, kv_heads, queries, keys, 128, **how)
    assert plan(call, workers, 1e11, Form.BACKWARD if has_backward else None).can_be_recorded()
