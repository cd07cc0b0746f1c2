"""From a task's arrays and args to a launch: its variant, its grid and its parameters."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.cuda import dispatch, parameters, source
from startile.kernels.cuda.parameters import Tensor, Tile
from startile.kernels.cuda.variant import THREADS, Variant
from startile.kernels.scoring import SCORE_OPERANDS
from startile.kernels.tile import OPEN, dtype_name

_ABSENT = {
    **{name: ("bool" if x.kind == "bool" else "float32", 4) for name, x in SCORE_OPERANDS.items()},
    **dict.fromkeys(("sinks", "dbias", "dlse"), ("float32", 4)),
    "table": ("int64", 2),
    "seed": ("int64", 1),
}
"""The optional operands, and what each is compiled as when it is not there."""

_COPY_BYTES = 16


class Launch(NamedTuple):
    variant: Variant
    arrays: Mapping[str, Any]
    """By the names of the kernel's parameters. None where absent."""
    tile: Tile

    @classmethod
    def of(
        cls,
        operation: str,
        products: str,
        capability: int,
        operands: tuple[Any, ...],
        args: Mapping[str, Any],
    ) -> "Launch":
        """An optional operand is a list of one array or none."""
        given = (x if type(x) is not list else x[0] if x else None for x in operands)
        arrays, tile = dict(zip(operand_names(operation), given, strict=True)), Tile.of(args)
        features = {name for name in _ABSENT if arrays.get(name) is not None}
        features |= {"softcap"} if tile.softcap and "q" in arrays else set()
        if "queries" in args and (tile.visible.segment != OPEN or tile.visible.key_phase):
            features.add("segments")
        q, k, v = map(arrays.get, "qkv")
        if args.get("for_backward") and v is not None and products not in dispatch.REALS:
            features.add("split_weights")
        values = arrays.get("out") if operation in dispatch.ROW_WISE else v
        task = dispatch.Task(
            operation,
            products,
            {
                n: _ABSENT[n] if x is None else (dtype_name(x.dtype), x.ndim)
                for n, x in arrays.items()
            },
            size=0 if q is None else q.shape[3],
            value_size=0 if values is None else values.shape[3],
            features=frozenset(features),
            rows=0 if q is None or k is None else q.shape[1] // k.shape[1] * q.shape[2],
            has_positive_scale=tile.scale > 1e-30,  # Less could be zero in float32.
            is_aligned=all(_is_aligned(x) for x in (q, k, v) if x is not None),
        )
        return cls(dispatch.variant(task, capability), arrays, tile)

    @property
    def blocks(self) -> int:
        arrays, variant = self.arrays, self.variant
        batch, heads, queries = next(iter(arrays.values())).shape[-4:-1]
        if variant.kernel.startswith("merging."):
            return int(-(-batch * heads * queries // (THREADS // variant.row_lanes)))
        if variant.kernel == "backward.sink_gradient":
            return int(heads)
        kv_heads = next((arrays[name].shape[1] for name in "kv" if name in arrays), heads)
        rows = heads // max(1, kv_heads) * queries
        return int(batch * kv_heads * self.tile.parts * -(-rows // variant.rows))

    def slots(self, alarms: np.ndarray) -> bytes:
        pairs = zip(self.arrays.values(), self.variant.tensors, strict=False)
        tensors = [Tensor.absent(ndim) if x is None else _tensor(x) for x, (_, ndim) in pairs]
        tensors.append(Tensor(alarms.ctypes.data, alarms.shape, (1,)))
        return parameters.pack(self.variant, tensors, self.tile)


@functools.cache
def operand_names(operation: str) -> tuple[str, ...]:
    entry = next(entry for entry in dispatch.TABLE if entry.operation == operation)
    return tuple(inspect.signature(source.kernel(entry.kernel)).parameters)[:-2]


def _tensor(array: Any) -> Tensor:
    shape, itemsize = array.shape, array.itemsize
    strides = [s // itemsize if n > 1 else 0 for n, s in zip(shape, array.strides, strict=True)]
    return Tensor(array.data.ptr, shape, tuple(strides))


def _is_aligned(array: Any) -> bool:
    *outer, (size, stride) = zip(array.shape, array.strides, strict=True)
    starts = math.gcd(array.data.ptr, size * array.itemsize, *(s for n, s in outer if n > 1))
    return bool(stride == array.itemsize and starts % _COPY_BYTES == 0)
