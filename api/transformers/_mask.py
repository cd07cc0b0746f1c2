"""The mask that a Transformers model gets when its attention runs on Startile.

A model may slice its mask, add to it, or use it in attention of its own. So it gets the mask
of its default implementation: boolean if it supports "sdpa", and otherwise eager's additive one.
Unlike "sdpa", Startile lets `None` stand only for a mask that hides nothing, so it never has to
guess a query's position from the shapes of q and k.

A mask has queries x keys elements, so they are computed only if the model's own code reads them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    sdpa_mask,
)
from transformers.utils.import_utils import is_tracing

from startile.transformers._lazy import LazyTensor


class Visibility(NamedTuple):
    """Which keys each query sees. A field that is `None` hides nothing."""

    q_offset: int | None = None
    """Query `i` sees the keys up to `i + q_offset`."""
    keep: Tensor | None = None
    """Boolean, true to keep. Broadcasts to (batch, heads, queries, keys)."""

    def empty_rows(self, queries: int) -> Tensor | None:
        """True for a query that sees no key, or `None` if there is none. It broadcasts to
        (batch, heads, queries)."""
        if self.keep is None:
            return None
        if self.q_offset is None:
            empty = ~self.keep.any(-1)
        else:  # `keep` has one row, for the padding.
            positions = torch.arange(queries, device=self.keep.device) + self.q_offset
            last_keys = positions.clamp(max=self.keep.shape[-1] - 1)
            empty = self.keep[:, :, 0].cumsum(-1)[:, :, last_keys] == 0
        return empty if _is_traced(empty) or empty.any() else None


class LazyMask(LazyTensor):
    """A mask of (batch, 1, queries, keys). Until it is computed, attention uses `visibility`."""

    visibility: Visibility
    lengths: tuple[int, int]
    """The numbers of queries and keys. Quicker to read than `shape`."""
    uniform_rows: Tensor | None
    """If the mask is additive, the queries that see no key. They weigh all keys alike."""

    def compute(self) -> Tensor:
        return _dense(self.visibility, self)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    **pattern: Any,
) -> Tensor | None:
    """A tensor equal to Transformers' `sdpa_mask` if `dtype` is bool, and else to its `eager_mask`.
    It is `None` only if it would hide nothing, and the model allows that."""
    visibility = _visibility(q_length, kv_length, batch_size=batch_size, device=device, **pattern)
    if visibility is None:
        return None
    hides_nothing = visibility.q_offset is None and visibility.keep is None  # A step of decoding.
    if hides_nothing and dtype == torch.bool and pattern.get("allow_is_causal_skip", True):
        return None
    shape = batch_size, 1, q_length, kv_length
    placeholder = torch.zeros((), dtype=dtype, device=device).expand(shape)
    if type(placeholder) is not Tensor or torch.jit.is_tracing():  # `torch.export` fakes tensors.
        return _dense(visibility, placeholder)
    mask = LazyMask.like(placeholder)
    mask.visibility, mask.lengths = visibility, (q_length, kv_length)
    mask.uniform_rows = None if dtype == torch.bool else visibility.empty_rows(q_length)
    return mask


class MaskOptions(NamedTuple):
    """A mask and a position bias, as attention takes them."""

    q_offset: int | None
    """Not `None` for causal attention."""
    keep: Tensor | None
    bias: Tensor | None
    uniform_rows: Tensor | None
    """The queries that weigh all keys alike. Broadcasts to (batch, heads, queries)."""


def read_mask(mask: Tensor, queries: int, keys: int, bias: Tensor | None) -> MaskOptions:
    """What attention must do to follow the mask that a layer got, and its position bias.

    A query that sees no key gets zeros from a boolean mask. An additive mask hides keys with a
    finite number, and so that query weighs them all alike. "sdpa" makes any mask additive to add a
    bias to it.
    """
    if isinstance(mask, LazyMask):
        if mask.dense is None and mask.lengths == (queries, keys):
            rows = mask.uniform_rows if bias is None else mask.visibility.empty_rows(queries)
            return MaskOptions(*mask.visibility, bias, rows)
        mask = mask.materialize()
    if mask.dtype != torch.bool:
        return MaskOptions(None, None, mask if bias is None else bias + mask, None)
    rows = None if bias is None else Visibility(keep=mask).empty_rows(queries)
    return MaskOptions(None, mask, bias, rows)


def _visibility(
    queries: int,
    keys: int,
    *,
    mask_function: Callable[..., Any] = causal_mask_function,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **others: Any,
) -> Visibility | None:
    """Which keys each query sees, or `None` if the model needs no mask. Causality and padding take
    memory linear in the length."""
    others.update(kv_length=keys, kv_offset=kv_offset, allow_is_causal_skip=False)
    # A model allows that skip only if its pattern is causal, apart from a window of `local_size`.
    is_causal = mask_function is causal_mask_function or (
        allow_is_causal_skip and local_size is not None and kv_offset + keys < local_size
    )
    # A static cache counts in a tensor, so that all its steps can share one compiled graph.
    is_counted = isinstance(q_offset, Tensor)
    if not is_causal or (is_counted and (queries == 1 or _is_traced(q_offset))):
        keep = sdpa_mask(
            q_length=1 if mask_function is bidirectional_mask_function else queries,
            q_offset=q_offset,
            mask_function=mask_function,
            local_size=local_size,
            allow_is_bidirectional_skip=allow_is_bidirectional_skip,
            **others,
        )
        return None if keep is None else Visibility(keep=keep)

    offset = (int(q_offset) if is_counted else q_offset) - kv_offset
    unpadded = sdpa_mask(
        q_length=1,
        mask_function=bidirectional_mask_function,
        allow_is_bidirectional_skip=True,
        **others,
    )
    return Visibility(None if queries == 1 and offset >= keys - 1 else offset, unpadded)


def _is_traced(x: Tensor) -> bool:
    """Whether Python may not branch on the values of `x`."""
    return bool(is_tracing(x) or x.is_meta or torch._C._are_functorch_transforms_active())


def _dense(visibility: Visibility, like: Tensor) -> Tensor:
    """A boolean mask is true for a key that is seen. An additive one is 0 for it, and the dtype's
    lowest number for the others."""
    keep = torch.ones(like.shape, dtype=torch.bool, device=like.device)
    if visibility.q_offset is not None:
        keep = keep.tril_(visibility.q_offset)
    if visibility.keep is not None:
        keep = keep & visibility.keep
    if like.dtype == torch.bool:
        return keep
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    return torch.where(keep, zero, torch.finfo(like.dtype).min)
