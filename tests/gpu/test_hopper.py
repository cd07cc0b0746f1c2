"""The forward kernel for sm_90."""

import ml_dtypes
import numpy as np
import pytest

import startile
from gpus import shared_gpu
from oracle import assert_accurate, assert_gradients_accurate, dense, random_qkv
from startile import Cuda

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
CAUSAL = {"causal": True, "q_offset": "bottom_right"}


@pytest.fixture
def rt():
    """A runtime on which nothing else runs 16-bit `flash` tasks."""
    chip = (device := shared_gpu(90))._gpu.context
    if chip.capability != 90:
        pytest.skip("needs sm_90")
    rivals = [("flash", name) for name in ("tensor-float16", "tensor-bfloat16", "cudnn")]
    chip.disabled |= dict.fromkeys(rivals, "Hopper's kernel is under test")
    with startile.Runtime(cpu=0, devices=[device]) as runtime:
        yield runtime
    for rival in rivals:
        del chip.disabled[rival]


def implementations(runtime):
    return {task.implementation for task in runtime.trace.tasks if task.codelet == "flash"}


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (FLOAT16, {"size": 64, "queries": 200, "keys": 400}, {}),
        (BFLOAT16, {"size": 128, "queries": 130, "keys": 390, "kv_heads": 1}, CAUSAL),
        (FLOAT16, {"size": 256, "queries": 70, "keys": 250, "heads": 1}, CAUSAL),
        (FLOAT16, {"size": 40, "queries": 65, "keys": 1, "batch": 2}, {}),
        (FLOAT16, {"size": 192, "value_size": 72, "queries": 66, "keys": 90}, {"scale": 0.01}),
        (BFLOAT16, {"size": 128, "queries": 300, "heads": 1}, {"window": (70, 5)}),
        (BFLOAT16, {"size": 128, "queries": 300, "keys": 40, "heads": 1}, CAUSAL),
        (FLOAT16, {"size": 64, "queries": 70, "heads": 6, "kv_heads": 2}, {"sinks": np.ones(6)}),
    ],
    ids=["64", "128", "256", "one key", "unequal", "window", "no keys", "grouped"],
)
def test_shapes_and_masks(rt, dtype, shape, options):
    q, k, v = random_qkv(dtype=dtype, **shape)
    out, lse = startile.attention(q, k, v, return_lse=True, tile=(512, 512), **options)
    assert_accurate(out, lse, q, k, v, **options)
    assert implementations(rt) == {f"hopper-{dtype}"}
    assert not any(task.notes for task in rt.trace.tasks)


def test_tokens_may_come_before_heads(rt):
    q, k, v = (
        x.transpose(0, 2, 1, 3).copy() for x in random_qkv(2, queries=70, size=64, dtype="f2")
    )
    out = startile.attention(q, k, v, layout="blhd", causal=True, tile=(70, 70))
    assert_accurate(out, None, q, k, v, layout="blhd", causal=True)


def test_few_rows_split_their_keys(rt, launched):
    q, k, v = random_qkv(heads=1, queries=65, keys=520, size=64, dtype=FLOAT16)
    assert_accurate(*startile.attention(q, k, v, return_lse=True, tile=(65, 520)), q, k, v)
    assert max(x.tile.parts for x in launched if x.variant.is_hopper) == 2


@pytest.mark.parametrize("size", [64, 256])
def test_dq_does_not_gain_the_mean_of_the_keys(rt, size):
    q, k, v = random_qkv(heads=1, queries=70, size=size)
    q, k, v, dout = (x.astype(BFLOAT16) for x in (q / 8, k + 16, v, v[:, :, ::-1]))
    _, vjp = startile.attention_vjp(q, k, v, causal=True, tile=(70, 70))
    assert_gradients_accurate(vjp(dout), dout, q, k, v, causal=True)
    assert implementations(rt) == {"hopper-bfloat16"}


def test_a_hidden_nan_does_not_get_through(rt):
    q, k, v = random_qkv(queries=70, size=64, dtype=FLOAT16)
    k[0, 0, 40], v[0, 1, 40] = np.nan, np.inf
    out = startile.attention(q, k, v, causal=True, tile=(70, 70))
    np.testing.assert_array_equal(np.isfinite(out), np.isfinite(dense(q, k, v, causal=True)[0]))
    assert_accurate(out[:, :, :40], None, *(x[:, :, :40] for x in (q, k, v)), causal=True)
    assert {task.notes.get("redone_by") for task in rt.trace.tasks} == {"float32"}


def test_keys_that_tma_cannot_address_go_to_the_other_kernel():
    if (device := shared_gpu(90))._gpu.context.capability != 90:
        pytest.skip("needs sm_90")
    q, k, v = random_qkv(batch=2, heads=1, queries=70, size=64, dtype=FLOAT16)
    k = np.broadcast_to(k[:1], k.shape)
    with startile.Runtime(cpu=0, devices=[device], home=False) as runtime:
        assert_accurate(startile.attention(q, k, v, tile=(70, 70)), None, q, k, v)
    assert "hopper-float16" not in implementations(runtime)


@pytest.mark.parametrize(
    ("capability", "shape", "options", "reason"),
    [
        (100, (128, 64), {}, "it needs sm_90, and this is sm_100"),
        (90, (64, 64), {}, "it needs over 64 queries"),
        (90, (128, 32), {}, "its head sizes are multiples of 8 from 40 to 256"),
        (90, (128, 68), {}, "its head sizes are multiples of 8 from 40 to 256"),
        (90, (128, 64), {"softcap": 3.0}, "it takes no softcap"),
        (90, (128, 64), {"alibi": [1.0]}, "it takes no softcap, alibi"),
        (90, (128, 64), {"dropout": 0.5}, "it takes no seed"),
        (90, (128, 64), {"dilation": [(32, 1)]}, "it takes no segment"),
        (90, (128, 64), {"scale": -1.0}, "it needs a positive scale"),
        (90, (128, 64), {"precision": "tf32"}, "a precision that allows that"),
    ],
)
def test_the_trace_says_why_it_did_not_run(capability, shape, options, reason):
    device = Cuda(emulated=True, capability=capability)
    with startile.Runtime(cpu=0, devices=[device], clock="virtual", compute=False) as runtime:
        q = runtime.empty((1, *shape), FLOAT16)
        startile.attention(q, q, q, tile=(128, 128), **options)
    candidates = runtime.trace.tasks[0].candidates
    assert reason in next(x.ruled_out for x in candidates if x.implementation == "hopper-float16")
