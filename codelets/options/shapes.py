"""The dtypes and shapes of q, k and v, checked against each other and the layout."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from startile.kernels.tile import DTYPES, MAX_HEAD_SIZE, MAX_LENGTH
from startile.runtime import ArgumentError, ArgumentTypeError
from startile.runtime.base.checks import shown

_LAYOUTS = {
    "bhld": ("[[batch,] heads,] length, size", (2, 3, 4)),
    "blhd": ("[batch,] length, heads, size", (3, 4)),
    "thd": ("tokens, heads, size", (3,)),
}
_floats: set[np.dtype[Any]] = set()


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


class Shapes(NamedTuple):
    """The lengths of the axes of q, k and v. In layout "thd" the batch is 1, and with a page table
    `keys` is the page size."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    value_size: int

    @classmethod
    def parse(
        cls,
        q: Shaped,
        k: Shaped,
        v: Shaped,
        layout: Any,
        paged: bool,
        value_size: int | None = None,
    ) -> "Shapes":
        """With `value_size`, k and v are the pools of a `KVCache` whose head size is q's."""
        if value_size is None and not q.dtype == k.dtype == v.dtype:
            dtypes = f"{q.dtype}, {k.dtype} and {v.dtype}"
            raise ArgumentTypeError(f"q, k and v must have one dtype, not {dtypes}: cast them")
        check_float("q, k and v have", q.dtype)
        if not isinstance(layout, str) or layout not in _LAYOUTS:
            raise ArgumentError(f"layout must be 'bhld', 'blhd' or 'thd', not {shown(layout)}")
        axes, ndims = _LAYOUTS[layout]

        def mismatch(problem: str) -> ArgumentError:
            shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
            pools = ". With page_table, k and v are (pages, heads, page size, size)" * paged
            return ArgumentError(
                f"{problem}: {shapes}, and layout={shown(layout)} is ({axes}){pools}"
            )

        ndim = len(q.shape)
        if ndim not in ndims or not (4 if paged else ndim) == len(k.shape) == len(v.shape):
            raise mismatch("wrong number of axes")
        batch, heads, queries, size = _as_bhld(q.shape, layout)
        k_shape, v_shape = (x.shape if paged else _as_bhld(x.shape, layout) for x in (k, v))
        if value_size is not None:
            k_shape, v_shape = (*k_shape[:3], size), (*v_shape[:3], value_size)
        k_batch, kv_heads, keys, k_size = k_shape
        if batch != k_batch and not paged:
            raise mismatch("q and k differ in batch size")
        if size != k_size:
            raise mismatch("q and k differ in head size")
        if v_shape[:3] != k_shape[:3]:
            raise mismatch("k and v may differ only in head size")
        if heads % kv_heads if kv_heads else heads:
            raise mismatch(f"{kv_heads} key heads do not divide {heads} query heads")
        if max(size, v_shape[3]) > MAX_HEAD_SIZE:
            raise mismatch(f"head sizes go up to {MAX_HEAD_SIZE:,}")
        if max(queries, keys) > MAX_LENGTH:
            raise mismatch("lengths go up to 2**48")
        return cls(batch, heads, kv_heads, queries, keys, size, v_shape[3])


def check_float(subject: str, dtype: np.dtype[Any]) -> None:
    if dtype not in _floats:  # NumPy is slow to name a dtype.
        if dtype.name not in DTYPES or not dtype.isnative:
            raise ArgumentTypeError(f"{subject} dtype {dtype}: cast to one of {', '.join(DTYPES)}")
        _floats.add(dtype)


def _as_bhld(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    b, x, y, d = (1,) * (4 - len(shape)) + shape
    return (b, x, y, d) if layout == "bhld" else (b, y, x, d)
