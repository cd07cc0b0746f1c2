"""The shapes and options of one attention call, checked once. Later code trusts them."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from startile.codelets.declarations import MAX_HEAD_SIZE
from startile.kernels.tile import DTYPES, state_dtype
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError, checks

_LAYOUT_AXES = {"bhld": "[[batch,] heads,] length, size", "blhd": "[batch,] length, heads, size"}
_checked_dtypes: set[np.dtype[Any]] = set()


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


@dataclass(frozen=True, slots=True)
class Options:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    dtype: np.dtype[Any]
    layout: str
    scale: float
    q_offsets: tuple[int, ...] | None
    """The first query's position, for all sequences or for each. None when nothing is hidden."""
    tile: tuple[int, int] | None
    fuse: bool

    @classmethod
    def parse(
        cls,
        q: Shaped,
        k: Shaped,
        v: Shaped,
        *,
        causal: Any,
        scale: Any,
        q_offset: Any,
        layout: Any,
        tile: Any,
        fuse: Any,
    ) -> "Options":
        _check_dtypes(q.dtype, k.dtype, v.dtype)
        batch, heads, kv_heads, queries, keys, size, value_size = _lengths(q, k, v, layout)
        offsets = _q_offsets(q_offset, flag("causal", causal), batch, queries, keys)
        if tile is not None:
            lengths = checks.integers("tile", tile, at_least=1)
            if len(lengths) != 2:
                raise ArgumentError(f"tile must be (queries, keys), not {tile!r}")
            tile = lengths
        fused = (isinstance(fuse, str) and fuse == "auto") or flag("fuse", fuse, "'auto', ")
        return cls(
            batch, heads, kv_heads, queries, keys, size, value_size,
            q.dtype, layout, _scale(scale, size, q.dtype), offsets, tile, fused,
        )  # fmt: skip


def flag(name: str, value: Any, other_values: str = "") -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be {other_values}True or False, not {value!r}")
    return bool(value)


def _check_dtypes(q: np.dtype[Any], k: np.dtype[Any], v: np.dtype[Any]) -> None:
    if not q == k == v:
        raise ArgumentTypeError(f"q, k and v must have one dtype, not {q}, {k} and {v}: cast them")
    if q not in _checked_dtypes:  # NumPy is slow to name a dtype.
        if q.name not in DTYPES or not q.isnative:
            raise ArgumentTypeError(
                f"q, k and v have dtype {q}: cast them to one of {', '.join(DTYPES)}"
            )
        _checked_dtypes.add(q)


def _lengths(q: Shaped, k: Shaped, v: Shaped, layout: Any) -> tuple[int, ...]:
    if not isinstance(layout, str) or layout not in _LAYOUT_AXES:
        if isinstance(layout, str) and layout == "thd":
            raise UnsupportedError("layout='thd' is not supported in this version")
        raise ArgumentError(f"layout must be 'bhld' or 'blhd', not {layout!r}")

    def mismatch(problem: str) -> ArgumentError:
        shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
        return ArgumentError(
            f"{problem}: {shapes}, and layout={layout!r} is ({_LAYOUT_AXES[layout]})"
        )

    ndim = len(q.shape)
    if not ndim == len(k.shape) == len(v.shape) or not (2 if layout == "bhld" else 3) <= ndim <= 4:
        raise mismatch("wrong number of axes")
    shapes = [(1,) * (4 - ndim) + x.shape for x in (q, k, v)]
    if layout == "blhd":
        shapes = [(b, h, length, d) for b, length, h, d in shapes]
    (batch, heads, queries, size), (k_batch, kv_heads, keys, k_size), v_shape = shapes
    if batch != k_batch:
        raise mismatch("q and k differ in batch size")
    if size != k_size:
        raise mismatch("q and k differ in head size")
    if v_shape[:3] != (batch, kv_heads, keys):
        raise mismatch("k and v may differ only in head size")
    if heads % kv_heads if kv_heads else heads:
        raise mismatch(f"{kv_heads} key heads do not divide {heads} query heads")
    if max(size, v_shape[3]) > MAX_HEAD_SIZE:
        raise mismatch(f"head sizes go up to {MAX_HEAD_SIZE:,}")
    return batch, heads, kv_heads, queries, keys, size, v_shape[3]


def _scale(scale: Any, size: int, dtype: np.dtype[Any]) -> float:
    if scale is None:
        return 1 / math.sqrt(size or 1)
    if isinstance(scale, bool) or not isinstance(scale, int | float | np.integer | np.floating):
        raise ArgumentTypeError(f"scale must be a number, not {scale!r}")
    largest = float(np.finfo(state_dtype(dtype)).max)
    if not abs(scale.item() if isinstance(scale, np.generic) else scale) <= largest:
        raise ArgumentError(f"scale must be finite in {state_dtype(dtype)}, not {scale!r}")
    return float(scale)


def _q_offsets(
    q_offset: Any, causal: bool, batch: int, queries: int, keys: int
) -> tuple[int, ...] | None:
    if q_offset is None:
        if causal and queries != keys:
            raise ArgumentError(
                f"causal attention with {queries} queries and {keys} keys needs q_offset: "
                "'top_left' as in PyTorch, 'bottom_right' as in FlashAttention, or an integer"
            )
        offsets: tuple[int, ...] = (0,)
    elif isinstance(q_offset, str):
        if q_offset not in ("top_left", "bottom_right"):
            raise ArgumentError(
                f"q_offset={q_offset!r} is not 'top_left', 'bottom_right' or a number"
            )
        offsets = (0 if q_offset == "top_left" else keys - queries,)
    else:
        given = q_offset.tolist() if hasattr(q_offset, "tolist") else q_offset
        offsets = checks.integers("q_offset", given)
        if isinstance(given, tuple | list) and len(offsets) != batch:
            raise ArgumentError(f"q_offset has {len(offsets)} entries for {batch} sequences")
    return offsets if causal else None
