"""Attention that JAX can compile, map, shard and differentiate once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from startile._ops.call import Call
from startile._ops.sites import Site
from startile.codelets.forward import saved_columns
from startile.jax._host import Result, Shape, for_each, on_host, varying_alike
from startile.jax._origin import Origin
from startile.kernels.tile import state_dtype
from startile.runtime import Runtime


class Operands(NamedTuple):
    """Each has the batch as its first axis. q, k and v are (batch, length, heads, size)."""

    q: Any
    k: Any
    v: Any
    bias: Any
    mask: Any
    kv_lens: Any


class Saved(NamedTuple):
    """What the forward pass gives."""

    out: Any
    stats: Any
    """The softmax's statistics for each query and head. The first is the lse."""
    sites: Any
    """For each sequence, the number of the `Site` where it ran."""


# A call may be split among devices by batch and by head.
_OPERAND_SUBSCRIPTS = Operands(q="b.h.", k="b.h.", v="b.h.", bias="bh..", mask="bh..", kv_lens="b")
_SAVED_SUBSCRIPTS = Saved(out="b.h.", stats="b.h.", sites="b")


@dataclass(frozen=True, slots=True)
class Settings:
    """What is fixed when a call is traced."""

    scale: float | None
    causal: bool
    window: tuple[int, ...] | None
    origin: Origin

    def call(self, operands: Operands, runtime: Runtime) -> Call:
        q, k, v, bias, mask, kv_lens = operands
        return Call(
            q, k, v, bias=bias, mask=mask, kv_lens=kv_lens, scale=self.scale, causal=self.causal,
            window=self.window, q_offset="top_left", layout="blhd", runtime=runtime,
        )  # fmt: skip


def attention(settings: Settings, operands: Operands) -> Any:
    """The output and the lse. A query that sees no key has zeros, and -inf."""
    operands = varying_alike(operands)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return _attention(settings, operands)
    with jax.disable_jit(False):  # Outside `jit`, `shard_map` refuses `symbolic_zeros=True`.
        return _jitted_attention(settings, operands)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(settings: Settings, operands: Operands) -> tuple[jax.Array, jax.Array]:
    out, stats, _ = on_host(_Forward(settings, for_backward=False), operands)
    return out, stats[..., 0]


def _forward_rule(settings: Settings, primals: Operands) -> tuple[Any, Any]:
    operands = Operands(*(None if x is None else x.value for x in primals))
    saved = on_host(_Forward(settings, for_backward=True), operands)
    # The structure of the residuals is static, so it can tell whether the bias is a constant.
    learned = () if primals.bias is not None and primals.bias.perturbed else None
    return (saved.out, saved.stats[..., 0]), (operands, saved, learned)


def _backward_rule(settings: Settings, residuals: Any, cotangents: Any) -> tuple[Operands]:
    operands, saved, learned = residuals
    dout, dlse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    return (on_host(_Backward(settings, learned is not None), operands, saved, dout, dlse),)


_attention.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
_jitted_attention = jax.jit(_attention, static_argnums=0)


@dataclass(frozen=True, slots=True)
class _Forward:
    name: ClassVar[str] = "attention"
    settings: Settings
    for_backward: bool

    def results(self, operands: Operands) -> Saved:
        q, size = operands.q, operands.v.shape[-1]
        columns = saved_columns(q.dtype.itemsize, size) if self.for_backward else 1
        return Saved(
            Result((*q.shape[:-1], size), q.dtype, q),
            Result((*q.shape[:-1], columns), state_dtype(q.dtype), q),
            Result(q.shape[:1], np.int32, q),
        )

    def subscripts(self, _: Operands) -> Any:
        return (_OPERAND_SUBSCRIPTS,)

    def run(self, mapped: Shape, operands: Operands) -> Any:
        def work(site: Site) -> Any:
            return _over_mapped_axes(mapped, partial(self._run_batch, site), operands)

        return self.settings.origin.run(work)

    def _run_batch(self, site: Site, operands: Operands) -> Saved:
        call = self.settings.call(operands, site.runtime)
        out, stats = call.forward(for_backward=self.for_backward)
        return Saved(out, stats, np.full(len(out), site.number(), np.int32))


@dataclass(frozen=True, slots=True)
class _Backward:
    """Gives the gradients of the operands. A `dout` or `dlse` of None stands for zeros."""

    name: ClassVar[str] = "attention"
    settings: Settings
    bias_gradient: bool

    def results(self, operands: Operands, *_: Any) -> Any:
        bias = operands.bias if self.bias_gradient else None
        return jax.tree.map(Result.like, Operands(*operands[:3], bias, None, None))

    def subscripts(self, *_: Any) -> Any:
        return _OPERAND_SUBSCRIPTS, _SAVED_SUBSCRIPTS, "b.h.", "b.h"

    def run(self, mapped: Shape, operands: Operands, saved: Saved, *cotangents: Any) -> Any:
        def work(site: Site) -> Any:
            run_batch = partial(self._run_batch, site)
            return _over_mapped_axes(mapped, run_batch, operands, saved, *cotangents)

        return self.settings.origin.run(work, saved.sites)

    def _run_batch(
        self, site: Site, operands: Operands, saved: Saved, dout: Any, dlse: Any
    ) -> Operands:
        call = self.settings.call(operands, site.runtime)
        stats = np.ascontiguousarray(saved.stats)  # `vmap` may have broadcast it.
        dout = np.zeros_like(saved.out) if dout is None else dout
        g = call.backward(saved.out, stats, dout, dlse, bias_gradient=self.bias_gradient)
        return Operands(g.dq, g.dk, g.dv, g.dbias, None, None)


def _over_mapped_axes(
    mapped: Shape, run_batch: Callable[..., Any], operands: Operands, *rest: Any
) -> Any:
    """Make one call for each mapped index, or a single call if the mapped axes can be its batch.
    Only a batch of one allows that with no copy of what the mapped calls share."""
    if not mapped or operands.q.shape[len(mapped)] != 1:
        return for_each(mapped, run_batch, operands, *rest)

    def fold(x: np.ndarray) -> np.ndarray:
        return x.reshape(math.prod(mapped), *x.shape[len(mapped) + 1 :])

    results = run_batch(*jax.tree.map(fold, (operands, *rest)))
    return jax.tree.map(lambda x: x.reshape(*mapped, 1, *x.shape[1:]), results)
