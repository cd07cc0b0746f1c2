"""exp(x) for x <= 0, log and tanh, as vector code.

exp(x) = 2^n * 2^r, with n = round(x * log2(e)) and r the rest, in [-1/2, 1/2]. 2^r is a
polynomial. 2^n is built from its bits, unless the processor has an instruction for it. exp(0) is
exactly 1, exp(-inf) exactly 0, and NaN stays NaN.
"""

import math
from collections.abc import Sequence

from startile.kernels.codegen import ir
from startile.kernels.codegen.ir import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Value,
    cast,
    copysign,
    fma,
    like,
    maximum,
    target,
)

# 2^r ~ 1 + c[0] r + c[1] r^2 + ..., minimax in relative error: 9.2e-8 and 3.4e-18.
_FLOAT32_COEFFICIENTS = (
    0.6931469775378326,
    0.2402224197033664,
    0.05550733760797801,
    0.009671520215504556,
    0.0013264749242460603,
)
_FLOAT64_COEFFICIENTS = (
    0.6931471805599453,
    0.2402265069591013,
    0.05550410866482008,
    0.009618129107594124,
    0.0013333558146775262,
    0.00015403530457107614,
    1.5252733492645078e-05,
    1.3215435283740797e-06,
    1.0178199699775471e-07,
    7.073783135981036e-09,
    4.4347626453170737e-10,
)
_LOG2_E = math.log2(math.e)
_TO_NEAREST = 8
"""Has `vreduce` subtract the nearest integer. It takes an infinity to 0."""


def exp(x: Value) -> Value:
    is_single = x.type == like(x, F32)
    coefficients = 1.0, *(_FLOAT32_COEFFICIENTS if is_single else _FLOAT64_COEFFICIENTS)
    if target().scales_by_powers and x.type.count >= (16 if is_single else 8):
        power = x * _LOG2_E
        r = _avx512("reduce", power, _TO_NEAREST)
        return _avx512("scalef", _polynomial(coefficients, r), power - r)
    two_to_n, r = _reduce(x)
    return _polynomial(coefficients, r) * two_to_n


def log(x: Value) -> Value:
    """For 0, NaN and normal numbers. With x = 2^n * (1 + f) and 1 + f within a factor of sqrt(2) of
    1, log(1 + f) = 2 atanh(s) for s = f / (2 + f), whose series starts with 2s = f - s * f."""
    real, integer, fraction_bits, bias = _layout(x)
    root_of_half = cast("bitcast", ir.constant(math.sqrt(0.5), x.type), integer)
    bits = cast("bitcast", x, integer)
    n = ((bits - root_of_half + (bias << fraction_bits)) >> fraction_bits) - bias
    f = cast("bitcast", bits - (n << fraction_bits), real) - 1.0
    s = f / (f + 2.0)
    series = [2 / (2 * k + 3) for k in range(4 if real == F32 else 10)]
    rest = fma(s, fma(_polynomial(series, s * s), s * s, -f), f)
    result = fma(cast("sitofp", n, real), math.log(2), rest)
    return ir.where(x > 0.0, result, ir.where(x.equals(0.0), -math.inf, x))


def tanh(x: Value) -> Value:
    """-m / (2 + m) with m = exp(-2|x|) - 1, which must be accurate relative to its own size.
    Taylor's series for 2^r - 1 is, while the fit above is accurate only relative to 1."""
    two_to_n, r = _reduce(abs(x) * -2.0)
    degree = 7 if x.type == like(x, F32) else 13
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(1, degree + 1)]
    m = fma(_polynomial(taylor, r) * r, two_to_n, two_to_n - 1.0)
    return copysign(m / (m + 2.0), x)


def _reduce(x: Value) -> tuple[Value, Value]:
    """(2^n, r)."""
    real, integer, fraction_bits, bias = _layout(x)
    x = maximum(-bias / _LOG2_E, x)  # n = -bias has the bits of zero.
    # Adding a number this large rounds to an integer, and leaves n + bias in the low bits.
    shifter = 1.5 * 2**fraction_bits + bias
    shifted = fma(x, _LOG2_E, shifter)
    two_to_n = cast("bitcast", cast("bitcast", shifted, integer) << fraction_bits, real)
    return two_to_n, fma(x, _LOG2_E, shifter - shifted)


def _layout(x: Value) -> tuple[ir.Type, ir.Type, int, int]:
    """The element, the integer of its size, its bits of fraction, and its exponent's bias."""
    return (F32, I32, 23, 127) if x.type == like(x, F32) else (F64, I64, 52, 1023)


def _avx512(instruction: str, x: Value, y: Value | int) -> Value:
    """One of its masked instructions, on every lane of as many registers as `x` takes."""
    suffix, lanes, mask = ("ps", 16, I16) if x.type == like(x, F32) else ("pd", 8, I8)
    name, xs = f"llvm.x86.avx512.mask.{instruction}.{suffix}.512", ir.split(x, lanes)
    ys = ir.split(y, lanes) if isinstance(y, Value) else [ir.constant(y, I32)] * len(xs)
    every_lane, current_rounding = ir.constant(-1, mask), ir.constant(4, I32)
    pairs = zip(xs, ys, strict=True)
    return ir.join([ir.call(name, a.type, a, b, a, every_lane, current_rounding) for a, b in pairs])


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    total = fma(coefficients[-1], x, coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total
