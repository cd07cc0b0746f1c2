"""Calls that serve only for inference: they change a cache in place, and have no derivative.

Such a call runs as plain Python between compiled graphs, and tracers refuse it. It does run where
gradients are on, as it is easy to forget `no_grad`. Only a backward pass through it raises.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from startile._io.pytorch import is_being_compiled, is_traced, needs_autograd, profiled, uncompiled
from startile.runtime import UnsupportedError


class _NoDerivative(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, subject: str, results: list[Tensor], *inputs: Tensor) -> Any:
        ctx.subject = subject
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise UnsupportedError(f"{ctx.subject} has no backward pass: train without a cache")


def run_unobserved(
    function: Callable[..., Any], arguments: Sequence[Any], inputs: Sequence[Any]
) -> tuple[Any, bool]:
    """What `function(*arguments)` returns, and whether some of its `inputs` need gradients."""
    if is_being_compiled():
        found: tuple[Any, bool] = uncompiled(run_unobserved)(function, arguments, inputs)
        return found
    if is_traced(*inputs):
        raise UnsupportedError(
            "a call that uses a cache in place cannot be traced or transformed by PyTorch, or take "
            "a tensor subclass"
        )
    needs_gradients = needs_autograd(*inputs)
    with torch.no_grad(), profiled("cache"):
        return function(*arguments), needs_gradients


def without_derivative(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    inputs: Sequence[Any],
    subject: str,
    has_other_inputs: bool = False,
) -> Any:
    """`function(*arguments)`, whose tensors raise in a backward pass. `has_other_inputs` says that
    it also reads copies of tensors that required gradients."""
    if is_being_compiled():
        given = function, arguments, inputs, subject, has_other_inputs
        return uncompiled(without_derivative)(*given)
    result, needs_gradients = run_unobserved(function, arguments, inputs)
    results = [*result] if type(result) is tuple else [result]
    if not (needs_gradients or has_other_inputs) or not isinstance(results[0], Tensor):
        return result
    sources = [x for x in inputs if isinstance(x, Tensor)]
    joined = _NoDerivative.apply(subject, results, torch.empty(0, requires_grad=True), *sources)
    return joined if type(result) is tuple else joined[0]
