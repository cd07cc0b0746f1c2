"""Defining the operators in `torch.ops.startile`.

PyTorch cannot see what Startile's tasks read and write. As an operator, a call is one step that
autograd, the tracers and `torch.func` can each record or transform. A derivative that an operator
lacks always raises: it is never taken to be zero.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

from startile._io.pytorch import needs_autograd, runtime_behind_backward
from startile._ops.sites import Site
from startile.runtime import (
    ArgumentTypeError,
    Runtime,
    StateError,
    UnsupportedError,
    get_runtime,
    label_of,
)

_library = torch.library.Library("startile", "FRAGMENT")


def define(
    name: str,
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: Callable[..., Any],
    tags: Sequence[Any] = (),
) -> None:
    """Define the operator `torch.ops.startile.<name>`.

    `run` computes the outputs, and `fake` makes empty ones for tensors that have no values.
    `autograd` stands in for the operator wherever autograd is on, and calls `below_autograd`.
    """
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.startile, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, partial(autograd, operator), "Autograd")
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_vmap(operator, partial(_one_by_one, operator), lib=_library)


def check_tensor(name: str, x: Any) -> None:
    """Raise unless `x` is a tensor. It is the argument that decides what kind of array is
    returned."""
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(
            f"{name} must be a tensor for PyTorch to differentiate or trace the call, "
            f"not {type(x).__name__}"
        )


def below_autograd(operator: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def derivative(
    save: Callable[[Any, Sequence[Any], Sequence[Tensor]], None],
    gradients: Callable[..., Sequence[Tensor | None]],
) -> Callable[..., Any]:
    """An `autograd` for `define`. PyTorch's `register_autograd` would drop forward-mode tangents
    without a word, and does not work under `torch.func`.

    Args:
        save: takes a context, the arguments and the outputs, and keeps what `gradients` needs.
        gradients: takes that context and each output's gradient, which is None if the output was
            not used. Returns those of the first arguments, with a list counted as its items.
    """

    class Startile(torch.autograd.Function):  # type: ignore[misc]
        """Joins outputs that exist already to the graph."""

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
            arguments, outputs = inputs[-1]
            ctx.set_materialize_grads(False)
            save(ctx, arguments, outputs)
            return tuple(outputs)

        @staticmethod
        def backward(ctx: Any, *doutputs: Any) -> tuple[Tensor | None, ...]:
            found = gradients(ctx, *doutputs)
            return tuple(
                found[n] if wants else None for n, wants in enumerate(ctx.needs_input_grad)
            )

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> NoReturn:
            raise UnsupportedError(
                "Startile's attention has no forward-mode derivative: use backward"
            )

    # The dispatcher calls `autograd` once for each transform of `torch.func`. So `Function.apply`,
    # which would go through them all again, is passed over.
    apply = super(torch.autograd.Function, Startile).apply

    def autograd(operator: Any, *arguments: Any) -> Any:
        outputs = below_autograd(operator, *arguments)
        inputs = [item for x in arguments for item in (x if type(x) is list else (x,))]
        if forward_ad._current_level < 0 and not needs_autograd(*inputs):
            return outputs
        with enable_single_level_autograd_function():
            return type(outputs)(apply(*inputs, (arguments, outputs)))

    return autograd


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "Startile's attention has no second derivative: its gradients cannot be differentiated"
    )


no_derivative = derivative(lambda *_: None, _refuse_second_derivative)
"""The `autograd` of an operator that computes gradients."""


def _one_by_one(operator: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """The rule for `torch.vmap`: a call for each index of the mapped axis."""
    if not info.batch_size:
        raise UnsupportedError("Startile's attention cannot be mapped over an axis of length 0")

    def at(index: int, x: Any, axis: Any) -> Any:
        if isinstance(axis, list):
            return [at(index, *pair) for pair in zip(x, axis, strict=True)]
        return x if axis is None else x.select(axis, index)

    results = [operator(*at(n, arguments, [*axes])) for n in range(info.batch_size)]
    return tree_map(lambda *outputs: torch.stack(outputs), *results), 0


# An operator takes its runtime as the number of a `Site`, and returns the number of the site where
# it ran, for its backward pass.


def number_of(runtime: Any) -> int | None:
    """An operator's `runtime` argument."""
    if runtime is not None and not isinstance(runtime, Runtime):
        raise ArgumentTypeError(f"runtime must be a Runtime, not {runtime!r}")
    return None if runtime is None else _number(runtime, id(runtime))


def _number(runtime: Runtime, identity: int) -> int:
    """The number of a runtime's site. `identity` is unused, but makes `torch.compile` compile again
    for another runtime."""
    return Site(runtime).number()


# This is `torch.compiler.assume_constant_result`, without the second it takes to load the compiler.
_number._dynamo_marked_constant = True  # type: ignore[attr-defined]


def forward_site(number: int | None, label: str | None = None) -> Site:
    """Where an operator runs. None stands for the runtime, or the label, that is current."""
    if number is None:
        runtime = runtime_behind_backward() or get_runtime()
    else:
        runtime = site_numbered(number).runtime
    return Site(runtime, label or label_of(runtime))


def site_numbered(number: int) -> Site:
    site = Site.find(number)
    if site is None:
        raise StateError(
            "this attention's runtime is closed. A backward pass uses its forward's runtime: "
            "call backward() inside the same `with Runtime()` block"
        )
    return site


def fake_site(operands: Sequence[Tensor], options: Sequence[Tensor | None] = ()) -> Tensor:
    """A site's number with no value. If any tensor is on the meta device, PyTorch computes nothing,
    so all the `operands` must then be there."""
    is_meta = any(x is not None and x.is_meta for x in (*operands, *options))
    if is_meta and not all(x.is_meta for x in operands):
        raise ArgumentTypeError(
            "only some inputs are on the meta device, and those have no values: put them all "
            "there, on the CPU or on a GPU"
        )
    return operands[0].new_empty((), dtype=torch.int64, device="meta" if is_meta else "cpu")
