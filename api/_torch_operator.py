"""Attention as a PyTorch operator, `torch.ops.startile.attention`, with its gradients.

The operator is a pure function of its arguments: dropout's seed is drawn outside it, and it finds
its runtime when it runs, not when it is compiled. A call that nothing records goes around it.
"""

import threading
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from startile._arrays import as_kind_of
from startile._call import Call
from startile._precedent import forward
from startile._sites import Site
from startile._torch_arguments import DIFFERENTIABLE, SCHEMA, TENSORS, Arguments
from startile.codelets.forward import saved_columns
from startile.codelets.options import flag
from startile.runtime import (
    ArgumentTypeError,
    Runtime,
    StateError,
    UnsupportedError,
    block_of,
    get_runtime,
    label_of,
)

_NUMBERS = (float, int, np.floating, np.integer)
_CONSTANTS = (type(None), bool, float, str)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def differentiable_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    out: Any = None,
    label: str | None = None,
    **options: Any,
) -> Any:
    """`startile.attention` on tensors, with gradients for `q`, `k`, `v`, `bias` and `sinks`.

    `label` names its tasks. Unlike a `Runtime.label` block, it can be compiled.
    """
    wants_lse = return_lse is not False and flag("return_lse", return_lse)
    _check_differentiable(q, out, options.get("alibi"))
    dropout = options.get("dropout")
    if isinstance(dropout, _NUMBERS) and dropout != 0 and options.get("seed") is None:
        options["seed"] = torch.randint(2**63 - 1, (), device="cpu")

    is_compiling = torch.compiler.is_compiling()
    if options.get("runtime") is None and not is_compiling:
        options["runtime"] = _runtime_behind_backward()

    is_traced, for_backward = is_compiling or _is_traced(), False
    for x in (q, k, v, *options.values()):
        if type(x) not in _CONSTANTS and isinstance(x, Tensor):  # The second is slow to say no.
            if x.is_meta and not q.is_meta:  # The operator would compute nothing.
                raise ArgumentTypeError(
                    f"q is on {q.device}, and another tensor on the meta device"
                )
            may_lack_values = x.is_meta or type(x) not in _PLAIN_TENSORS
            is_traced = is_traced or may_lack_values
            for_backward = for_backward or (x.requires_grad and torch.is_grad_enabled())
    if for_backward and not is_traced:
        Call(q, k, v, **options)  # The operator's own checks would not name the option.
    if for_backward or is_traced:
        arguments = Arguments.pack(q, k, v, label=label, for_backward=for_backward, **options)
        result, stats, _ = _apply(_Attention, *arguments)
        return (result, stats[..., 0].contiguous()) if wants_lse else result

    result, stats = forward(q, k, v, options, label)
    result = as_kind_of(q, result)
    return (result, as_kind_of(q, stats)[..., 0]) if wants_lse else result


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors in the dtype that `torch.autocast` gives to PyTorch's own attention."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return [
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    ]


def _runtime_behind_backward() -> Runtime | None:
    """Checkpointing runs a forward pass inside `backward()`, and for CUDA tensors on one of
    PyTorch's threads. That gets the caller's context, in releases that keep it."""
    if not torch._C._is_key_in_tls("context") or block_of(threading.get_ident()):
        return None
    context = torch._C._get_obj_in_tls("context")
    return context.copy().run(get_runtime) if isinstance(context, Context) else None


def _check_differentiable(q: Any, out: Any, alibi: Any) -> None:
    if not isinstance(q, Tensor):
        raise ArgumentTypeError(
            f"q must be a tensor for the result to carry gradients, not {type(q).__name__}"
        )
    if out is not None:
        raise UnsupportedError(
            "out cannot receive a result that has gradients or is compiled: leave it out"
        )
    if isinstance(alibi, Tensor) and alibi.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("alibi has no gradient: detach it, or learn the slopes in a bias")


def _is_traced() -> bool:
    """Whether something other than the compiler must see the call as an operator."""
    return torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0 or _is_transformed()


def _is_transformed() -> bool:
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _apply(function: Any, *arguments: Any) -> Any:
    """`torch.func` cannot use an operator's own autograd formula, only that of a `Function`."""
    if not torch.compiler.is_compiling() and _is_transformed():
        return function.apply(*arguments)
    return function.forward(*arguments)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """The arguments give the output, the softmax's statistics, and the number of the site."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.startile.attention.default(*arguments)

    @staticmethod
    def run(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
        arguments = Arguments(*flat)
        if arguments.runtime is None:
            runtime = _runtime_behind_backward() or get_runtime()
        else:
            runtime = _site(arguments.runtime).runtime
        site = Site(runtime, arguments.label or label_of(runtime))
        call = Call(*arguments[:3], runtime=runtime, **arguments.options())
        with site.labelling():
            out, stats = call.forward(for_backward=arguments.for_backward)
        number = torch.tensor(site.number(), device="cpu")
        return as_kind_of(arguments.q, out), as_kind_of(arguments.q, stats), number

    @staticmethod
    def fake(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
        arguments = Arguments(*flat)
        q, rows = arguments.q, arguments.q.shape[:-1]
        state_dtype = torch.promote_types(q.dtype, torch.float32)
        size = arguments.v.shape[-1]
        columns = saved_columns(q.dtype.itemsize, size) if arguments.for_backward else 1
        return (
            q.new_empty((*rows, size)),
            q.new_empty((*rows, columns), dtype=state_dtype),
            q.new_empty((), dtype=torch.int64, device="meta" if q.is_meta else "cpu"),
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:TENSORS])
        ctx.constants = inputs[TENSORS:]
        ctx.mark_non_differentiable(*output[1:])
        if (number := Arguments(*inputs).runtime) is not None:
            ctx.site = Site.find(number)  # The caller may keep no other reference to its runtime.

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        saved = ctx.saved_tensors
        gradients = _apply(_Gradients, wanted[3], dout, *saved, *ctx.constants)
        return tuple(gradients[i] if wants else None for i, wants in enumerate(wanted))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise UnsupportedError("Startile's attention has no forward-mode derivative: use backward")


class _Gradients(torch.autograd.Function):  # type: ignore[misc]
    """The gradients of q, k, v, bias and sinks. An empty tensor stands for an absent one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.startile.attention_backward.default(*arguments)

    @staticmethod
    def run(
        bias_gradient: bool, dout: Tensor, out: Any, stats: Any, number: Tensor, *flat: Any
    ) -> tuple[Tensor, ...]:
        arguments, site = Arguments(*flat), _site(int(number))
        call = Call(*arguments[:3], runtime=site.runtime, **arguments.options())
        with site.labelling():
            if not arguments.for_backward:
                out, stats = call.forward(for_backward=True)
            g = call.backward(out, stats, dout, bias_gradient=bias_gradient)
        return tuple(
            dout.new_empty(0) if gradient is None else as_kind_of(x, gradient).to(x.device)
            for x, gradient in zip(flat, (g.dq, g.dk, g.dv, g.dbias, g.dsinks), strict=False)
        )

    @staticmethod
    def fake(
        bias_gradient: bool, dout: Tensor, out: Tensor, stats: Tensor, number: Tensor, *flat: Any
    ) -> tuple[Tensor, ...]:
        q, k, v, bias, sinks = flat[:DIFFERENTIABLE]
        inputs = (q, k, v, bias if bias_gradient else None, sinks)
        return tuple(dout.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise UnsupportedError(
            "Startile's attention has no second derivative: its gradients cannot be differentiated"
        )

    jvp = backward


def _site(number: int) -> Site:
    site = Site.find(number)
    if site is None:
        raise StateError(
            "this attention's runtime is closed. A backward pass uses its forward's runtime: "
            "call backward() inside the same `with Runtime()` block"
        )
    return site


def _one_by_one(
    operator: Callable[..., Sequence[Tensor]], info: Any, axes: Sequence[Any], *arguments: Any
) -> tuple[tuple[Tensor, ...], int]:
    """The rule for `torch.vmap`: a call for each index of the mapped axis."""
    if not info.batch_size:
        raise UnsupportedError("Startile's attention cannot be mapped over an axis of length 0")
    pairs = list(zip(arguments, axes, strict=True))
    results = [
        operator(*(x.select(axis, i) if isinstance(axis, int) else x for x, axis in pairs))
        for i in range(info.batch_size)
    ]
    return tuple(map(torch.stack, zip(*results, strict=True))), 0


def _register(name: str, schema: str, function: Any) -> None:
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", function.run)
    torch.library.register_fake(name, function.fake)
    torch.library.register_autograd(name, function.backward, setup_context=function.setup_context)
    torch.library.register_vmap(name, partial(_one_by_one, function.forward))


_register("startile::attention", f"({SCHEMA}) -> (Tensor, Tensor, Tensor)", _Attention)
_register(
    "startile::attention_backward",
    f"(bool bias_gradient, Tensor dout, Tensor out, Tensor stats, Tensor site, {SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _Gradients,
)
