"""Each bad call gives one error that names its cause, before any task is submitted."""

import numpy as np
import pytest
import torch

import startile


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


GOOD = {"q": ones(2, 4, 5, 8), "k": ones(2, 2, 6, 8), "v": ones(2, 2, 6, 3)}
READ_ONLY = np.broadcast_to(ones(1), (2, 4, 5, 3))
NOT_YET = """window mask bias kv_lens cu_seqlens page_table softcap alibi sinks dilation dropout
    seed tolerance"""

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
    ({"q": torch.ones(2, 4, 5, 8, requires_grad=True)}, ValueError, "gradient"),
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
    ({"layout": "thd"}, NotImplementedError, "thd"),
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
    *(({name: 0.5}, NotImplementedError, name) for name in NOT_YET.split()),
]


@pytest.mark.parametrize(("change", "kind", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_call(rt, change, kind, message):
    with pytest.raises(kind, match=message) as caught:
        startile.attention(**GOOD | change)
    assert isinstance(caught.value, startile.StartileError)
    rt.wait()
    assert rt.trace.tasks == []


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
