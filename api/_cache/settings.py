"""The arguments of `KVCache`, checked once."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from startile.codelets.options.attention import parse_window
from startile.kernels.storage import SCALED, row_length
from startile.kernels.tile import DTYPES, MAX_HEAD_SIZE
from startile.runtime import ArgumentError, ArgumentTypeError
from startile.runtime.base import checks
from startile.runtime.base.checks import shown


@dataclass(frozen=True, slots=True)
class Settings:
    kv_heads: int
    head_size: int
    value_size: int
    dtype: np.dtype[Any]
    page_size: int
    window: tuple[int | None, int | None] | None
    rollback: int
    max_bytes: int

    @classmethod
    def parse(
        cls,
        kv_heads: Any,
        head_size: Any,
        value_size: Any,
        dtype: Any,
        page_size: Any,
        window: Any,
        rollback: Any,
        max_bytes: Any,
    ) -> "Settings":
        if window is not None and not isinstance(window, tuple | list):
            window = checks.integer("window", window, 1) - 1, 0
        return cls(
            checks.integer("kv_heads", kv_heads, 1),
            _size("head_size", head_size),
            _size("value_size", head_size if value_size is None else value_size),
            storage_dtype(dtype),
            checks.integer("page_size", page_size, 1),
            None if window is None else parse_window(window),
            checks.integer("rollback", rollback, 0),
            checks.byte_count("max_bytes", max_bytes),
        )

    def narrowed(self, window: Any) -> tuple[int | None, ...]:
        """What lies within both a call's `window` and the cache's own."""
        sides = zip(parse_window(window), self.window or (None, None), strict=True)
        return (*(min([x for x in pair if x is not None], default=None) for pair in sides),)

    @property
    def page_bytes(self) -> int:
        row = sum(row_length(self.dtype, size) for size in (self.head_size, self.value_size))
        return self.kv_heads * self.page_size * row * self.dtype.itemsize


def storage_dtype(given: Any) -> np.dtype[Any]:
    """From a name, or from a dtype of NumPy or PyTorch."""
    name = str(given).removeprefix("torch.")
    if name in ("bfloat16", "float8", "float8_e4m3fn"):
        import ml_dtypes  # Slow to import, and needed for nothing else.

        given = ml_dtypes.bfloat16 if name == "bfloat16" else ml_dtypes.float8_e4m3fn
    elif name in (*DTYPES, *SCALED):
        given = name
    try:
        if given is not None and (dtype := np.dtype(given)).name in (*DTYPES, *SCALED):
            return cast("np.dtype[Any]", dtype.newbyteorder("="))
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ArgumentTypeError(f"dtype={shown(given)} is not one of {', '.join(DTYPES)}, int8, float8")


def _size(name: str, value: Any) -> int:
    if (size := checks.integer(name, value, 1)) > MAX_HEAD_SIZE:
        raise ArgumentError(f"{name} goes up to {MAX_HEAD_SIZE:,}, not {shown(value)}")
    return size
