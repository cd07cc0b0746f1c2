"""`merge_attention` as a function that JAX can compile, map, shard and differentiate once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import ArrayLike

from startile._ops.merge import Merge
from startile._ops.sites import Site
from startile.jax._host import (
    Result,
    Shape,
    as_array,
    on_host,
    row_subscripts,
    stand_in,
    varying_alike,
)
from startile.jax._origin import Origin
from startile.kernels.tile import state_dtype

Pair = tuple[Any, Any]
"""An output and its lse, or their gradients."""


def merge_attention(parts: Sequence[tuple[ArrayLike, ArrayLike]]) -> tuple[jax.Array, jax.Array]:
    """The (out, lse) of some queries over all keys, from their (out, lse) over each part of them.

    The parts are as `dot_product_attention(..., return_residual=True)` returns them. The merged
    lse is float32, or float64 for float64 parts. Gradients reach every out and every lse.
    """
    arrays = jax.tree.map(lambda x: as_array("each out and lse in parts", x), parts)
    Merge(jax.tree.map(stand_in, arrays), None)
    out, lse = _merge(Origin.here(), varying_alike([(out, lse) for out, lse in arrays]))
    return out, lse


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _merge(origin: Origin, parts: list[Pair]) -> Any:
    return _forward_rule(origin, parts)[0]


def _forward_rule(origin: Origin, parts: list[Pair]) -> tuple[Pair, Any]:
    merged, sites = on_host(_Forward(origin), parts)
    return merged, (parts, sites)


def _backward_rule(origin: Origin, residuals: Any, dmerged: Pair) -> tuple[list[Pair]]:
    return (on_host(_Backward(origin), *residuals, dmerged),)


_merge.defvjp(_forward_rule, _backward_rule)


@dataclass(frozen=True, slots=True)
class _Forward:
    """Gives the merged pair, and the number of the `Site` where it ran."""

    name: ClassVar[str] = "merge_attention"
    origin: Origin

    def results(self, parts: list[Pair]) -> Any:
        out, lse = parts[0]
        merged = Result.like(out), Result(lse.shape, state_dtype(out.dtype), lse)
        return merged, Result((), np.int32, lse)

    def subscripts(self, parts: list[Pair]) -> Any:
        return ([*map(_subscripts, parts)],)

    def run(self, mapped: Shape, parts: list[Pair]) -> Any:
        def work(site: Site) -> Any:
            merged = Merge([*map(_as_rows, parts)], site.runtime).forward()
            return _shaped_like(merged, parts[0]), np.full(mapped, site.number(), np.int32)

        return self.origin.run(work)


@dataclass(frozen=True, slots=True)
class _Backward:
    """Gives the gradients of each part."""

    name: ClassVar[str] = "merge_attention"
    origin: Origin

    def results(self, parts: list[Pair], *_: Any) -> Any:
        return jax.tree.map(Result.like, parts)

    def subscripts(self, parts: list[Pair], _: Any, dmerged: Pair) -> Any:
        return [*map(_subscripts, parts)], "", _subscripts(dmerged)

    def run(self, mapped: Shape, parts: list[Pair], sites: np.ndarray, dmerged: Pair) -> Any:
        def work(site: Site) -> Any:
            dparts = Merge([*map(_as_rows, parts)], site.runtime).backward(*_as_rows(dmerged))
            return _shaped_like(dparts, parts)

        return self.origin.run(work, sites)


def _subscripts(pair: Pair) -> Pair:
    out, lse = pair
    return row_subscripts(out, whole=1), row_subscripts(lse)


def _as_rows(pair: Pair) -> Pair:
    """Rows merge independently, so all leading axes become one, however many `vmap` has added."""
    out, lse = pair
    return out.reshape(lse.size, out.shape[-1]), lse.reshape(lse.size)


def _shaped_like(arrays: Any, models: Any) -> Any:
    return jax.tree.map(lambda x, model: x.reshape(model.shape), arrays, models)
