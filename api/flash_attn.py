"""FlashAttention 2's functions, with its signatures and meanings, on any device and float dtype.

    from startile.flash_attn import flash_attn_func  # was: from flash_attn import flash_attn_func

Tensors are (batch, tokens, heads, size), or (tokens, heads, size) in the `varlen` functions. The
last query stands at the last key. In `window_size`, -1 leaves a side open. The meanings follow
version 2.8.4 of https://github.com/Dao-AILab/flash-attention.
"""

from typing import Any

import torch
from torch import Tensor

from startile._functions.attention import attention
from startile._io.pytorch import draw_seed, needs_autograd
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError
from startile.runtime.base.checks import shown
from startile.torch._inference import without_derivative
from startile.torch._kvcache import Rotary, TensorCache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Window = tuple[int, int]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention over a batch of sequences of one length.

    With `return_attn_probs` it returns (out, lse, weights). The lse is (batch, heads, queries). The
    weights are empty without dropout, and otherwise negative where they were dropped.
    """
    _check_axes(4, q=q, k=k, v=v)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func`, with `kv` as (batch, tokens, 2, heads, size)."""
    k, v = _unpacked("kv", kv, 5)
    rest = window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, *rest)


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: _Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func`, with `qkv` as (batch, tokens, 3, heads, size)."""
    q, k, v = _unpacked("qkv", qkv, 5)
    rest = window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, *rest)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """Attention within sequences that lie end to end. The lse is (heads, tokens).

    With `block_table`, k and v are (pages, page size, heads, size). The two longest lengths only
    give the weights of `return_attn_probs` their shape.
    """
    _check_axes(3, q=q)
    _check_axes(3 if block_table is None else 4, k=k, v=v)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"layout": "thd", "cu_seqlens": (cu_seqlens_q, cu_seqlens_k)}
    if block_table is not None:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        options |= {"page_table": block_table, "kv_lens": torch.as_tensor(cu_seqlens_k).diff()}
    longest = max_seqlen_q, max_seqlen_k
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs, longest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: _Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func`, with `kv` as (tokens, 2, heads, size)."""
    k, v = _unpacked("kv", kv, 4)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rest = window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *(*lengths, dropout_p, softmax_scale, causal, *rest))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, window_size: _Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func`, with `qkv` as (tokens, 3, heads, size)."""
    q, k, v = _unpacked("qkv", qkv, 4)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    rest = window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *(*lengths, dropout_p, softmax_scale, causal, *rest))


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: _Window = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None,
    num_splits: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Write `k` and `v` into the caches at `cache_seqlens`, and attend over those. It has no
    backward pass. If it raises, the caches are as they were.

    Args:
        k_cache, v_cache: (batch, tokens, heads, size), or with `block_table` (pages, page size,
            heads, size).
        rotary_cos, rotary_sin: (positions, pairs). They rotate `k` and `q`, from position
            `cache_seqlens` on. Unless the call is causal or has a window, all queries stand there.
        cache_seqlens: the tokens that each sequence has so far, its left padding included.
        cache_batch_idx: each sequence's row of the caches.
        cache_leftpad: each sequence's first token.
        rotary_interleaved: whether a pair is two neighbours, and not one from each half.
        num_splits: into how many parts the keys are cut, at most. 0 leaves that to Startile.
    """
    _check_axes(4, q=q, k_cache=k_cache, v_cache=v_cache)
    if k_cache.shape[:3] != v_cache.shape[:3]:
        shapes = f"{tuple(k_cache.shape)} and {tuple(v_cache.shape)}"
        raise ArgumentError(f"k_cache and v_cache may differ only in head size, and are {shapes}")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ArgumentError("k, v and cache_seqlens go together when tokens are appended")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ArgumentError("rotary_cos and rotary_sin go together, and need k and v")
    if k is not None:
        _check_axes(4, k=k, v=v)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)

    def attend() -> Any:
        where = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
        cache = TensorCache(k_cache, v_cache, len(q), 0 if k is None else k.shape[1], *where)
        queries, keys = q, k
        if rotary_cos is not None:
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved)
            is_placed = causal or options["window"] != (None, None)
            queries, keys = rotary(q, cache.lengths, is_placed), rotary(k, cache.lengths, True)
        with cache.appending(keys, v):
            all_k, all_v, own = cache.operands(num_splits, q.shape[1])
            out, lse = attention(queries, all_k, all_v, return_lse=True, **options, **own)
        return (out, _as_in_flash(lse)) if return_softmax_lse else out

    inputs = q, k_cache, v_cache, k, v
    return without_derivative(attend, (), inputs, "flash_attn_with_kvcache")


def _options(scale: Any, causal: Any, window: Any, softcap: Any, slopes: Any) -> dict[str, Any]:
    if not isinstance(window, tuple | list) or len(window) != 2 or None in window:
        raise ArgumentTypeError(
            f"window_size must be (left, right), with -1 for open, not {shown(window)}"
        )
    if softcap is None:
        raise ArgumentTypeError("softcap must be a number, with 0 for no cap, not None")
    return {
        "layout": "blhd",
        "q_offset": "bottom_right",
        "scale": scale if scale is None else float(scale),
        "causal": bool(causal),
        "window": tuple([None if side < 0 else side for side in window]),
        "softcap": softcap if softcap > 0 else None,
        "alibi": slopes.detach() if isinstance(slopes, Tensor) else slopes,
    }


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    dropout: float,
    deterministic: bool,
    return_attn_probs: bool,
    longest: tuple[int, int] | None = None,
) -> Any:
    if deterministic and needs_autograd(q, k, v):
        if q.is_cuda:
            raise UnsupportedError(
                "deterministic=True, but on a GPU Startile sums gradients in no fixed order"
            )
        options["on"] = "cpu"
    dropping = {"dropout": dropout, "seed": draw_seed()} if dropout else {}
    if not return_attn_probs:
        return attention(q, k, v, **options, **dropping)
    out, lse = attention(q, k, v, return_lse=True, **options, **dropping)
    weights = _weights(q, k, options, dropping, longest) if dropout else q.new_empty(0)
    return out, _as_in_flash(lse), weights


def _as_in_flash(lse: Tensor) -> Tensor:
    """With its heads before its queries, and +inf for a query that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()


@torch.no_grad()  # type: ignore[untyped-decorator]
def _weights(
    q: Tensor, k: Tensor, options: dict[str, Any], dropping: dict[str, Any], longest: Any
) -> Tensor:
    """The softmax as (batch, heads, queries, keys), negative where dropout took a weight out. It is
    the output of attention over values that are the rows of an identity matrix."""
    if "page_table" in options:
        raise UnsupportedError("with block_table and dropout_p, return_attn_probs has no weights")
    if longest is None:
        places, columns = torch.arange(k.shape[1], device=k.device), k.shape[1]
    else:
        cu_q, cu_k = (torch.as_tensor(x, device=k.device).long() for x in options["cu_seqlens"])
        tokens, columns = torch.arange(len(k), device=k.device), longest[1]
        places = tokens - cu_k[torch.bucketize(tokens, cu_k, right=True) - 1]
    identity = (places[:, None, None] == torch.arange(columns, device=k.device)).to(k.dtype)
    v = identity.expand(*k.shape[:-1], columns)
    weights, kept = attention(q, k, v, **options), attention(q, k, v, **options, **dropping)
    weights = torch.where((kept == 0) & (weights > 0), -weights, weights)
    if longest is not None:
        rows = cu_q[:-1, None] + torch.arange(longest[0], device=k.device)
        padded = torch.cat([weights, weights.new_zeros((1, *weights.shape[1:]))])
        weights = padded[torch.where(rows < cu_q[1:, None], rows, -1)]
    return weights.transpose(1, 2).contiguous()


def _check_axes(ndim: int, **tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.ndim != ndim:
            raise ArgumentError(f"{name} is {tuple(x.shape)}, and must have {ndim} axes")


def _unpacked(name: str, packed: Any, ndim: int) -> tuple[Tensor, ...]:
    """The name has a letter for each of the tensors in it."""
    _check_axes(ndim, **{name: packed})
    if packed.shape[-3] != len(name):
        raise ArgumentError(
            f"{name} is {tuple(packed.shape)}, and must be (..., {len(name)}, heads, size)"
        )
    parts: tuple[Tensor, ...] = packed.unbind(-3)
    return parts
