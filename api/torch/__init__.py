"""For PyTorch: drop-ins for SDPA and FlexAttention, and `PhotonicFlashAttention`."""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

import startile.torch._merge  # noqa: F401, for its operator, which an exported program may call.
from startile._functions.attention import attend
from startile._io.pytorch import is_traced, needs_autograd
from startile.codelets.options.attention import flag
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError
from startile.torch._flex import flex_attention
from startile.torch._module import PhotonicFlashAttention
from startile.torch._operator import autocast

__all__ = ["PhotonicFlashAttention", "flex_attention", "scaled_dot_product_attention"]

Shape = tuple[int, ...]

_BHL = (0, 1, 2)
"""The order of a contiguous tensor's batch, head and length axes."""


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, as tasks on `startile.get_runtime()`.

    Args:
        query, key, value: CPU or CUDA tensors, (..., length, size). The leading axes broadcast.
        attn_mask: boolean, where True keeps a key; floating, to be added to the scores; or a
            `causal_upper_left` or `causal_lower_right` from `torch.nn.attention.bias`.
        dropout_p: the chance that a weight is dropped. It follows `torch.manual_seed`.
        is_causal: query i sees the keys j <= i.
        scale: by default 1 / sqrt(size).
        enable_gqa: `key` and `value` may have fewer heads than `query`, on axis -3.
    """
    tensors = query, key, value, attn_mask
    if type(query) is not Tensor and isinstance(query, torch.fx.Proxy):  # `fx.symbolic_trace`.
        return torch.overrides.handle_torch_function(
            scaled_dot_product_attention, tensors, *tensors, dropout_p, is_causal,
            scale=scale, enable_gqa=enable_gqa,
        )  # fmt: skip
    least_axes = 3 if enable_gqa is not False and flag("enable_gqa", enable_gqa) else 2
    leading = _shape_of("query", query, least_axes)[:-2]
    k_leading = _shape_of("key", key, least_axes)[:-2]
    v_leading = _shape_of("value", value, least_axes)[:-2]
    dropout_p = _probability(dropout_p)

    q, k, v = autocast(query, key, value)
    if leading == k_leading == v_leading:
        if len(leading) != 2:
            q, k, v = (_one_batch(x, leading[:-1]) for x in (q, k, v))
    elif not (enable_gqa and k_leading == v_leading and _is_grouped(leading, k_leading)):
        leading = _leading_shape(q, k, v, enable_gqa)
        q, k, v = _aligned(q, k, v, leading)
    options: dict[str, Any] = {} if scale is None else {"scale": _number(scale)}
    if is_causal is not False and flag("is_causal", is_causal):
        options["causal"], options["q_offset"] = True, "top_left"
    if attn_mask is not None:
        options |= _mask_options(attn_mask, is_causal, (*leading, q.shape[2], k.shape[2]))
    if 0 < dropout_p < 1:
        options["dropout"] = dropout_p

    # Programs `view` the output, and change tensors in place before the backward pass. What PyTorch
    # allows of that depends on whether its fused kernel runs, and the same is allowed here.
    # A program from `jit.trace` must be the same with gradients and without.
    has_gradient = needs_autograd(*tensors) or torch.jit.is_tracing()
    order = _order_in_memory(q)
    is_fused = (
        (has_gradient or order != _BHL) and dropout_p == 0 and _would_fuse(*tensors, enable_gqa)
    )
    if has_gradient and "mask" in options:
        options["mask"] = _snapshot(options["mask"])
    if has_gradient and "bias" in options and not is_fused:
        options["bias"] = _snapshot(options["bias"])

    if is_fused and order[2] < order[1]:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = attend(q, k, v, options | {"layout": "blhd"})
        out = out.transpose(1, 2) if has_gradient or is_traced(out) else out.transpose_(1, 2)
    else:
        out = attend(q, k, v, options)
    if dropout_p == 1:
        out = out * 0
    if is_fused and order[0] != 0:
        out = _not_a_view(out.movedim(_BHL, order).contiguous().movedim(order, _BHL))
    if len(leading) != 2:
        out = _not_a_view(out.reshape(*leading, *out.shape[2:]))
    return out.clone() if has_gradient and not is_fused else out  # Autograd keeps the original.


def _not_a_view(out: Tensor) -> Tensor:
    """Detach `out` from its base, since PyTorch's output is not a view. A view made under `no_grad`
    could not be changed in place by an operation that has gradients."""
    return out if out.requires_grad or is_traced(out) else out.detach()


def _probability(dropout_p: Any) -> float:
    number = dropout_p if type(dropout_p) is float else _number(dropout_p)
    if not isinstance(number, (float, int)):
        raise ArgumentTypeError(f"dropout_p must be a number, not {number!r}")
    if not 0 <= number <= 1:
        raise ArgumentError(f"dropout_p must be from 0 to 1, not {number}")
    return number


def _number(x: Any) -> Any:
    """Convert to a Python number what PyTorch accepts as one: a boolean, a NumPy scalar, or a
    tensor with no axes and no gradient."""
    if type(x) is float:
        return x
    is_constant = isinstance(x, Tensor) and x.ndim == 0 and not x.requires_grad
    number = x.item() if is_constant or isinstance(x, np.generic) else x
    return float(number) if isinstance(number, bool) else number


def _would_fuse(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, gqa: bool) -> bool:
    """Whether PyTorch's fused CPU kernel would take a valid call that has no dropout."""
    q, k = query.shape, key.shape
    if not len(q) == len(k) == 4 or k != value.shape or k[0] != q[0] or not (gqa or k[1] == q[1]):
        return False
    if not query.stride()[3] == key.stride()[3] == value.stride()[3] == 1:
        return False
    if attn_mask is None or _is_causal_bias(attn_mask):
        return True
    return attn_mask.ndim in (2, 4) and not attn_mask.requires_grad


def _order_in_memory(q: Tensor) -> tuple[int, ...]:
    """The places in memory of the batch, head and length axes, where 0 is the outermost."""
    if q.is_contiguous():
        return _BHL
    (batch, heads, length, _), shape = q.stride(), q.shape
    if shape[2] == 1:  # The stride of such an axis says nothing.
        length = 0
    if batch == 0 or shape[0] == 1 or (batch >= heads and batch >= length):
        return (0, 2, 1) if 0 < heads < length else _BHL
    if heads >= length:
        return (1, 0, 2) if batch >= length else (2, 0, 1)
    return (1, 2, 0) if batch >= heads else (2, 1, 0)


def _snapshot(mask: Tensor) -> Tensor:
    """Copy a mask for the backward pass to read, leaving out the axes along which it only
    repeats."""
    if mask.requires_grad or is_traced(mask):
        return mask
    return mask[tuple([slice(None if stride else 1) for stride in mask.stride()])].clone()


def _shape_of(name: str, x: Any, least_axes: int) -> Shape:
    """The shape of an argument, which must be a dense tensor."""
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise UnsupportedError(
            f"{name} is nested or sparse: pad it, or give startile.attention cu_seqlens"
        )
    if len(shape := tuple(x.shape)) < least_axes:
        raise ArgumentError(f"{name} needs {least_axes} axes or more, and is {shape}")
    return shape


def _is_grouped(q: Shape, k: Shape) -> bool:
    """Whether these leading axes are (batch, heads), with key heads that divide the query's."""
    return len(q) == len(k) == 2 and q[0] == k[0] and k[1] > 0 and q[1] % k[1] == 0


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Shape:
    """The output's shape, less its last two axes."""
    shapes = [tuple(x.shape[:-2]) for x in (query, key, value)]

    def mismatch(problem: str) -> ArgumentError:
        q, k, v = (tuple(x.shape) for x in (query, key, value))
        return ArgumentError(f"query is {q}, key is {k} and value is {v}: {problem}")

    if enable_gqa:
        heads = query.shape[-3]
        if any(shape[-1] == 0 or heads % shape[-1] for shape in shapes[1:]):
            raise mismatch("the heads of key and of value must divide those of query")
        shapes = [(*shape[:-1], heads) for shape in shapes]
    leading = _broadcast(*shapes)
    if leading is None:
        hint = "" if enable_gqa else " (fewer key heads need enable_gqa=True)"
        raise mismatch(f"the leading axes do not broadcast{hint}")
    return leading


def _broadcast(*shapes: Shape) -> Shape | None:
    """`torch.broadcast_shapes`, in a fraction of its time, and with None for a mismatch."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length != 1 and length != result[axis]:
                return None
    return tuple(result)


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    for axis, length in enumerate(shape, len(target) - len(shape)):
        if axis < 0 or (length != 1 and length != target[axis]):
            return False
    return True


def _aligned(q: Tensor, k: Tensor, v: Tensor, leading: Shape) -> tuple[Tensor, ...]:
    """Reshape the inputs to (batch, heads, length, size), with as few key heads as `k` and `v` can
    share."""
    batch, heads = leading[:-1], leading[-1] if leading else 1
    if _heads(k) != _heads(v):
        shared = math.lcm(_heads(k), _heads(v))
        k, v = _with_heads(k, shared), _with_heads(v, shared)
    return _one_batch(_with_heads(q, heads), batch), _one_batch(k, batch), _one_batch(v, batch)


def _heads(x: Tensor) -> Any:
    return x.shape[-3] if x.ndim > 2 else 1


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if _heads(x) == heads:
        return x
    if _heads(x) == 1:
        return x.expand(*x.shape[:-3], heads, *x.shape[-2:])
    return x.repeat_interleave(heads // _heads(x), dim=-3)


def _one_batch(x: Tensor, batch: Shape) -> Tensor:
    """Broadcast to `batch` and join its axes: a view, unless no one stride steps through them."""
    if x.ndim == 4 and batch == (x.shape[0],):
        return x
    inner = (_heads(x), *x.shape[-2:])
    return x.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _mask_options(attn_mask: Any, is_causal: bool, scores: Shape) -> dict[str, Any]:
    """The options of `attention` that stand for the mask. `scores` is the shape of the scores."""
    if _is_causal_bias(attn_mask):
        if is_causal:
            raise ArgumentError("attn_mask is causal already: leave is_causal False")
        return {"causal": True, "q_offset": _alignment(attn_mask, scores[-2:])}

    shape = _shape_of("attn_mask", attn_mask, least_axes=0)
    if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise ArgumentTypeError(f"attn_mask must be boolean or floating, not {attn_mask.dtype}")
    (attn_mask,) = autocast(attn_mask)
    if not _broadcasts_to(shape, scores):
        raise ArgumentError(f"attn_mask is {shape}, and must broadcast to the scores' {scores}")
    if len(scores) > 4 and len(shape) > 3:
        shared = math.prod(shape[:-3]) == 1
        attn_mask = attn_mask.reshape(shape[-3:]) if shared else _one_batch(attn_mask, scores[:-3])
    return {"mask" if attn_mask.dtype == torch.bool else "bias": attn_mask}


def _is_causal_bias(attn_mask: Any) -> bool:
    if type(attn_mask) in (Tensor, torch.nn.Parameter):  # Keeps `torch.compile` out of the rest.
        return False
    module = sys.modules.get("torch.nn.attention.bias")  # Importing it takes a second or more.
    return module is not None and isinstance(attn_mask, module.CausalBias)


def _alignment(bias: Any, lengths: Shape) -> str:
    made_for = (bias.seq_len_q, bias.seq_len_kv)
    if bias.variant.name == "UPPER_LEFT" or made_for[0] == made_for[1]:
        return "top_left"
    if made_for != lengths:
        raise ArgumentError(f"attn_mask is causal_lower_right{made_for}, for lengths {lengths}")
    return "bottom_right"
