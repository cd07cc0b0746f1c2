"""Startile in JAX: a drop-in for `jax.nn.dot_product_attention`, merging, and a photonic mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from startile.codelets.options.attention import flag
from startile.jax._attention import Operands, Settings, attention
from startile.jax._host import as_array, stand_in
from startile.jax._merge import merge_attention
from startile.jax._mesh import propagate
from startile.jax._origin import Origin
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError, get_runtime
from startile.runtime.base import checks

__all__ = ["dot_product_attention", "merge_attention", "propagate"]


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, as tasks on `startile.get_runtime()`.

    It works under `jit`, `grad`, `vmap` and `shard_map`. A query that sees no key gives zeros,
    where JAX gives the mean of the hidden values.

    Args:
        query, key, value: ([batch,] length, heads, size). Keys may have fewer heads.
        bias, mask: broadcast to (batch, heads, queries, keys). True in `mask` keeps a key.
        scale: by default 1 / sqrt(size).
        is_causal: query i sees the keys j <= i.
        query_seq_lengths, key_value_seq_lengths: how many are valid in each sequence.
        local_window_size: query i sees the keys from i - left to i + right. One number is both.
        implementation: must be None, since the others are JAX's own.
        return_residual: also return each query's log-sum-exp. Unlike JAX's, it has its gradient.
    """
    if implementation is not None:
        raise UnsupportedError(
            f"implementation={implementation!r} is JAX's own: leave it out to run on Startile"
        )
    wants_lse = flag("return_residual", return_residual)
    rows = as_array("query", query).shape[:-1]
    q, k, v = _four_axes("query", query), _four_axes("key", key), _four_axes("value", value)
    if bias is not None:
        bias = _four_axes("bias", bias)
        bias = bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(jnp.float32)
    if mask is not None:
        mask = _four_axes("mask", mask)
    dtype = q.dtype
    if isinstance(scale, jax.Array | np.ndarray):
        q, k, v, scale = _with_scale(q, k, v, scale)
    q_lens = _lengths("query_seq_lengths", query_seq_lengths, q)
    kv_lens = _lengths("key_value_seq_lengths", key_value_seq_lengths, k)

    causal, window = flag("is_causal", is_causal), _window(local_window_size)
    settings = Settings(scale, causal, window, Origin.here())
    operands = Operands(q, k, v, bias, mask, kv_lens)
    # Check with stand-ins now: an error raised in a compiled call would reach the caller as XLA's.
    settings.call(jax.tree.map(stand_in, operands), get_runtime())
    out, lse = attention(settings, operands)

    if q_lens is not None:
        valid = jnp.arange(q.shape[1])[:, None] < q_lens[:, None, None]
        out, lse = jnp.where(valid[..., None], out, 0), jnp.where(valid, lse, -jnp.inf)
    out = out.astype(dtype).reshape(*rows, v.shape[-1])
    if not wants_lse:
        return out
    return out, lse.astype(dtype).reshape(rows)


def _four_axes(name: str, x: Any) -> jax.Array:
    array = as_array(name, x)
    if array.ndim > 4:
        raise ArgumentError(f"{name} is {array.shape}, and may have 4 axes: vmap over the rest")
    return array.reshape((1,) * (4 - array.ndim) + array.shape)


def _with_scale(
    q: jax.Array, k: jax.Array, v: jax.Array, scale: Any
) -> tuple[jax.Array, jax.Array, jax.Array, float]:
    """A traced scale has no value yet, and may want a gradient. So it multiplies `q`, in a dtype
    wide enough to lose nothing."""
    if scale.size != 1:
        raise ArgumentError(f"scale must be one number, and is {scale.shape}")
    if not isinstance(scale, jax.core.Tracer):
        return q, k, v, float(scale.reshape(()))
    if q.dtype == k.dtype == v.dtype and q.dtype in (jnp.float16, jnp.bfloat16):
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    return (q * scale.reshape(())).astype(q.dtype), k, v, 1.0


def _lengths(name: str, lengths: Any, sequences: jax.Array) -> jax.Array | None:
    if lengths is None:
        return None
    array, (batch, length) = as_array(name, lengths), sequences.shape[:2]
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ArgumentTypeError(f"{name} must be integers, not {array.dtype}")
    if array.shape != (batch,):
        raise ArgumentError(f"{name} is {array.shape}, and there are {batch} sequences")
    return jnp.clip(array, 0, length)  # JAX only compares with them, so it takes any.


def _window(size: Any) -> tuple[int, ...] | None:
    if size is None:
        return None
    sides = checks.integers("local_window_size", size, at_least=0)
    if not isinstance(size, tuple | list):
        return sides * 2
    if len(sides) != 2:
        raise ArgumentError(f"local_window_size must be a number or (left, right), not {size!r}")
    return sides
