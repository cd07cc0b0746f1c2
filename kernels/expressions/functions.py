"""The elementwise functions of the language, with PyTorch's names, parameters and gradients."""

import math
from collections.abc import Callable

from startile.kernels.expressions.building import Expr, Operand, apply, promoted, where
from startile.kernels.expressions.program import ELEMENTARY

_MOST_FACTORS = 16


def real(operation: str, *operands: Operand) -> Expr:
    return apply(operation, *operands, least="real")


def add(a: Expr, other: Expr, *, alpha: Expr | None = None) -> Expr:
    return a + (other if alpha is None else other * alpha)


def sub(a: Expr, other: Expr, *, alpha: Expr | None = None) -> Expr:
    return a - (other if alpha is None else other * alpha)


def div(a: Expr, other: Expr, *, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return a / other
    if rounding_mode == "floor":
        return a // other
    if rounding_mode != "trunc":
        raise TypeError(f"rounding_mode={rounding_mode!r} is not 'floor' or 'trunc'")
    if "real" in (a.kind, other.kind):
        return trunc(a / other)
    magnitude = abs(a) // abs(other)
    return where((a < 0) ^ (other < 0), -magnitude, magnitude)


def fmod(a: Expr, other: Expr) -> Expr:
    if "real" in (a.kind, other.kind):
        return real("fmod", a, other)
    return a - div(a, other, rounding_mode="trunc") * other


def power(base: Expr, exponent: Operand) -> Expr:
    """A small whole exponent that is a Python number becomes multiplications."""
    if not isinstance(exponent, Expr):
        result = promoted(base, 1 if isinstance(exponent, int) else 1.0)[1]
        for _ in range(int(exponent)):
            result = result * base
        return result
    if "real" in (base.kind, exponent.kind):
        return real("pow", base, exponent)
    square, result = promoted(base, 1)
    for bit in range(63):
        result, square = where(exponent & (1 << bit), result * square, result), square * square
    return where((exponent < 0) & ~abs(base).equals(1), 0, result)


def is_few_factors(exponent: object) -> bool:
    return type(exponent) in (int, float) and exponent in range(_MOST_FACTORS)


def maximum(a: Expr, other: Expr) -> Expr:
    a, b = promoted(a, other)
    if a.kind != "real":
        return a | b if a.kind == "bool" else apply("max", a, b)
    # Equal operands share the gradient, and a NaN in either gets through.
    return where(a > b, a, where(a < b, b, a * 0.5 + b * 0.5))


def minimum(a: Expr, other: Expr) -> Expr:
    a, b = promoted(a, other)
    if a.kind != "real":
        return a & b if a.kind == "bool" else apply("min", a, b)
    return where(a < b, a, where(a > b, b, a * 0.5 + b * 0.5))


def clamp(x: Expr, min: "Operand | None" = None, max: "Operand | None" = None) -> Expr:
    if min is not None:
        x, low = promoted(x, min, least="int")
        x = where(x < low, low, x) if x.kind == "real" else apply("max", x, low)
    if max is not None:
        x, high = promoted(x, max, least="int")
        x = where(x > high, high, x) if x.kind == "real" else apply("min", x, high)
    return x


def sign(x: Expr) -> Expr:
    return ((x > 0).to("int") - (x < 0)).to(x.kind)


def floor(x: Expr) -> Expr:
    return real("floor", x) if x.kind == "real" else x


def trunc(x: Expr) -> Expr:
    return where(x < 0, -floor(-x), floor(x))


def logaddexp(a: Expr, other: Expr) -> Expr:
    larger = maximum(a.to("real"), other)
    is_finite = abs(larger) < math.inf
    rest = real("log1p", real("exp", -abs(where(is_finite, a - other, 0.0))))
    return where(is_finite, larger + rest, larger)


def sigmoid(x: Expr) -> Expr:
    """No exponential overflows, so the gradient is finite too."""
    small = real("exp", where(x < 0, x, -x))
    return where(x < 0, small, 1.0) / (1.0 + small)


def softplus(x: Expr, beta: Operand = 1.0, threshold: Operand = 20.0) -> Expr:
    is_linear = x * beta > threshold
    return where(is_linear, x, real("log1p", real("exp", where(is_linear, 0.0, x * beta))) / beta)


def elu(x: Expr, alpha: Operand = 1.0) -> Expr:
    return where(x > 0, x, real("expm1", where(x > 0, 0.0, x)) * alpha)


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (1.0 + real("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    if approximate != "none":
        raise TypeError(f"approximate={approximate!r} is not 'none' or 'tanh'")
    return x * 0.5 * (1.0 + real("erf", x * math.sqrt(0.5)))


def _elementary(name: str) -> Callable[..., Expr]:
    if name == "atan2":
        return lambda a, other: real(name, a, other)
    return lambda x: real(name, x)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: _elementary(name) for name in ELEMENTARY},
    "add": add,
    "sub": sub,
    "mul": lambda a, other: a * other,
    "div": div,
    "floor_divide": lambda a, other: a // other,
    "remainder": lambda a, other: a % other,
    "fmod": fmod,
    "pow": power,
    "neg": lambda x: -x,
    "positive": lambda x: x,
    "abs": lambda x: abs(x),
    "sign": sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / real("sqrt", x),
    "hypot": lambda a, other: real("sqrt", a * a + other * other),
    "logaddexp": logaddexp,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": trunc,
    "round": lambda x: real("rint", x) if x.kind == "real" else x,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": clamp,
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda x, mask, value: where(mask, value.to(x.kind), x),
    "detach": lambda x: real("detach", x) if x.kind == "real" else x,
    # Comparisons
    "eq": lambda a, other: a.equals(other),
    "ne": lambda a, other: ~a.equals(other),
    "lt": lambda a, other: a < other,
    "le": lambda a, other: a <= other,
    "gt": lambda a, other: a > other,
    "ge": lambda a, other: a >= other,
    "isnan": lambda x: ~x.equals(x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    # Bits and truth values
    "bitwise_and": lambda a, other: a & other,
    "bitwise_or": lambda a, other: a | other,
    "bitwise_xor": lambda a, other: a ^ other,
    "bitwise_not": lambda x: ~x,
    "bitwise_left_shift": lambda a, other: a << other,
    "bitwise_right_shift": lambda a, other: a >> other,
    "logical_and": lambda a, other: a.to("bool") & other.to("bool"),
    "logical_or": lambda a, other: a.to("bool") | other.to("bool"),
    "logical_xor": lambda a, other: a.to("bool") ^ other.to("bool"),
    "logical_not": lambda x: ~x.to("bool"),
    # Activations
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: clamp(x, min_val, max_val),
    "sigmoid": sigmoid,
    "logsigmoid": lambda x: -softplus(-x, 1.0, 40.0),
    "silu": lambda x: x * sigmoid(x),
    "softplus": softplus,
    "softsign": lambda x: x / (1.0 + abs(x)),
    "mish": lambda x: x * real("tanh", softplus(x)),
    "elu": elu,
    "gelu": gelu,
}
