"""Split a call among devices as its arguments are sharded, outside `shard_map`.

On automatic mesh axes the shardings are known only when XLA compiles the program. So the call is
a `custom_partitioning`, and XLA asks for the function that each device is to run.

An array's subscripts give a letter for each axis, as in `einsum`. Axes with the same letter are
split together, and those marked "." are never split. An array that lacks a letter, or has length 1
there, is shared by the shards. A shared floating result is a gradient, so it is summed over them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Splits = dict[str, tuple[str, ...]]
"""For each letter, the mesh axes that it is split over."""


def lower_partitioned(
    context: Any, function: Callable[..., Any], subscripts: Sequence[str], operands: Sequence[Any]
) -> Any:
    """Lower a call of `function`, which takes whole arrays or shards, and returns a list.
    `subscripts` has a string for each argument, and then for each result."""
    count = len(operands)
    subscripts = [
        "".join("." if length == 1 else c for c, length in zip(letters, x.shape, strict=True))
        for letters, x in zip(subscripts, (*context.avals_in, *context.avals_out), strict=True)
    ]
    # JAX tells a lowering only the number of devices. Any will do, since XLA goes by position.
    axis_context = context.module_context.axis_context
    devices = tuple(jax.devices("cpu")[: axis_context.num_devices])

    def partition(_mesh: Any, arguments: Any, _results: Any) -> Any:
        mesh = max(_meshes(devices), key=lambda mesh: _count_shards(mesh, arguments))
        splits = _splits(mesh, [*zip(arguments, subscripts[:count], strict=True)])

        def summed(result: jax.Array, letters: str) -> Any:
            axes = tuple(axis for c in splits if c not in letters for axis in splits[c])
            is_gradient = axes and jax.numpy.issubdtype(result.dtype, np.inexact)
            return jax.lax.psum(result, axes) if is_gradient else result

        def on_shards(*shards: Any) -> Any:
            return [*map(summed, function(*shards), subscripts[count:])]

        shardings = [NamedSharding(mesh, PartitionSpec(*map(splits.get, s))) for s in subscripts]
        return mesh, on_shards, shardings[count:], tuple(shardings[:count])

    partitioned = custom_partitioning(function)
    partitioned.def_partition(
        partition,
        # GSPMD, the partitioner before Shardy, asks this in place of the rule.
        infer_sharding_from_operands=lambda *arrays: partition(*arrays)[2],
        decode_shardings=False,
        sharding_rule=_sharding_rule(subscripts, count),
    )
    axis_context = dataclasses.replace(axis_context, device_assignment=devices, abstract_mesh=None)
    context = context.replace(
        module_context=context.module_context.replace(axis_context=axis_context),
        avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in context.avals_in],
    )
    return mlir.lower_fun(partitioned, multiple_results=True)(context, *operands)


def _sharding_rule(subscripts: Sequence[str], count: int) -> SdyShardingRule:
    """Tell Shardy along which axes shardings pass between the arguments and the results."""
    arrays = tuple(
        ArrayMapping(*(f"whole_{i}_{j}" if c == "." else c for j, c in enumerate(letters)))
        for i, letters in enumerate(subscripts)
    )
    return SdyShardingRule(arrays[:count], arrays[count:])


def _meshes(devices: Sequence[Any]) -> Iterator[Mesh]:
    """The meshes whose axes have prime sizes. The program's own mesh is unknown here, but each
    of its axes is a run of axes in one of these."""

    def factorisations(n: int) -> Iterator[tuple[int, ...]]:
        if n == 1:
            yield ()
        for p in range(2, n + 1):
            if n % p == 0 and all(p % d for d in range(2, p)):
                yield from ((p, *rest) for rest in factorisations(n // p))

    for shape in factorisations(len(devices)):
        yield Mesh(np.reshape(devices, shape), tuple(f"axis_{i}" for i in range(len(shape))))


def _count_shards(mesh: Mesh, arrays: Sequence[Any]) -> int:
    """How many shards of the arrays `mesh` accounts for. The program's own mesh has the most."""
    return sum(_size(mesh, _mesh_axes(mesh, x, i)) for x in arrays for i in range(x.ndim))


def _splits(mesh: Mesh, arrays: Sequence[tuple[Any, str]]) -> Splits:
    """Choose the mesh axes that split each letter, given each argument with its subscripts.

    A letter is split as the arrays are sharded there, as far as its lengths divide. A mesh axis
    that shards anything else, such as the tokens, then splits the first letter that it can, so that
    the devices along it do not repeat one call. Any choice gives the right values, since XLA moves
    the arrays that are sharded otherwise.
    """
    dimensions = [(x, i, c) for x, letters in arrays for i, c in enumerate(letters)]
    letters = dict.fromkeys(c for _, _, c in dimensions if c != ".")
    divisible = {c: math.gcd(*(x.shape[i] for x, i, d in dimensions if d == c)) for c in letters}
    sharded = [(axis, c) for x, i, c in dimensions for axis in _mesh_axes(mesh, x, i)]
    splits: Splits = {}
    for axis, letter in (*sharded, *((axis, c) for axis, _ in sharded for c in letters)):
        axes = (*splits.get(letter, ()), axis)
        is_free = not any(axis in taken for taken in splits.values())
        if is_free and letter in letters and divisible[letter] % _size(mesh, axes) == 0:
            splits[letter] = axes
    return splits


def _mesh_axes(mesh: Mesh, x: Any, dimension: int) -> list[str]:
    """The mesh axes that one dimension of `x` is sharded over, the major one first."""
    if x.sharding is None:
        return []
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)  # Its own shape may not divide.
    starts = [slices[device][dimension].start or 0 for device in mesh.devices.flat]
    grid = np.reshape(starts, mesh.axis_sizes)
    steps = {name: np.diff(grid, axis=i) for i, name in enumerate(mesh.axis_names)}
    strides = {name: step.max() for name, step in steps.items() if step.min() == step.max() > 0}
    return sorted(strides, key=lambda name: -strides[name])


def _size(mesh: Mesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
