"""The steps of a `PhotonicFlashAttention` call.

The virtual clock sees only tasks, so there every step is a task, down to adding a bias. On the wall
clock, PyTorch does the exact steps around attention itself.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from startile._functions.attention import attention
from startile._functions.matmul import matmul
from startile._io.arrays import as_kind_of, as_operand
from startile._io.pytorch import (
    is_traced,
)
from startile._ops.registered import RegisteredArrays
from startile.codelets.matmul import add_bias
from startile.runtime import Codelet, Runtime, UnsupportedError, Work
from startile.torch._operator import autocast


class Steps(NamedTuple):
    """Where the steps of one call run. A step that is tasks takes and gives tensors on the host."""

    runtime: Runtime
    projections_on: str = "cpu"
    attention_on: str | None = None
    tolerance: float | None = None

    @property
    def is_all_tasks(self) -> bool:
        return self.projections_on == "photonic" or self.runtime.trace.clock == "virtual"

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_all_tasks:
            return nn.functional.linear(x, weight, bias)
        operands = autocast(x, weight) if bias is None else autocast(x, weight, bias)
        tasks = partial(_linear_as_tasks, self.runtime, self.projections_on)
        return _straight_through(tasks, nn.functional.linear, *(x.cpu() for x in operands))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Tensor:
        return attention(
            q, k, v, mask=None if mask is None else mask.to(q.device), dropout=dropout,
            layout="blhd", on=self.attention_on, tolerance=self.tolerance, runtime=self.runtime,
        )  # fmt: skip

    def weigh(self, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
        wide = torch.promote_types(q.dtype, torch.float32)
        seen = torch.ones(1, 1, 1, 1, dtype=torch.bool) if mask is None else mask
        operands = q.to(wide), k.to(wide), seen.to(q.device).expand(len(q), -1, -1, -1)
        if not self.is_all_tasks:
            return _mean_weights(*operands)
        tasks = partial(_mean_weights_as_tasks, self.runtime)
        return _straight_through(tasks, _mean_weights, *operands)


def _straight_through(
    tasks: Callable[..., Tensor], exact: Callable[..., Tensor], *operands: Tensor
) -> Tensor:
    if is_traced(*operands):
        raise UnsupportedError(
            "PhotonicFlashAttention cannot be traced or transformed, or take a tensor subclass, in "
            "a call on a chip or the virtual clock: call it eagerly, or under torch.compile"
        )
    return _StraightThrough.apply(tasks, exact, *operands)


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """The value of `tasks(*operands)`, with the gradients of `exact(*operands)`."""

    @staticmethod
    def forward(
        ctx: Any, tasks: Callable[..., Tensor], exact: Callable[..., Tensor], *operands: Tensor
    ) -> Tensor:
        ctx.exact = exact
        ctx.save_for_backward(*operands)
        return tasks(*operands)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        wanted, keeps_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            # New views, since one operand may derive from another, as when a layer is used twice.
            operands = [x.view_as(x) for x in ctx.saved_tensors]
            learned, out = [*compress(operands, wanted)], ctx.exact(*operands)
        gradients = iter(torch.autograd.grad(out, learned, dout, create_graph=keeps_graph))
        return None, None, *(next(gradients) if wants else None for wants in wanted)


def _linear_as_tasks(
    runtime: Runtime, on: str, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    with RegisteredArrays(runtime) as registered:
        a = registered.handle("the input", as_operand("the input", x.flatten(0, 1)))
        b = registered.handle("a weight", as_operand("a weight", weight.T))
        out = matmul(a, b, on=on)
        if bias is not None:
            addend = registered.handle("bias", as_operand("bias", bias))
            runtime.submit(add_bias, out, addend, on=on)
        return as_kind_of(x, out.read().reshape(*x.shape[:2], len(weight)))


def _mean_weights(q: Tensor, k: Tensor, seen: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q / math.sqrt(q.shape[3]), k).to(q.dtype)
    # With -inf, a query that sees no key would get NaN.
    weights = scores.where(seen, torch.finfo(q.dtype).min).softmax(-1)
    return weights.where(seen, 0).mean(1)


def _mean_weights_as_tasks(runtime: Runtime, q: Tensor, k: Tensor, seen: Tensor) -> Tensor:
    out = q.new_empty(len(q), q.shape[1], k.shape[1])
    with RegisteredArrays(runtime) as registered:
        named = {"q": q, "k": k, "mask": seen, "the weights": out}
        handles = [registered.handle(name, as_operand(name, x)) for name, x in named.items()]
        for n in range(len(q)):
            runtime.submit(_weights, *(x[n : n + 1] for x in handles))
        handles[-1].wait()
    return out


def _weights_cost(shapes: Any, dtypes: Any, args: Any) -> Work:
    (_, queries, heads, size), (_, keys, _, _), *_ = shapes
    scores = heads * queries * keys
    return Work(2 * scores * size, 8 * scores * dtypes[0].itemsize)  # Written and read four times.


_weights = Codelet("mean_weights", ("r", "r", "r", "w"), cost=_weights_cost)


@_weights.implementation("cpu", name="torch")
def _(q: np.ndarray, k: np.ndarray, seen: np.ndarray, out: np.ndarray) -> None:
    out[...] = _mean_weights(*(torch.from_numpy(x.copy()) for x in (q, k, seen))).numpy()
