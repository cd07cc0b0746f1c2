"""`flex_attention`: PyTorch's signature, around `attention`'s `score_mod` and `mask_mod`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.attention import flex_attention as flex

from startile._functions.attention import attend
from startile._mods.tracing import trace_mods
from startile._ops.blocks import BlockLists
from startile.codelets.options.attention import flag
from startile.kernels.tile import FINAL_MAX, LSE
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError
from startile.runtime.base.checks import shown
from startile.torch._operator import autocast, call_operator

_ANY_LENGTH = 1 << 30
"""The block size of the mask that PyTorch makes when it is given none."""


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: flex.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, as tasks on `startile.get_runtime()`.

    It needs no `torch.compile`, and has gradients on the CPU, for captured tensors too.

    Args:
        query, key, value: (batch, heads, length, size). Keys and values may have a batch of 1.
        score_mod: a function of (score, batch, head, query index, key index).
        block_mask: from `create_block_mask` or `BlockMask.from_kv_blocks`.
        kernel_options: those of PyTorch's kernels, which change no result. They have no effect.
        return_aux: an `AuxRequest`, for the lse or each row's largest score.
    """
    _check_tensors(query, key, value, flag("enable_gqa", enable_gqa))
    _check_kernel_options(kernel_options or {})
    if flag("return_lse", return_lse) and return_aux is not None:
        raise ArgumentError("give return_lse or return_aux, and not both")
    q, k, v = autocast(query, key, value)
    if k.shape[0] == v.shape[0] == 1 != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))

    options: dict[str, Any] = {"scale": scale, "score_mod": score_mod}
    if block_mask is not None:
        options |= _mask_options(block_mask, q.shape[2], k.shape[2])
    if return_aux is None:
        return attend(q, k, v, options, None, return_lse)
    if not return_aux.max_scores:
        out, lse = attend(q, k, v, options, None, True)
        return out, flex.AuxOutput(lse=lse if return_aux.lse else None)
    trace_mods(q, options)
    out, stats = call_operator(q, k, v, options, wants_maxima=True)
    lse = stats[..., LSE].contiguous() if return_aux.lse else None
    return out, flex.AuxOutput(lse=lse, max_scores=stats.detach()[..., FINAL_MAX].contiguous())


def _check_tensors(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.ndim != 4:
            raise ArgumentError(
                f"{name} is {tuple(x.shape)}, and must be (batch, heads, length, size)"
            )
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ArgumentError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}: pass enable_gqa=True"
        )


def _check_kernel_options(given: Mapping[str, Any]) -> None:
    for name in given:
        if (
            name.removeprefix("fwd_").removeprefix("bwd_")
            not in flex.FlexKernelOptions.__annotations__
        ):
            raise UnsupportedError(f"kernel_options has {name!r}, which PyTorch does not document")


def _mask_options(mask: Any, queries: int, keys: int) -> dict[str, Any]:
    if not isinstance(mask, flex.BlockMask):
        raise ArgumentTypeError(
            f"block_mask must be a BlockMask, not {shown(mask)}: make one with create_block_mask"
        )
    lengths = tuple(mask.seq_lengths)
    if lengths != (queries, keys) and tuple(mask.BLOCK_SIZE) != (_ANY_LENGTH, _ANY_LENGTH):
        raise ArgumentError(
            f"block_mask was made for {lengths[0]} queries and {lengths[1]} keys, and there are "
            f"{queries} and {keys}: make a new one"
        )
    arrays = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is not None:
        arrays += [mask.full_kv_num_blocks, mask.full_kv_indices]
    return {"mask_mod": mask.mask_mod, "block_lists": BlockLists(mask.BLOCK_SIZE, arrays)}
