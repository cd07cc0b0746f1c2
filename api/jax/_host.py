"""A JAX primitive that calls Python on NumPy arrays, under `jit`, `vmap` and `shard_map`.

`jax.pure_callback` does not serve on the CPU. It copies its arguments into JAX arrays on XLA's
thread pool, and the callback, which runs on that same pool, deadlocks when it waits for them with
no thread free. It also marks its results as equal on all shards, so gradients are not summed.

Here the Python code works on XLA's own buffers, through XLA's foreign function interface. It must
not call JAX, and must be finished with the buffers when it returns or raises.
"""

import dataclasses
import logging
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from startile.jax._partition import lower_partitioned
from startile.runtime import ArgumentTypeError, UnsupportedError

_log = logging.getLogger("startile.jax")

Shape = tuple[int, ...]
Tree = TypeVar("Tree")


@dataclass(frozen=True, slots=True)
class Result:
    """Describes one array that a host function returns."""

    shape: Shape
    dtype: Any
    model: Any
    """An argument. The result has its subscripts, and is sharded like it on the axes where their
    lengths agree."""

    @classmethod
    def like(cls, argument: Any) -> "Result":
        return cls(argument.shape, argument.dtype, argument)


class HostFunction(Protocol):
    """A hashable function of pytrees of arrays. Equal ones share a compilation."""

    name: ClassVar[str]
    """What error messages call it."""

    @property
    def results(self) -> Callable[..., Any]:
        """Takes the types of the arguments, and gives a pytree of `Result`s."""

    @property
    def subscripts(self) -> Callable[..., Any]:
        """Takes the types of the arguments, and gives a tuple like them with a string for each.
        The strings say how the call may be split among devices, as `_partition` describes."""

    @property
    def run(self) -> Callable[..., Any]:
        """Takes the shape of the axes that `vmap` added, and then the arguments. Every argument
        starts with those axes, and so must every result."""


def on_host(function: HostFunction, *arguments: Any) -> Any:
    """The results of `function`, as JAX arrays. They cannot be differentiated."""
    leaves, tree = jax.tree.flatten(arguments)
    results = _primitive.bind(*leaves, call=_Call(function, tree))
    return jax.tree.structure(function.results(*arguments)).unflatten(results)


def varying_alike(arrays: Tree) -> Tree:
    """Cast the arguments of a `custom_vjp` function so that they vary over the same mesh axes.

    The gradient of an argument that is shared by several shards is the sum of theirs. JAX makes
    that sum when it transposes these casts.
    """
    types = [jax.typeof(x).manual_axis_type for x in jax.tree.leaves(arrays)]
    axes = {axis for t in types for axis in t.varying | t.reduced | t.unreduced}

    def cast(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        if sharding.spec.reduced or sharding.spec.unreduced:
            x = jax.reshard(x, sharding.update(spec=PartitionSpec(*_spec(jax.typeof(x)))))
        for axis in sorted(axes - jax.typeof(x).manual_axis_type.varying, key=str):
            x = jax.lax.pcast(x, axis, to="varying")
        return x

    cast_arrays: Tree = jax.tree.map(cast, arrays)
    return cast_arrays


def row_subscripts(x: Any, whole: int = 0) -> str:
    """Subscripts for an array that may be split on any axis but the last `whole`."""
    return string.ascii_lowercase[: len(x.shape) - whole] + "." * whole


def for_each(mapped: Shape, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` at each index of the mapped axes, and stack its results."""
    if not mapped:
        return function(*arguments)
    leaves, tree = jax.tree.flatten(arguments)
    results = [function(*tree.unflatten(x[(*i, ...)] for x in leaves)) for i in np.ndindex(mapped)]
    return jax.tree.map(lambda *x: np.stack(x).reshape(mapped + x[0].shape), *results)


@dataclass(frozen=True, slots=True)
class _Subscripted:
    """The type of an argument, with the subscripts of its axes."""

    shape: Shape
    dtype: Any
    subscripts: str


@dataclass(frozen=True, slots=True)
class _Call:
    """A host function on a flat list of arrays, which is what a primitive takes."""

    function: HostFunction
    tree: Any
    mapped_axes: int = 0
    """How many leading axes `vmap` has added. They have length 1 in an array that it shares."""

    def mapped(self, arrays: Sequence[Any]) -> Shape:
        return np.broadcast_shapes(*(x.shape[: self.mapped_axes] for x in arrays))

    def types(self, arguments: Sequence[Any]) -> list[Any]:
        """The abstract values of the results, from those of the arguments."""
        n, mapped = self.mapped_axes, self.mapped(arguments)
        meshes = jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in arguments)
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        varying = frozenset().union(*(x.manual_axis_type.varying for x in arguments))
        mapped_spec = [next(filter(None, (_spec(x)[i] for x in arguments)), None) for i in range(n)]

        def unmapped(x: Any) -> Any:
            spec = PartitionSpec(*_spec(x)[n:])
            return x.update(shape=x.shape[n:], sharding=x.sharding.update(spec=spec))

        def type_of(result: Result) -> Any:
            model = result.model
            axes = zip(_spec(model), model.shape, result.shape, strict=False)
            spec = [names if theirs == own else None for names, theirs, own in axes]
            return jax.core.ShapedArray(
                mapped + result.shape, np.dtype(result.dtype),
                sharding=NamedSharding(mesh, PartitionSpec(*mapped_spec, *spec)),
                manual_axis_type=model.manual_axis_type.update(varying=varying),
            )  # fmt: skip

        results = self.function.results(*self.tree.unflatten(map(unmapped, arguments)))
        return [*map(type_of, jax.tree.leaves(results))]

    def subscripts(self, arguments: Sequence[Any]) -> list[str]:
        """The subscripts of each argument, then of each result. Mapped axes have capitals."""
        n = self.mapped_axes
        types = self.tree.unflatten(jax.ShapeDtypeStruct(x.shape[n:], x.dtype) for x in arguments)
        subscripted = jax.tree.map(
            lambda x, letters: None if x is None else _Subscripted(x.shape, x.dtype, letters),
            types, self.function.subscripts(*types), is_leaf=lambda x: x is None,
        )  # fmt: skip
        results = jax.tree.leaves(self.function.results(*subscripted))
        unmapped = [x.subscripts for x in jax.tree.leaves(subscripted)]
        unmapped += [x.model.subscripts[: len(x.shape)] for x in results]
        return [string.ascii_uppercase[:n] + letters for letters in unmapped]

    def run(self, *buffers: Any) -> list[np.ndarray]:
        arrays, n = [*map(np.asarray, buffers)], self.mapped_axes
        mapped = self.mapped(arrays) if n else ()
        if mapped:
            arrays = [np.broadcast_to(x, mapped + x.shape[n:]) for x in arrays]
        return [*jax.tree.leaves(self.function.run(mapped, *self.tree.unflatten(arrays)))]

    def fill(self, results: Sequence[Any], *buffers: Any) -> None:
        for result, value in zip(results, self.run(*buffers), strict=True):
            np.asarray(result)[...] = value


def _spec(aval: Any) -> tuple[Any, ...]:
    """For each axis of an array, the explicit mesh axes that it is sharded over."""
    return tuple(aval.sharding.spec.partitions)


def _run_eagerly(*arrays: Any, call: _Call) -> Any:
    if all(jax.typeof(x).sharding.mesh.empty for x in arrays):
        device = next((x.sharding for x in arrays if getattr(x, "committed", False)), None)
        return [jax.numpy.asarray(x, device=device) for x in call.run(*arrays)]
    with jax.disable_jit(False):  # Only a compiled call gives its results their shardings.
        return jax.block_until_ready(_run_compiled(*arrays, call=call))


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, call: _Call) -> tuple[Any, Any]:
    moved = [
        jax.lax.expand_dims(x, [0]) if axis is None else jax.numpy.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    call = dataclasses.replace(call, mapped_axes=call.mapped_axes + 1)
    if 0 in call.mapped(moved):
        types = call.types([*map(jax.typeof, moved)])
        return [*map(ad.zeros_like_aval, types)], [0] * len(types)
    results = _primitive.bind(*moved, call=call)
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, call: _Call) -> None:
    raise UnsupportedError(
        f"Startile's {call.function.name} has no second derivative: "
        "its gradients cannot be differentiated"
    )


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    is_for_cpu = set(context.module_context.platforms) == {"cpu"}
    lower = _lower_for_cpu if is_for_cpu else _lower_for_accelerator
    results = zip(lower(context, *operands, call=call), context.avals_out, strict=True)
    return [lower_with_sharding_in_types(context, *result) for result in results]


def _lower_for_cpu(context: Any, *operands: Any, call: _Call) -> Any:
    module = context.module_context
    is_manual = isinstance(module.axis_context, mlir.SPMDAxisContext)  # Inside `shard_map`.
    is_partitioned = not is_manual and module.axis_context.num_devices > 1

    def fill(_: Any, results: Any, *buffers: Any) -> None:
        try:
            call.fill(results, *buffers)
        except Exception:
            # If other shards wait for this one, XLA ends the process and never reports the error.
            if is_manual or is_partitioned:
                _log.exception("Startile's %s failed on a shard", call.function.name)
            raise

    if not is_partitioned:
        return _emit(context, buffer_callback(fill, context.avals_out), operands)

    # The shards' function is lowered later, in a module whose callbacks JAX drops. So do the two
    # steps of `buffer_callback` apart: register `fill` now, and call it there by its index.
    count, index = len(operands), np.uint64(len(module.host_callbacks))
    module.add_host_callback(lambda _, *buffers: fill(_, buffers[count:], *buffers[:count]))

    def call_fill(*arrays: Any) -> Any:
        types = _plain(call.types([*map(jax.typeof, arrays)]))
        return [*jax.ffi.ffi_call("xla_buffer_python_cpu_callback", types)(*arrays, index=index)]

    return lower_partitioned(context, call_fill, call.subscripts(context.avals_in), operands)


def _lower_for_accelerator(context: Any, *operands: Any, call: _Call) -> Any:
    """A GPU's or TPU's buffers must be copied to the host, and `pure_callback` does just that."""
    return _emit(context, partial(jax.pure_callback, call.run, _plain(context.avals_out)), operands)


def _plain(types: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]


def _emit(context: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


_primitive = Primitive("startile")
_primitive.multiple_results = True
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(lambda *arguments, call: call.types(arguments))
_run_compiled = jax.jit(_primitive.bind, static_argnames="call")
batching.primitive_batchers[_primitive] = _map
ad.primitive_jvps[_primitive] = _refuse_derivative
mlir.register_lowering(_primitive, _lower, cacheable=False)


def as_array(name: str, x: Any) -> jax.Array:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} must be an array: {error}") from None


def stand_in(x: jax.Array) -> np.ndarray:
    """A NumPy array of this shape and dtype that takes no memory, for checking a traced call."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)
