"""The formats of array elements: how each is stored, widened for arithmetic, and rounded back.

Narrowing rounds to nearest, ties to even, and keeps NaN a NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from startile.kernels.codegen import pairs
from startile.kernels.codegen.ir import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Type,
    Value,
    cast,
    constant,
    copysign,
    element_of,
    is_nan,
    like,
    target,
    where,
)
from startile.kernels.storage import FLOAT8_UNIT, SCALED


@dataclass(frozen=True, slots=True)
class Format:
    itemsize: int
    stored: Type
    widen: Callable[[Value], Value] = lambda x: x
    narrow: Callable[[Value], Value] = lambda x: x
    largest: float = 0.0
    """Its largest value if it is stored with scales, as `storage.py` describes. Otherwise 0."""

    @property
    def wide(self) -> "Format":
        """The format that arithmetic on this one uses."""
        return FORMATS["float64" if self.itemsize == 8 else "float32"]


_LARGEST_FLOAT32 = 2.0**128 - 2.0**104


def convert(x: Value, element: Type) -> Value:
    """Between float32 and float64. What was finite stays finite: only -inf may hide a key."""
    if element_of(x.type) == element:
        return x
    if element == F64:
        return cast("fpext", x, F64)
    largest = copysign(constant(_LARGEST_FLOAT32, x.type), x)
    return cast(
        "fptrunc", where((abs(x) > _LARGEST_FLOAT32) & (abs(x) < math.inf), largest, x), F32
    )


def _round_off(bits: Value, dropped: int) -> Value:
    odd = (bits >> dropped) & 1
    return (bits + odd + ((1 << (dropped - 1)) - 1)) >> dropped


def _widen_bfloat16(x: Value) -> Value:
    return cast("bitcast", cast("zext", x, I32) << 16, F32)


def _narrow_bfloat16(x: Value) -> Value:
    if target().has_pair_instructions:
        return pairs.narrow(x)
    return cast("trunc", where(is_nan(x), 0x7FC0, _round_off(cast("bitcast", x, I32), 16)), I16)


_REBIAS = (127 - 15) << 23


def _widen_float16(x: Value) -> Value:
    if target().converts_float16:
        return cast("fpext", cast("bitcast", x, F16), F32)
    bits = cast("zext", x, I32)
    magnitude = bits & 0x7FFF
    subnormal = cast("bitcast", cast("sitofp", magnitude, F32) * 2.0**-24, I32)
    normal = (magnitude << 13) + _REBIAS
    wide = where(magnitude < 0x400, subnormal, where(magnitude < 0x7C00, normal, normal + _REBIAS))
    return cast("bitcast", wide | ((bits & 0x8000) << 16), F32)


def _narrow_float16(x: Value) -> Value:
    if target().converts_float16:
        return cast("bitcast", cast("fptrunc", x, F16), I16)
    bits = cast("bitcast", x, I32)
    magnitude = bits & 0x7FFFFFFF
    size = cast("bitcast", magnitude, F32)
    # Next to 0.5 a float32 steps by 2^-24, as subnormal float16 does: the addition rounds for us.
    subnormal = cast("bitcast", size + 0.5, I32) & 0x7FF
    finite = where(size < 2.0**-14, subnormal, _round_off(magnitude - _REBIAS, 13))
    narrow = where(is_nan(x), 0x7E00, where(size < 2.0**16, finite, 0x7C00))
    return cast("trunc", narrow | ((bits >> 16) & 0x8000), I16)


def _narrow_int8(x: Value) -> Value:
    """Next to 1.5 * 2^23 a float32 steps by 1, so the addition rounds, into the low bits."""
    return cast("trunc", cast("bitcast", x + 1.5 * 2.0**23, I32), I8)


def _widen_float8(x: Value) -> Value:
    return _widen_float16((cast("sext", x, I16) << 7) & ~0x4000)


def _narrow_float8(x: Value) -> Value:
    """For finite numbers within its range. It rounds as `_narrow_float16` does."""
    x = x / FLOAT8_UNIT
    bits = cast("bitcast", x, I32)
    subnormal = cast("bitcast", abs(x) + 2.0**14, I32) & 0xF
    normal = _round_off((bits & 0x7FFFFFFF) - ((127 - 7) << 23), 20)
    return cast("trunc", where(abs(x) < 2.0**-6, subnormal, normal) | ((bits >> 24) & 0x80), I8)


def _mask_as_bias(x: Value) -> Value:
    return where(x.equals(0), constant(-math.inf, like(x, F32)), 0.0)


FORMATS = {
    "float64": Format(8, F64),
    "float32": Format(4, F32),
    "float16": Format(2, I16, _widen_float16, _narrow_float16),
    "bfloat16": Format(2, I16, _widen_bfloat16, _narrow_bfloat16),
    "int8": Format(1, I8, lambda x: cast("sitofp", x, F32), _narrow_int8, SCALED["int8"]),
    "float8_e4m3fn": Format(1, I8, _widen_float8, _narrow_float8, SCALED["float8_e4m3fn"]),
    "bool": Format(1, I8, _mask_as_bias),
    "int64": Format(8, I64),
    "int32": Format(4, I32, lambda x: cast("sext", x, I64)),
    "uint8": Format(1, I8, lambda x: cast("zext", x, I64)),
    "pairs": Format(4, I32),  # Of bfloat16. See `paired.py`.
}
