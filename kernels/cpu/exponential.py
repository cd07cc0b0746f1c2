"""exp(x) for x <= 0, as vector code.

exp(x) = 2^n * 2^r, with n = round(x * log2(e)) and r the rest, in [-1/2, 1/2]. 2^n is built from
its bits, and 2^r is a polynomial. exp(0) is exactly 1, exp(-inf) exactly 0, and NaN stays NaN.
"""

import math

from startile.kernels.cpu.ir import F32, F64, I32, I64, Value, cast, fma, like, maximum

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
    coefficients: tuple[float, ...]
    if x.type == like(x, F32):
        real, integer, fraction_bits, bias, coefficients = F32, I32, 23, 127, _FLOAT32_COEFFICIENTS
    else:
        real, integer, fraction_bits, bias, coefficients = F64, I64, 52, 1023, _FLOAT64_COEFFICIENTS

    x = maximum(-bias / _LOG2_E, x)  # n = -bias has the bits of zero.
    # Adding a number this large rounds to an integer, and leaves n + bias in the low bits.
    shifter = 1.5 * 2**fraction_bits + bias
    shifted = fma(x, _LOG2_E, shifter)
    r = fma(x, _LOG2_E, shifter - shifted)
    two_to_n = cast("bitcast", cast("bitcast", shifted, integer) << fraction_bits, real)

    two_to_r = fma(coefficients[-1], r, coefficients[-2])
    for coefficient in (*reversed(coefficients[:-2]), 1.0):
        two_to_r = fma(two_to_r, r, coefficient)
    return two_to_r * two_to_n
