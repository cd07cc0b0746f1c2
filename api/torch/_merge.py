"""`merge_attention` as the operator `torch.ops.startile.merge_attention`, with its gradients.

The operators take the parts as one list, in which each output is followed by its lse.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from startile._ops.merge import Merge
from startile._ops.sites import Site
from startile.runtime import Runtime
from startile.torch._arguments import as_tensor
from startile.torch._library import (
    check_tensor,
    define,
    derivative,
    fake_site,
    forward_site,
    no_derivative,
    number_of,
    site_numbered,
)


def differentiable_merge(
    parts: Sequence[Sequence[Any]], runtime: Runtime | None
) -> tuple[Tensor, Tensor]:
    """`startile.merge_attention` on tensors, with gradients for every output and lse."""
    check_tensor("the out of part 0", parts[0][0])
    flat = [x for out, lse in parts for x in (as_tensor("out", out), as_tensor("lse", lse))]
    out, lse, _ = torch.ops.startile.merge_attention.default(flat, number_of(runtime))
    return out, lse


def _paired(flat: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _run(parts: list[Tensor], runtime: int | None) -> tuple[Tensor, Tensor, Tensor]:
    site = forward_site(runtime)
    return *Merge(_paired(parts), site.runtime).forward(), torch.tensor(site.number(), device="cpu")


def _fake(parts: list[Tensor], runtime: int | None) -> tuple[Tensor, Tensor, Tensor]:
    first = parts[0]
    lse = first.new_empty(first.shape[:-1], dtype=torch.promote_types(first.dtype, torch.float32))
    return first.new_empty(first.shape), lse, fake_site(parts)


def _save(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    parts, runtime = arguments
    ctx.save_for_backward(outputs[-1], *parts)
    if runtime is not None:
        ctx.site = Site.find(runtime)  # The caller may keep no other reference to its runtime.


def _gradients(ctx: Any, *doutputs: Any) -> Sequence[Tensor]:
    (dout, dlse, _), (site, *parts) = doutputs, ctx.saved_tensors
    dout = torch.zeros_like(parts[0]) if dout is None else dout
    return tuple(torch.ops.startile.merge_attention_backward.default(parts, dout, dlse, site))


def _run_backward(parts: list[Tensor], dout: Tensor, dlse: Any, number: Tensor) -> list[Tensor]:
    site = site_numbered(int(number))
    with site.labelling():
        pairs = Merge(_paired(parts), site.runtime).backward(dout, dlse)
    gradients = [x for pair in pairs for x in pair]
    return [gradient.to(x.device) for x, gradient in zip(parts, gradients, strict=True)]


define(
    "merge_attention",
    "(Tensor[] parts, int? runtime) -> (Tensor, Tensor, Tensor)",
    run=_run,
    fake=_fake,
    autograd=derivative(_save, _gradients),
)
define(
    "merge_attention_backward",
    "(Tensor[] parts, Tensor dout, Tensor? dlse, Tensor site) -> Tensor[]",
    run=_run_backward,
    fake=lambda parts, *_: [x.new_empty(x.shape) for x in parts],
    autograd=no_derivative,
)
