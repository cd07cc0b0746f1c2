"""The backward pass on tensor cores. Its options are in kernels/test_conformance.py."""

import ml_dtypes
import numpy as np
import pytest

import startile
from gpus import shared_gpu
from oracle import assert_gradients_accurate, dense_gradients, random_qkv

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
CAUSAL = {"causal": True, "q_offset": "bottom_right"}


def gradients(q, k, v, dout, capability=80, **options):
    """They come with the tasks that made them."""
    if (device := shared_gpu(capability))._gpu.context.capability < 80:
        pytest.skip("needs sm_80")
    with startile.Runtime(cpu=0, devices=[device]) as runtime:
        found = startile.attention_vjp(q, k, v, **{"tile": (1024, 1024)} | options)[1](dout)
    return found, [task for task in runtime.trace.tasks if task.codelet == "backward"]


def dout_for(q, v, size=1.0):
    shape = *q.shape[:-1], v.shape[-1]
    return (size * np.random.default_rng(1).standard_normal(shape)).astype(q.dtype)


@pytest.mark.parametrize(
    ("capability", "size", "value_size", "dtype"),
    [(80, 64, 64, FLOAT16), (80, 128, 72, BFLOAT16), (80, 5, 250, FLOAT16), (86, 128, 128, FLOAT16),
     (86, 192, 192, BFLOAT16), (86, 256, 256, BFLOAT16)],
)  # fmt: skip
def test_head_sizes(launched, capability, size, value_size, dtype):
    shape = {"queries": 40, "keys": 150 if size == 64 else 70, "size": size}
    q, k, v = random_qkv(kv_heads=1, value_size=value_size, dtype=dtype, **shape)
    found, tasks = gradients(q, k, v, dout := dout_for(q, v), capability, **CAUSAL)
    assert_gradients_accurate(found, dout, q, k, v, **CAUSAL)
    assert [(task.implementation, task.notes) for task in tasks] == [(f"tensor-{dtype}", {})]
    assert "tensor_backward.backward" in {x.variant.kernel for x in launched}


def test_few_keys_split_their_rows(launched):
    q, k, v = random_qkv(heads=2, kv_heads=1, queries=270, keys=20, dtype=FLOAT16)
    found, _ = gradients(q, k, v, dout := dout_for(q, v))
    assert_gradients_accurate(found, dout, q, k, v)
    assert max(x.tile.parts for x in launched if x.variant.kernel.startswith("tensor_b")) == 2


@pytest.mark.parametrize(("size_of_dout", "size_of_v"), [(1e-4, 0.1), (300.0, 300.0)])
def test_ds_may_lie_outside_the_range_of_float16(size_of_dout, size_of_v):
    q, k, v = random_qkv(heads=1, queries=8, keys=300, size=16)
    scale = 1 / size_of_dout / size_of_v  # So that dq and dk themselves are near 1.
    q, k, v = (x.astype(FLOAT16) for x in (q * min(scale, 1e3), k * min(scale, 1e3), v * size_of_v))
    options = {"scale": 0.25 / max(1.0, min(scale, 1e3)) ** 2}
    found, (task,) = gradients(q, k, v, dout := dout_for(q, v, size_of_dout), **options)
    assert not task.notes
    for name, truth in dense_gradients(dout, q, k, v, **options).items():
        if truth is not None:
            error = np.abs(getattr(found, name) - truth).max()
            assert error < 2e-3 * np.abs(truth).max() + 6e-8, name


@pytest.mark.parametrize("hidden", ["v", "dout"])
def test_a_large_hidden_value_costs_float16_no_digits(hidden):
    q, k, v = random_qkv(heads=1, queries=16, keys=300, size=64, dtype=FLOAT16)
    arrays = {"v": v / 100, "dout": dout_for(q, v, 0.01)}
    arrays[hidden][:, :, -1], mask = 6e4, np.ones((16, 300), bool)
    mask[-1], mask[:, -1] = False, False
    found, _ = gradients(q, k, *arrays.values(), mask=mask)
    assert_gradients_accurate(found, arrays["dout"], q, k, arrays["v"], mask=mask)


def test_later_rows_may_have_far_larger_gradients():
    q, k, v = random_qkv(heads=1, queries=200, keys=20, dtype=FLOAT16)
    dout = (dout_for(q, v) * np.logspace(-3, 3, 200)[:, None]).astype(FLOAT16)
    assert_gradients_accurate(gradients(q, k, v, dout)[0], dout, q, k, v)


@pytest.mark.parametrize("poisoned", ["q", "k", "v", "dout"])
def test_what_is_not_finite_reaches_only_what_depends_on_it(poisoned):
    q, k, v = random_qkv(queries=40, dtype=FLOAT16)
    arrays = {"q": q, "k": k, "v": v, "dout": dout_for(q, v)}
    arrays[poisoned][0, 1, 20, 3] = np.nan
    found, tasks = gradients(*arrays.values(), window=(3, 0))
    assert [task.notes.get("redone_by") for task in tasks].count("float32") == 1
    assert_gradients_accurate(found, arrays["dout"], q, k, v, window=(3, 0))
    assert 0 < np.isnan(found.dq).any(-1).sum() <= 4


def test_float32_inputs_and_a_wider_precision_keep_the_float32_kernel():
    for dtype, precision in ((np.float32, "float16"), (FLOAT16, "float32"), (BFLOAT16, "float16")):
        q, k, v = random_qkv(queries=4, dtype=dtype)
        assert gradients(q, k, v, q, precision=precision)[1][0].implementation == "float32"


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
def test_a_row_with_one_key_has_no_dq_under_dropout(dtype, fuse):
    q, k, v = random_qkv(queries=40, size=32, dtype=dtype)
    options = {"window": (0, 0), "dropout": 0.1, "seed": 1}
    found, _ = gradients(q, k, v, dout := dout_for(q, v), fuse=fuse, **options)
    assert_gradients_accurate(found, dout, q, k, v, **options)
