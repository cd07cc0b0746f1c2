"""The oracle's gradients are those of its output, and its accuracy rule refuses small mistakes."""

from types import SimpleNamespace

import numpy as np
import pytest

from calls import assert_matches_finite_differences, smooth_call
from oracle import (
    DTYPES,
    GRADIENTS,
    assert_accurate,
    assert_gradients_accurate,
    dense,
    dense_gradients,
    random_qkv,
)


@pytest.mark.parametrize("seed", range(30))
def test_gradients_match_finite_differences(rt, seed):
    call = smooth_call(seed)
    gradients = dense_gradients(call.dout, *call.qkv, **call.meaning)
    assert_matches_finite_differences(gradients, call, lambda c: dense(*c.qkv, **c.meaning)[0])


def rich_call(dtype):
    q, k, v = random_qkv(2, 4, 2, 40, 50, 16, dtype=dtype)
    rng = np.random.default_rng(1)
    meaning = {
        "q_offset": 10,
        "window": (20, 3),
        "softcap": 2.0,
        "alibi": np.array([0.25, 0.125, 0.0625, 0.03125]),
        "bias": rng.standard_normal((4, 1, 50)).astype(dtype),
        "sinks": rng.standard_normal(4).astype(dtype),
        "kv_lens": [50, 45],
    }
    return (q, k, v), rng.standard_normal(q.shape).astype(dtype), meaning


def answers(arrays, dout, meaning):
    """The exact results, rounded once."""
    exact = dense_gradients(dout, *arrays, **meaning) | {"out": dense(*arrays, **meaning)[0]}
    return SimpleNamespace(**{name: x.astype(dout.dtype) for name, x in exact.items()})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "mistake",
    [
        {"q_offset": 11},
        {"window": (21, 3)},
        {"softcap": 3.0},
        {"kv_lens": [50, 46]},
        {"scale": 0.3},
        {"alibi": np.array([0.25, 0.125, 0.0625, 0])},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_the_rule_refuses_the_answer_to_a_nearby_call(dtype, mistake):
    arrays, dout, meaning = rich_call(dtype)
    wrong = answers(arrays, dout, meaning | mistake)
    with pytest.raises(AssertionError, match="is off by"):
        assert_accurate(wrong.out, None, *arrays, **meaning)
    with pytest.raises(AssertionError, match="is off by"):
        assert_gradients_accurate(wrong, dout, *arrays, **meaning)


@pytest.mark.parametrize(
    ("dtype", "error"), list(zip(DTYPES, (2e-13, 1e-4, 0.02, 0.2), strict=True)), ids=str
)
@pytest.mark.parametrize("name", ["out", *GRADIENTS])
def test_the_rule_takes_exact_answers_and_refuses_a_small_factor(dtype, error, name):
    arrays, dout, meaning = rich_call(dtype)
    results = answers(arrays, dout, meaning)

    def judge():
        assert_accurate(results.out, None, *arrays, **meaning)
        assert_gradients_accurate(results, dout, *arrays, **meaning)

    judge()
    setattr(results, name, (getattr(results, name) * (1 + error)).astype(dtype))
    with pytest.raises(AssertionError, match=rf"{name}\[.* is off by"):
        judge()
