"""Attention as host callbacks that JAX can compile, map and differentiate once.

XLA runs a callback on any thread, perhaps after the jitted function has returned, and keeps it for
later calls. So a callback holds no runtime: it looks for one each time it runs.
"""

import math
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from startile._call import Call
from startile._sites import Site
from startile.codelets.forward import saved_columns
from startile.runtime import StartileError, UnsupportedError, block_of, get_runtime


class Operands(NamedTuple):
    """Each has the batch as its first axis. q, k and v are (batch, length, heads, size)."""

    q: Any
    k: Any
    v: Any
    bias: Any
    mask: Any
    kv_lens: Any


@dataclass(frozen=True, slots=True)
class Settings:
    """What is fixed when a call is traced."""

    scale: float | None
    causal: bool
    window: tuple[int, ...] | None
    label: str | None
    thread: int
    """The one that traced the call."""

    def call(self, operands: Operands, site: Site) -> Call:
        q, k, v, bias, mask, kv_lens = operands
        return Call(
            q, k, v, bias=bias, mask=mask, kv_lens=kv_lens, scale=self.scale, causal=self.causal,
            window=self.window, q_offset="top_left", layout="blhd", runtime=site.runtime,
        )  # fmt: skip

    def site(self) -> Site:
        here = threading.get_ident()
        block = None if here == self.thread else block_of(here) or block_of(self.thread)
        return Site(block or get_runtime(), self.label)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attention(settings: Settings, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """The output, and the lse, which has no gradient."""
    out, stats, _ = _on_host(_Forward(settings, for_backward=False), operands)
    return out, stats[..., 0]


def _forward_rule(settings: Settings, primals: Operands) -> tuple[Any, Any]:
    operands = Operands(*(None if x is None else x.value for x in primals))
    out, stats, sites = _on_host(_Forward(settings, for_backward=True), operands)
    # The structure of the residuals is static, so it can tell whether the bias is a constant.
    learned = () if primals.bias is not None and primals.bias.perturbed else None
    return (out, stats[..., 0]), (operands, out, stats, sites, learned)


def _backward_rule(settings: Settings, residuals: Any, cotangents: Any) -> tuple[Operands | None]:
    *saved, learned = residuals
    dout, _ = cotangents
    if isinstance(dout, jax.custom_derivatives.SymbolicZero):
        return (None,)
    dq, dk, dv, dbias = _on_host(_Backward(settings, learned is not None), *saved, dout)
    return (Operands(dq, dk, dv, dbias, mask=None, kv_lens=None),)


attention.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@dataclass(frozen=True, slots=True)
class _Forward:
    """Gives the output, the softmax's statistics, and for each sequence the number of the site."""

    settings: Settings
    for_backward: bool

    def like(self, operands: Operands) -> tuple[Any, ...]:
        q, size = operands.q, operands.v.shape[-1]
        columns = saved_columns(q.dtype.itemsize, size) if self.for_backward else 1
        return (
            jax.ShapeDtypeStruct((*q.shape[:-1], size), q.dtype),
            jax.ShapeDtypeStruct((*q.shape[:-1], columns), np.promote_types(q.dtype, np.float32)),
            jax.ShapeDtypeStruct(q.shape[:1], np.int32),
        )

    def site(self, operands: Operands) -> Site:
        return self.settings.site()

    def run(self, site: Site, operands: Operands) -> tuple[Any, ...]:
        out, stats = self.settings.call(operands, site).forward(for_backward=self.for_backward)
        return out, stats, np.full(len(operands.q), site.number(), np.int32)


@dataclass(frozen=True, slots=True)
class _Backward:
    """Gives the gradients of q, k, v and the bias."""

    settings: Settings
    bias_gradient: bool

    def like(self, operands: Operands, *_: Any) -> tuple[Any, ...]:
        inputs = (*operands[:3], operands.bias if self.bias_gradient else None)
        return tuple(x if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)

    def site(self, operands: Operands, out: Any, stats: Any, sites: Any, dout: Any) -> Site:
        forward = Site.find(int(sites[0])) if len(sites) else None
        return forward or self.settings.site()

    def run(
        self, site: Site, operands: Operands, out: Any, stats: Any, sites: Any, dout: Any
    ) -> tuple[Any, ...]:
        call = self.settings.call(operands, site)
        stats = np.ascontiguousarray(stats)  # `vmap` may have broadcast it.
        g = call.backward(out, stats, dout, bias_gradient=self.bias_gradient)
        return g.dq, g.dk, g.dv, g.dbias


_Pass = _Forward | _Backward


@dataclass(frozen=True, slots=True)
class _Callback:
    """A pass on arrays that `vmap` may have given leading axes, which it folds into the batch.

    Equal callbacks share one compilation.
    """

    step: _Pass

    def __call__(self, operands: Operands, *saved: Any) -> Any:
        arguments = jax.tree.map(np.asarray, (operands, *saved))
        mapped_axes = operands.q.ndim - 4
        if not mapped_axes:
            return self._run(*arguments)
        mapped = np.broadcast_shapes(*(x.shape[:mapped_axes] for x in jax.tree.leaves(arguments)))

        def fold(x: np.ndarray) -> np.ndarray:
            inner = x.shape[mapped_axes + 1 :]
            return np.broadcast_to(x, (*mapped, 1, *inner)).reshape(math.prod(mapped), *inner)

        results = self._run(*jax.tree.map(fold, arguments))
        return jax.tree.map(lambda x: x.reshape(*mapped, 1, *x.shape[1:]), results)

    def _run(self, *arguments: Any) -> tuple[Any, ...]:
        while True:
            site = self.step.site(*arguments)
            try:
                with site.labelling():
                    return self.step.run(site, *arguments)
            except StartileError:
                # A program may leave its block while a call that it never waited for is running.
                if not site.runtime.closed or site == self.step.site(*arguments):
                    raise


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_host(step: _Pass, operands: Operands, *saved: Any) -> Any:
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((operands, saved))):
        return jax.tree.map(jax.numpy.asarray, _Callback(step)(operands, *saved))
    # Only a batch of one folds with no copy of what the mapped calls share.
    method = "expand_dims" if operands.q.shape[0] == 1 else "sequential"
    like = step.like(operands, *saved)
    return jax.pure_callback(_Callback(step), like, operands, *saved, vmap_method=method)


@_on_host.defjvp  # type: ignore[untyped-decorator]
def _(*_: Any) -> None:
    raise UnsupportedError(
        "Startile's attention has no second derivative: its gradients cannot be differentiated"
    )
