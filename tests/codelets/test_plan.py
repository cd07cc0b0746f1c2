import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from startile.codelets.options import Options
from startile.codelets.plan import plan


def options(batch=1, heads=1, kv_heads=None, queries=64, keys=None, size=64, **given):
    keys = queries if keys is None else keys
    q, kv = (
        SimpleNamespace(shape=shape, dtype=np.dtype("f4"))
        for shape in ((batch, heads, queries, size), (batch, kv_heads or heads, keys, size))
    )
    defaults = {
        "causal": False,
        "scale": None,
        "q_offset": None,
        "layout": "bhld",
        "tile": None,
        "fuse": True,
    }
    return Options.parse(q, kv, kv, **defaults | given)


@settings(max_examples=300)
@given(st.data())
def test_every_visible_pair_is_in_exactly_one_tile_and_no_tile_is_hidden(data):
    draw = data.draw
    batch, kv_heads, group = draw(st.tuples(*[st.integers(1, 3)] * 3))
    queries, keys = draw(st.integers(1, 300)), draw(st.integers(0, 300))
    offsets = draw(st.none() | st.lists(st.integers(-310, 310), min_size=batch, max_size=batch))
    call = options(
        batch,
        kv_heads * group,
        kv_heads,
        queries,
        keys,
        causal=offsets is not None,
        q_offset=offsets,
        tile=draw(st.none() | st.tuples(st.integers(20, 400), st.integers(20, 400))),
        fuse=draw(st.booleans()),
    )
    planned = plan(
        call, draw(st.sampled_from([1, 2, 5, 64])), draw(st.sampled_from([1e8, 1e9, 1e11]))
    )

    shape = (batch, kv_heads * group, queries, keys)
    visible = np.stack([np.tri(queries, keys, o, dtype=bool) for o in offsets or [keys] * batch])
    covered, written = np.zeros(shape, np.int8), np.zeros(shape[:3], np.int8)
    for tile in planned:
        written[tile.batch, tile.heads, tile.queries] += 1
        heads, used = np.arange(shape[1])[tile.heads], np.arange(kv_heads)[tile.kv_heads]
        assert np.array_equal(used.repeat(len(heads) // len(used)), heads // group)
        for span in (span for run in tile.runs for span in run):
            part = covered[tile.batch, tile.heads, tile.queries, span.keys]
            mask = np.tri(*part.shape[2:], span.diagonal, dtype=bool)
            assert mask.any()
            part += mask
    assert (written == 1).all()
    assert (covered == visible[:, None]).all()


def key_cuts(planned):
    cuts = {}
    for tile in planned:
        for head in range(tile.heads.start, tile.heads.stop):
            cuts[head, tile.queries.start] = [[span.keys for span in run] for run in tile.runs]
    return cuts


@pytest.mark.parametrize("fuse", [True, False])
def test_with_a_tile_the_key_cuts_ignore_the_machine(fuse):
    call = options(heads=2, queries=100, keys=3000, tile=(64, 256), fuse=fuse)
    assert key_cuts(plan(call, 1, 1e9)) == key_cuts(plan(call, 48, 1e12))


def test_a_small_call_is_one_task():
    assert plan(options(heads=8, queries=64), 64, 8e10).is_one_task


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("workers", [2, 8, 32])
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 8, "queries": 8192},
        {"batch": 999, "queries": 512},
        {"queries": 1, "keys": 1 << 23},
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
        for run in tile.runs:
            loads[loads.argmin()] += rows * (run[-1].keys.stop - run[0].keys.start)
    assert loads.mean() >= 0.75 * loads.max()


def test_staged_score_tiles_do_not_grow_with_length():
    for tile in plan(options(queries=65536, causal=True, fuse=False), 2, 8e10):
        for span in tile.runs[0]:
            where = json.loads(span.tag)
            assert (
                np.prod([np.diff(where[axis]) for axis in ("heads", "queries", "keys")]) <= 4 << 20
            )


def test_a_huge_plan_is_made_as_it_is_used():
    first = next(iter(plan(options(queries=1 << 40, tile=(1, 1)), 2, 8e10)))
    assert first.queries == slice((1 << 40) - 1, 1 << 40)
