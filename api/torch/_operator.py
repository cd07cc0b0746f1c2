"""Attention as a PyTorch operator, `torch.ops.startile.attention`, with its gradients.

The operator is a pure function of its arguments: dropout's seed is drawn outside it, and it finds
its runtime when it runs, not when it is compiled. A call that nothing records does not use it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from startile._io.arrays import as_kind_of
from startile._io.pytorch import (
    is_traced,
    needs_autograd,
    runtime_behind_backward,
)
from startile._ops.call import Call
from startile._ops.sites import Site
from startile.codelets.forward import saved_columns
from startile.kernels.tile import LSE
from startile.runtime import ArgumentError, UnsupportedError
from startile.torch._arguments import DIFFERENTIABLE, SCHEMA, TENSORS, Arguments
from startile.torch._dropout import add_seed
from startile.torch._library import (
    check_tensor,
    define,
    derivative,
    fake_site,
    forward_site,
    no_derivative,
    site_numbered,
)

_NO_ALIBI_GRADIENT = "alibi has no gradient: detach it, or learn the slopes in a bias"


def attend_as_operator(
    q: Any, k: Any, v: Any, options: dict[str, Any], label: str | None, wants_lse: bool, out: Any
) -> Any:
    """`attend`, for a call that PyTorch traces or differentiates. Gradients reach `q`, `k`, `v`,
    `bias`, `sinks` and the tensors that `score_mod` captures."""
    result, stats = call_operator(q, k, v, options, label, out)
    return (result, stats[..., LSE].contiguous()) if wants_lse else result


def call_operator(
    q: Any,
    k: Any,
    v: Any,
    options: dict[str, Any],
    label: str | None = None,
    out: Any = None,
    wants_maxima: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output and the statistics of its rows, of which only the lse has a gradient."""
    given = (q, k, v, out, *options.values())
    for_backward = needs_autograd(*given)
    _check_arguments(q, out, options.get("alibi"), for_backward)
    add_seed(options)
    if options.get("runtime") is None and not torch.compiler.is_compiling():
        options["runtime"] = runtime_behind_backward()
    if not is_traced(*given):
        Call(q, k, v, **options)  # The operator's own checks would not name the option.
    # `jit.trace` checks that it gets the same program again under `no_grad`.
    saves = wants_maxima or (for_backward and not torch.jit.is_tracing())
    arguments = Arguments.pack(q, k, v, label=label, for_backward=saves, **options)
    result, stats, _ = torch.ops.startile.attention.default(*arguments)
    return result if out is None else _copy_into(out, result), stats


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors in the dtype that `torch.autocast` gives to PyTorch's own attention."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return [
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    ]


def _check_arguments(q: Any, out: Any, alibi: Any, for_backward: bool) -> None:
    check_tensor("q", q)
    if for_backward and out is not None:
        raise UnsupportedError("out cannot receive a result in a call with gradients: leave it out")
    if for_backward and needs_autograd(alibi):
        raise UnsupportedError(_NO_ALIBI_GRADIENT)


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    check_tensor("out", out)
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        found, wanted = (f"{x.dtype} {tuple(x.shape)}" for x in (out, result))
        raise ArgumentError(f"out is {found}, and the result is {wanted}")
    return out.copy_(result)


# `attention` gives the output, the softmax's statistics, and the number of the site.


def _run(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments = Arguments(*flat)
    site = forward_site(arguments.runtime, arguments.label)
    call = Call(*arguments[:3], runtime=site.runtime, **arguments.options())
    with site.labelling():
        out, stats = call.forward(for_backward=arguments.for_backward)
    number = torch.tensor(site.number(), device="cpu")
    return as_kind_of(arguments.q, out), as_kind_of(arguments.q, stats), number


def _fake(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments = Arguments(*flat)
    q, rows = arguments.q, arguments.q.shape[:-1]
    state_dtype = torch.promote_types(q.dtype, torch.float32)
    size = arguments.v.shape[-1]
    columns = saved_columns(q.dtype.itemsize, size) if arguments.for_backward else 1
    return (
        q.new_empty((*rows, size)),
        q.new_empty((*rows, columns), dtype=state_dtype),
        fake_site(flat[:3], flat[3:TENSORS]),
    )


def _save(ctx: Any, flat: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    arguments = Arguments(*flat)
    lists, captured = arguments.block_lists or (), arguments.captured or ()
    ctx.save_for_backward(*outputs, *arguments[:TENSORS], *lists, *captured)
    ctx.constants, ctx.lists = arguments[TENSORS:-2], len(lists)
    if arguments.runtime is not None:  # The caller may keep no other reference to its runtime.
        ctx.site = Site.find(arguments.runtime)


def _gradients(ctx: Any, *doutputs: Any) -> Sequence[Tensor | None]:
    (dout, dstats, _), tensors, needs = doutputs, ctx.saved_tensors, ctx.needs_input_grad
    saved, listed = tensors[: len(doutputs) + TENSORS], tensors[len(doutputs) + TENSORS :]
    lists, captured = [*listed[: ctx.lists]], [*listed[ctx.lists :]]
    wanted = Arguments(*needs[:TENSORS])
    if wanted.alibi:  # A traced program can be given slopes that its example's were not.
        raise UnsupportedError(_NO_ALIBI_GRADIENT)
    dout = torch.zeros_like(saved[0]) if dout is None else dout
    dlse = None if dstats is None else dstats[..., LSE]  # No other statistic is returned.
    first = len(needs) - 1 - len(captured)  # One input of `derivative`'s own follows them.
    learned = [n for n in range(len(captured)) if needs[first + n]]
    found = torch.ops.startile.attention_backward.default(
        wanted.bias, learned, dout, dlse, *saved, *ctx.constants, lists or None, captured or None
    )
    by_place, start = dict(enumerate(found[:DIFFERENTIABLE])), 0
    for n in learned:
        x, stop = captured[n], start + captured[n].numel()
        by_place[first + n], start = found[-1][start:stop].view(x.shape).to(x.device, x.dtype), stop
    return [*map(by_place.get, range(len(needs)))]


# `attention_backward` gives the gradients of q, k, v, bias and sinks, and then those of the
# `learned` among the captured tensors in one row, since batched gradients allow no list. An absent
# one is empty.


def _run_backward(
    bias_gradient: bool,
    learned: list[int],
    dout: Tensor,
    dlse: Any,
    out: Any,
    stats: Any,
    number: Tensor,
    *flat: Any,
) -> tuple[Tensor, ...]:
    arguments, site = Arguments(*flat), site_numbered(int(number))
    call = Call(*arguments[:3], runtime=site.runtime, **arguments.options())
    with site.labelling():
        if not arguments.for_backward:
            out, stats = call.forward(for_backward=True)
        found = call.backward(out, stats, dout, dlse, bias_gradient, learned)
    inputs, row = _differentiated(arguments, bias_gradient), _row_for(arguments, learned)
    if learned:
        torch.cat([as_kind_of(row, x).to(row.dtype) for x in found.dcaptured], out=row)
    return (
        *(
            dout.new_empty(0) if x is None else as_kind_of(x, gradient).to(x.device)
            for x, gradient in zip(inputs, found, strict=True)
        ),
        row,
    )


def _fake_backward(
    bias_gradient: bool,
    learned: list[int],
    dout: Tensor,
    dlse: Any,
    out: Any,
    stats: Any,
    number: Tensor,
    *flat: Any,
) -> tuple[Tensor, ...]:
    inputs = _differentiated(arguments := Arguments(*flat), bias_gradient)
    fakes = [dout.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs]
    return *fakes, _row_for(arguments, learned)


def _differentiated(arguments: Arguments, bias_gradient: bool) -> list[Any]:
    return [*arguments[:3], arguments.bias if bias_gradient else None, arguments.sinks]


def _row_for(arguments: Arguments, learned: list[int]) -> Tensor:
    """Room for the gradients of the learned tensors, in a dtype that holds each exactly."""
    tensors = [(arguments.captured or ())[n] for n in learned]
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors], torch.float32)
    return arguments.q.new_empty(sum([x.numel() for x in tensors]), dtype=dtype)


define(
    "attention",
    f"({SCHEMA}) -> (Tensor, Tensor, Tensor)",
    run=_run,
    fake=_fake,
    autograd=derivative(_save, _gradients),
)
define(
    "attention_backward",
    "(bool bias_gradient, int[] learned, Tensor dout, Tensor? dlse, Tensor out, Tensor stats, "
    f"Tensor site, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_run_backward,
    fake=_fake_backward,
    autograd=no_derivative,
)
