"""Each bad call gives one error that names its cause, before any task is submitted."""

import numpy as np
import pytest
import torch

import startile


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


GOOD = {"q": ones(2, 4, 5, 8), "k": ones(2, 2, 6, 8), "v": ones(2, 2, 6, 3)}
READ_ONLY = np.broadcast_to(ones(1), (2, 4, 5, 3))
PACKED = {"q": ones(5, 4, 8), "k": ones(6, 2, 8), "v": ones(6, 2, 3), "layout": "thd"}
PAGED = {"page_table": [[0, 1], [1, -1]], "kv_lens": [12, 6]}
BIAS = ones(2, 4, 5, 6)
NOT_BROADCASTING = [(5,), (6, 5), (5, 7), (2, 5, 6), (3, 1, 5, 6), (2, 2, 4, 5, 6), (0, 6)]
EITHER = (TypeError, ValueError)


def packed(cu_q=(0, 2, 5), cu_k=(0, 3, 6), **options):
    return PACKED | {"cu_seqlens": (cu_q, cu_k)} | options


def bad(name, kind, *values, given=None):
    return [((given or {}) | {name: value}, kind, name) for value in values]


CASES = [
    ({"q": ones(8)}, ValueError, "number of axes"),
    ({name: x[None] for name, x in GOOD.items()}, ValueError, "number of axes"),
    (
        {name: x[0, 0] for name, x in GOOD.items()} | {"layout": "blhd"},
        ValueError,
        "number of axes",
    ),
    ({"q": ones(3, 4, 5, 8)}, ValueError, "batch size"),
    ({"q": ones(2, 4, 5, 7)}, ValueError, r"head size: q is \(2, 4, 5, 7\)"),
    ({"q": ones(2, 3, 5, 8)}, ValueError, "2 key heads do not divide 3"),
    ({"v": ones(2, 2, 7, 3)}, ValueError, "k and v"),
    ({"v": np.broadcast_to(ones(1), (2, 2, 6, 1 << 40))}, ValueError, "head sizes go up to"),
    ({"k": ones(2, 2, 6, 8, dtype="f8")}, TypeError, "float32, float64 and float32"),
    ({name: x.astype(int) for name, x in GOOD.items()}, TypeError, "dtype int64"),
    ({name: x.astype("c8") for name, x in GOOD.items()}, TypeError, "dtype complex64"),
    ({"q": [[1.0]]}, TypeError, "q must be .* not list"),
    ({"q": np.ma.masked_array(GOOD["q"])}, TypeError, "MaskedArray"),
    ({"q": torch.ones(2, 4, 5, 8, device="meta")}, TypeError, "on the CPU"),
    ({"casual": True}, TypeError, "did you mean 'causal'"),
    ({"causal": "yes"}, TypeError, "causal must be"),
    ({"causal": True}, ValueError, "5 queries and 6 keys .*top_left.*bottom_right"),
    ({"q_offset": "middle"}, ValueError, "middle"),
    ({"q_offset": 1.5}, TypeError, "q_offset"),
    ({"q_offset": np.arange(3)}, ValueError, "3 entries for 2"),
    ({"scale": np.nan}, ValueError, "finite"),
    ({"scale": 10**400}, ValueError, "finite"),
    ({"scale": 1e39}, ValueError, "finite in float32"),
    ({"precision": "float64"}, NotImplementedError, "needs float64 inputs"),
    ({"scale": "1"}, TypeError, "scale"),
    ({"layout": "hbld"}, ValueError, "hbld"),
    ({"tile": 8}, ValueError, r"\(queries, keys\)"),
    ({"tile": (8, 0)}, ValueError, "at least 1"),
    ({"fuse": "always"}, TypeError, "always"),
    ({"return_lse": None}, TypeError, "return_lse"),
    ({"on": "cuda"}, ValueError, "cuda"),
    ({"precision": "int8"}, ValueError, "int8"),
    ({"runtime": "mine"}, TypeError, "runtime"),
    ({"out": ones(2, 4, 5, 8)}, ValueError, r"result is float32 \(2, 4, 5, 3\)"),
    ({"out": ones(2, 4, 5, 3, dtype="f8")}, ValueError, "out is float64"),
    ({"out": READ_ONLY}, ValueError, "out: .* read-only"),
    ({"out": GOOD["q"][..., 2:5]}, ValueError, "out overlaps q"),
    ({"bias": BIAS, "out": BIAS[..., :3]}, ValueError, "out overlaps bias"),
    ({"tolerance": 0.0}, ValueError, "tolerance"),
    ({"tolerance": "0.1"}, TypeError, "tolerance"),
    ({"on": "photonic"}, ValueError, "startile.Photonic"),
    *(
        (positional, ValueError, "top_left.*bottom_right")
        for positional in (
            {"window": (1, 1)},
            {"alibi": ones(4)},
            {"dilation": [(4, 1)]},
            {"causal": True, "kv_lens": [5, 4]},
            packed(causal=True),
        )
    ),
    *bad("window", ValueError, (-1, 0), (0, -1), given={"q_offset": 0}),
    *bad("window", TypeError, (1.5, 0), ("1", 0), (True, 0), given={"q_offset": 0}),
    *bad("window", EITHER, 4, "ab", (1,), (1, 2, 3), given={"q_offset": 0}),
    *bad("mask", TypeError, ones(5, 6), ones(5, 6, dtype="u1"), "causal"),
    *bad("mask", ValueError, *(ones(*shape, dtype=bool) for shape in NOT_BROADCASTING)),
    *bad("bias", TypeError, *(ones(5, 6, dtype=t) for t in (bool, int, "c8", object)), "alibi"),
    *bad("bias", ValueError, *(ones(*shape) for shape in NOT_BROADCASTING)),
    *bad("sinks", TypeError, ones(4, dtype=int), "none"),
    *bad("sinks", ValueError, ones(2), ones(5), ones(2, 4), ones(0)),
    *bad("alibi", TypeError, ones(4, dtype="c8"), "auto", given={"q_offset": 0}),
    *bad("alibi", ValueError, ones(2), ones(3, 4), ones(2, 4, 1), given={"q_offset": 0}),
    *bad("alibi", ValueError, [1, 1, 1, np.nan], [1, 1, 1, np.inf], given={"q_offset": 0}),
    *bad("softcap", ValueError, 0, -1.0, np.nan, np.inf, 1e37, 1e39, 10**400),
    *bad("softcap", TypeError, "1", True, [1.0]),
    *bad("dropout", ValueError, -0.1, 1, 1.0, 1.5, np.nan, 10**400),
    *bad("dropout", TypeError, "0.1", [0.1]),
    *bad("seed", TypeError, 1.5, "1", [1], given={"dropout": 0.5}),
    *bad("dilation", ValueError, [], [(0, 1)], [(4, 0)], [(2**63, 1)], given={"q_offset": 0}),
    *bad("dilation", EITHER, 4, (4, 2), [(4,)], [(4, 2, 1)], [(4.0, 2)], given={"q_offset": 0}),
    *bad("kv_lens", ValueError, [7, 6], [-1, 6], [6], [6, 6, 6], [2**32 + 1, 1]),
    *bad("kv_lens", EITHER, [10**30, 1], [[6, 6]], [[6], 6], np.uint64([2**64 - 1, 1])),
    *bad("kv_lens", TypeError, [1.5, 2], ones(2), ones(2, dtype=bool), "66"),
    ({"layout": "thd"} | PACKED, ValueError, "cu_seqlens"),
    ({"cu_seqlens": ([0, 5], [0, 6])}, ValueError, "thd"),
    (packed() | GOOD, ValueError, "number of axes"),
    *bad("cu_seqlens", EITHER, [0, 2, 5], 5, ([0, 5],), (None, [0, 6]), given=PACKED),
    *(
        (packed(*starts), ValueError, "cu_")
        for starts in (
            ([0, 3, 2], [0, 3, 6]),
            ([0, 2, 5], [0, 7, 6]),
            ([0, 2, 6], [0, 3, 6]),
            ([0, 2, 5], [0, 3, 7]),
            ([1, 2, 5], [0, 3, 6]),
            ([0, 2, 5], [-1, 3, 6]),
            ([0, 2, 5], [0, 6]),
            ([0, 2, 5], np.uint32([0, 4, 3])),
        )
    ),
    (packed(cu_k=None), EITHER, "cu_"),
    (packed([], []), EITHER, "cu_"),
    (packed([0, 2.0, 5]), TypeError, "cu_"),
    (packed(kv_lens=[4, 3]), ValueError, "kv_lens"),
    (packed(mask=ones(5, 6, dtype=bool)), ValueError, "mask"),
    ({"page_table": PAGED["page_table"]}, ValueError, "kv_lens"),
    (PAGED | {"kv_lens": [13, 6]}, ValueError, "kv_lens"),
    (PAGED | {"kv_lens": [12, 7]}, ValueError, "page_table"),
    (PAGED | {"bias": ones(5, 6)}, ValueError, "bias"),
    (PAGED | {"k": ones(2, 6, 8), "v": ones(2, 6, 3)}, ValueError, "pages"),
    (PAGED | {"v": ones(1, 2, 6, 3)}, ValueError, "k and v"),
    *bad("page_table", ValueError, [[0, 2], [1, 1]], [[0, 2**32], [1, 1]], given=PAGED),
    *bad("page_table", ValueError, [[-1, 1], [1, 1]], [[0, 1]], [0, 1], given=PAGED),
    *bad("page_table", EITHER, ones(2, 2), [[0, 1], [1]], [[0, 10**30], [1, 1]], given=PAGED),
]


def assert_refused(rt, kind, message, function, /, *arguments, **options):
    with pytest.raises(kind, match=message) as caught:
        function(*arguments, **options)
    assert isinstance(caught.value, startile.StartileError)
    rt.wait()
    assert rt.trace.tasks == []


@pytest.mark.parametrize(("change", "kind", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_call(rt, change, kind, message):
    for function in (startile.attention, startile.attention_vjp):
        assert_refused(rt, kind, message, function, **GOOD | change)


@pytest.mark.parametrize("options", [{}, packed(), PAGED], ids=["dense", "packed", "paged"])
def test_the_calls_that_the_bad_ones_vary_are_good(rt, options):
    np.testing.assert_allclose(startile.attention(**GOOD | options), 1, rtol=1e-6)


def test_slopes_cannot_be_a_handle(rt):
    assert_refused(rt, TypeError, "alibi", startile.attention, **GOOD, alibi=rt.register(ones(4)))


@pytest.mark.parametrize(
    "dout",
    [ones(2, 4, 5, 8), ones(4, 5, 3), ones(2, 4, 6, 3), ones(2, 4, 5, 3, dtype="f8"), None, 1.0],
    ids=lambda dout: str(np.shape(dout)),
)
def test_bad_dout(rt, dout):
    _, vjp = startile.attention_vjp(**GOOD)
    rt.trace.clear()
    assert_refused(rt, EITHER, "dout", vjp, dout)


STATE = ones(2, 3), ones(2)


@pytest.mark.parametrize(
    "states",
    [
        [],
        None,
        STATE[0],
        [STATE[:1]],
        [STATE, (*STATE, ones(2))],
        [STATE, (ones(2, 3), None)],
        [STATE, (ones(2, 4), ones(2))],
        [STATE, (ones(2, 3), ones(3))],
        [STATE, (ones(2, 3, dtype="f8"), ones(2))],
        [(ones(2, 3), ones(2, 1))],
        [(ones(2, 3), ones(2, dtype=int))],
        [(ones(2, 3, dtype=int), ones(2))],
        [(ones(), ones())],
    ],
)
def test_bad_states_to_merge(rt, states):
    assert_refused(rt, EITHER, "out|lse|part", startile.merge_attention, states)


@pytest.mark.parametrize("name", ["mask", "bias", "sinks"])
def test_bad_handles_as_options(rt, name):
    array = {"mask": ones(6, dtype=bool), "bias": ones(6), "sinks": ones(4)}[name]
    with startile.Runtime(cpu=1, home=False) as other:
        options = GOOD | {name: other.register(array), "runtime": rt}
        assert_refused(rt, ValueError, "another runtime", startile.attention, **options)
    (handle := rt.register(array)).discard()
    assert_refused(rt, ValueError, "discarded", startile.attention, **GOOD, **{name: handle})


def test_bad_handles(rt):
    q, k, v = map(rt.register, GOOD.values())
    with startile.Runtime(cpu=1, home=False) as other:
        with pytest.raises(ValueError, match="another runtime"):
            startile.attention(q, k, other.register(GOOD["v"]))
        with pytest.raises(ValueError, match="another runtime"):
            startile.attention(q, k, v, runtime=other)
        theirs = [*map(other.register, GOOD.values())]
    for arguments in (theirs, GOOD.values()):
        with pytest.raises(startile.StateError, match="closed"):
            startile.attention(*arguments, runtime=other)
    with pytest.raises(ValueError, match="out overlaps q"):
        startile.attention(q, k, v, out=q[..., :3])
    v.discard()
    with pytest.raises(ValueError, match="discarded"):
        startile.attention(q, k, v, fuse=False)
    rt.wait()
    assert rt.trace.tasks == []
