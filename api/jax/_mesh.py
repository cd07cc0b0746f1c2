"""A pass through a mesh that JAX can compile, map, shard and differentiate once."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from startile import photonic
from startile._ops.mesh import Mesh, arrays, check_setting
from startile.jax._host import Result, Shape, for_each, on_host, row_subscripts, varying_alike


def propagate(mesh: Mesh, fields: ArrayLike) -> jax.Array:
    """`startile.photonic.propagate`, under `jit`, `grad`, `vmap` and `shard_map`.

    The result is complex64, or complex128 if JAX has 64 bits enabled. A traced setting has no value
    until it runs, so one that is out of range is then reported in an error of JAX's.
    """
    with jax.ensure_compile_time_eval():
        mesh, light = arrays(mesh, fields, jnp.asarray)
    for name, values in mesh._asdict().items():
        if not isinstance(values, jax.core.Tracer):
            check_setting(name, np.asarray(values))
    mesh = Mesh(*(x.astype(float) for x in mesh))
    return _propagate(*varying_alike((mesh, light.astype(complex))))


@jax.custom_vjp  # type: ignore[untyped-decorator]
def _propagate(mesh: Mesh, fields: jax.Array) -> jax.Array:
    return on_host(_Forward(), mesh, fields)


_propagate.defvjp(
    lambda *primals: (_propagate(*primals), primals),
    lambda primals, dout: on_host(_Backward(), *primals, dout),
)


@dataclass(frozen=True, slots=True)
class _Forward:
    """Gives the fields that leave the mesh."""

    name: ClassVar[str] = "mesh"

    def results(self, mesh: Mesh, fields: Any) -> Result:
        return Result.like(fields)

    def subscripts(self, mesh: Mesh, fields: Any) -> Any:
        return _subscripts(mesh, fields)

    def run(self, mapped: Shape, mesh: Mesh, fields: np.ndarray) -> Any:
        return for_each(mapped, photonic.propagate, mesh, fields).astype(fields.dtype)


@dataclass(frozen=True, slots=True)
class _Backward:
    """Gives the gradients of the settings and of the fields. It runs the forward pass again,
    since the result that JAX holds may have been rounded to complex64."""

    name: ClassVar[str] = "mesh"

    def results(self, mesh: Mesh, fields: Any, dout: Any) -> Any:
        return jax.tree.map(Result.like, (mesh, fields))

    def subscripts(self, mesh: Mesh, fields: Any, dout: Any) -> Any:
        return _subscripts(mesh, fields, dout)

    def run(self, mapped: Shape, *arguments: Any) -> Any:
        return for_each(mapped, _gradients, *arguments)


def _subscripts(mesh: Mesh, *fields: Any) -> Any:
    """Each row of the fields passes through the whole mesh on its own."""
    return Mesh(*("." * x.ndim for x in mesh)), *(row_subscripts(x, whole=1) for x in fields)


def _gradients(mesh: Mesh, fields: np.ndarray, dout: np.ndarray) -> tuple[Mesh, np.ndarray]:
    # JAX's complex gradients are the conjugates of ours.
    dmesh, dfields = photonic.propagate_vjp(mesh, fields)[1](dout.conj())
    dmesh = Mesh(*(np.asarray(d, mesh.theta.dtype) for d in dmesh))
    return dmesh, dfields.conj().astype(fields.dtype)
