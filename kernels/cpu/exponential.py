"""exp(x) for x <= 0, and tanh, as vector code.

exp(x) = 2^n * 2^r, with n = round(x * log2(e)) and r the rest, in [-1/2, 1/2]. 2^n is built from
its bits, and 2^r is a polynomial. exp(0) is exactly 1, exp(-inf) exactly 0, and NaN stays NaN.
"""

import math
from collections.abc import Sequence

from startile.kernels.cpu.ir import F32, F64, I32, I64, Value, cast, copysign, fma, like, maximum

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


def exp(x: Value) -> Value:
    two_to_n, r = _reduce(x)
    coefficients = _FLOAT32_COEFFICIENTS if x.type == like(x, F32) else _FLOAT64_COEFFICIENTS
    return _polynomial((1.0, *coefficients), r) * two_to_n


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
    real, integer, fraction_bits, bias = (
        (F32, I32, 23, 127) if x.type == like(x, F32) else (F64, I64, 52, 1023)
    )
    x = maximum(-bias / _LOG2_E, x)  # n = -bias has the bits of zero.
    # Adding a number this large rounds to an integer, and leaves n + bias in the low bits.
    shifter = 1.5 * 2**fraction_bits + bias
    shifted = fma(x, _LOG2_E, shifter)
    two_to_n = cast("bitcast", cast("bitcast", shifted, integer) << fraction_bits, real)
    return two_to_n, fma(x, _LOG2_E, shifter - shifted)


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    total = fma(coefficients[-1], x, coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total
