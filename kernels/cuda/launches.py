"""The commands that a stream takes. A launch has a kernel's variant, its grid and its operands."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from startile.kernels.abi import DeviceArray
from startile.kernels.cuda import dispatch, source
from startile.kernels.cuda.parameters import Tile
from startile.kernels.cuda.variant import THREADS, Variant
from startile.kernels.expressions.program import Program
from startile.kernels.storage import is_scaled
from startile.kernels.tile import OPEN, dtype_name

_OPTIONAL = {
    "mask": ("bool", 4),
    **dict.fromkeys(("bias", "sinks", "dbias", "dlse"), ("float32", 4)),
    "table": ("int64", 2),
    "seed": ("int64", 1),
}
"""The operands that a variant has or lacks, and what each is compiled as when it is not there."""
_ABSENT = _OPTIONAL | {"terms": ("float32", 4), "marks": ("int64", 2)}


class Zero(NamedTuple):
    address: int
    nbytes: int


class Upload(NamedTuple):
    """The host's bytes are read before the launcher returns."""

    address: int
    nbytes: int
    host_address: int


class Launch(NamedTuple):
    variant: Variant
    arrays: Mapping[str, DeviceArray | None]
    """By the names of the kernel's parameters, in their order. None where absent."""
    tile: Tile
    blocks: int
    of_program: Sequence[DeviceArray | None] = ()
    """The captured arrays, the block table and the gradients."""

    @classmethod
    def of(
        cls,
        operation: str,
        products: str,
        capability: int,
        operands: Sequence[Any],
        args: Mapping[str, Any],
        parts: int = 1,
        program: Program | None = None,
        of_program: Sequence[Any] = (),
    ) -> "Launch":
        """An operand is a `DeviceArray` or a CuPy array. An optional one is a list of one or none,
        and those at the end may be left out."""
        arrays, tile = named(operation, operands), Tile.of(args, program)._replace(parts=parts)
        features = {name for name in _OPTIONAL if arrays.get(name) is not None}
        own = [*map(described, of_program)]
        if program is not None and own[len(program.ranks)] is not None:
            features.add("blocks")
        if "queries" in args and (tile.visible.segment != OPEN or tile.visible.key_phase):
            features.add("segments")
        q, k, v, dout = map(arrays.get, ("q", "k", "v", "dout"))
        if args.get("for_backward") and v is not None and products not in dispatch.REALS:
            features.add("split_weights")
        values = arrays.get("out") if operation in dispatch.ROW_WISE else v
        if v is not None and is_scaled(v.dtype):  # Its rows are longer than the value size.
            values = arrays.get("partial") or arrays["out"]
        task = dispatch.Task(
            operation,
            products,
            {
                n: _ABSENT[n] if x is None else (dtype_name(x.dtype), len(x.shape))
                for n, x in arrays.items()
            },
            size=0 if q is None else q.shape[3],
            value_size=0 if values is None else values.shape[3],
            features=frozenset(features),
            rows=0 if q is None or k is None else q.shape[1] // k.shape[1] * q.shape[2],
            has_positive_scale=tile.scale > dispatch.LEAST_SCALE,
            is_aligned=all(x.is_aligned for x in (q, k, v, dout) if x is not None),
            program=program,
            of_program=[
                ("uint8", 4) if x is None else (dtype_name(x.dtype), len(x.shape)) for x in own
            ],
        )
        return cls.using(dispatch.variant(task, capability), arrays, tile, own)

    @classmethod
    def using(
        cls,
        variant: Variant,
        arrays: Mapping[str, DeviceArray | None],
        tile: Tile,
        of_program: Sequence[DeviceArray | None] = (),
    ) -> "Launch":
        shapes = {name: x.shape for name, x in arrays.items() if x is not None}
        return cls(variant, arrays, tile, _blocks(variant, shapes, tile), of_program)


Command = Zero | Upload | Launch


def named(operation: str, operands: Sequence[Any]) -> dict[str, DeviceArray | None]:
    return dict(zip_longest(operand_names(operation), map(described, operands)))


def described(operand: Any) -> DeviceArray | None:
    array = operand if type(operand) is not list else operand[0] if operand else None
    return None if array is None else DeviceArray.of(array)


@functools.cache
def operand_names(operation: str) -> tuple[str, ...]:
    entry = next(entry for entry in dispatch.TABLE if entry.operation == operation)
    return tuple(inspect.signature(source.kernel(entry.kernel)).parameters)[:-2]


def _blocks(variant: Variant, shapes: Mapping[str, tuple[int, ...]], tile: Tile) -> int:
    batch, heads, queries = next(iter(shapes.values()))[-4:-1]
    if variant.kernel.startswith("merging."):
        views = shapes.get("addresses", (1,))[0]
        return views * _covering(batch * heads * queries, THREADS // variant.row_lanes)
    if variant.kernel == "backward.sink_gradient":
        return heads
    kv_heads = next((shapes[name][1] for name in "kv" if name in shapes), heads)
    kv_heads = heads if variant.is_hopper else kv_heads
    count = _covering(heads // max(1, kv_heads) * queries, variant.rows)
    if variant.kernel == "tensor_backward.survey":
        count = max(count, _covering(tile.visible.keys, variant.rows))
    elif variant.kernel == "tensor_backward.backward":
        count = _covering(tile.visible.keys, variant.block_keys) if count else 0
    return int(batch * kv_heads * tile.parts * count)


def _covering(length: int, step: int) -> int:
    return -(-length // step)
