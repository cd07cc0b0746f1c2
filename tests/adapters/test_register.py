"""`register` and `write` take whatever array `attention` does."""

import jax.numpy as jnp
import ml_dtypes
import pytest
import torch

import startile
from harness import increment


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int32"])
@pytest.mark.parametrize("key", [..., (slice(None), 1), (0, 0)], ids=["whole", "strided", "scalar"])
def test_a_tensor_of_any_dtype_is_registered_with_no_copy(rt, name, key):
    tensor = torch.ones(2, 3).to(getattr(torch, name))
    handle = rt.register(tensor[key])
    rt.submit(increment, handle).wait()
    assert handle.dtype == getattr(ml_dtypes, name, name)
    assert tensor.float().sum() == 6 + tensor[key].numel()


def test_a_models_weights_are_registered_and_written(rt):
    weight = torch.nn.Linear(8, 4, dtype=torch.bfloat16).weight
    handle, copy = rt.register(weight), rt.empty((4, 8), "f4")
    copy.write(weight)
    with pytest.raises(startile.ArgumentError, match="requires gradients"):
        rt.submit(increment, handle)
    assert copy.read().tolist() == weight.tolist()
    expected = startile.attention(weight, weight, weight)
    assert startile.attention(handle, handle, handle).read().tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_jax_array_is_registered_for_reading(rt, dtype):
    assert rt.register(jnp.arange(3, dtype=dtype)).read().tolist() == [0, 1, 2]


@pytest.mark.parametrize("tensor", [torch.ones(2, device="meta"), torch.eye(2).to_sparse()])
def test_a_tensor_with_no_dense_memory_is_refused(rt, tensor):
    with pytest.raises(startile.ArgumentTypeError, match="dense tensor"):
        rt.register(tensor)
