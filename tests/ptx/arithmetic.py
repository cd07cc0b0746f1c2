"""The instructions that take a thread from its registers to its registers.

The approximate ones are as exact as NumPy, and a product is never fused with a sum unasked.
"""

import operator

import numpy as np

from ptx.block import instruction
from ptx.parsing import TYPES

_INTEGER, _SIGNED, _UNSIGNED = "([su](?:16|32|64))", "(s(?:16|32|64))", "(u(?:16|32|64))"
_BITS, _LOGICAL, _REAL = "(b(?:16|32|64))", "(pred|b(?:16|32|64))", "(f32|f64)"
_NUMBER = "([bsu](?:16|32|64)|f32|f64)"


def _rule(pattern, operand_types, function):
    """T stands for the type in the pattern's last group, and W for one twice as wide."""

    @instruction(pattern)
    def make(*groups):
        kind = groups[-1]
        wide = f"{kind[0]}{16 * TYPES[kind].itemsize}"
        kinds = [{"T": kind, "W": wide}.get(x, x) for x in operand_types.split()]

        def run(group, result, *operands):
            values = [group.read(x, kind) for x, kind in zip(operands, kinds, strict=True)]
            group.write(result, function(*values))

        return run


# Integers and bits


def _widened(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def _high_product(a, b):
    return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


def _quotient(a, b):
    """Towards zero. That of a division by zero is unspecified, so here it is wild."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _shifted(shift):
    """Amounts are clamped to the width, and NumPy too gives zeros or the sign at that one."""
    return lambda a, amount: shift(a, np.minimum(amount, 8 * a.itemsize).astype(a.dtype))


_left, _right = _shifted(np.left_shift), _shifted(np.right_shift)


def _extracted(a, start, length):
    start, width = start & 0xFF, 8 * a.itemsize
    stop = np.minimum(start + (length & 0xFF), width)
    field = _right(_left(a, width - stop), width - stop + start)
    return np.where(length & 0xFF, field, 0)


def _inserted(a, b, start, length):
    field = _left(~_left(~np.zeros_like(a), length & 0xFF), start & 0xFF)
    return b & ~field | _left(a, start & 0xFF) & field


def _joined(low, high):
    return _widened(high) << 32 | low


def _permuted(a, b, selectors):
    nibbles = selectors[:, None] >> np.arange(0, 16, 4, np.uint32) & 15
    chosen = (_joined(a, b)[:, None] >> 8 * (nibbles & 7)).astype(np.uint8)
    return np.where(nibbles & 8, (chosen >> 7) * 255, chosen).view(np.uint32)[:, 0]


for _name, _function in {"add": np.add, "sub": np.subtract, "mul.lo": np.multiply}.items():
    _rule(rf"{_name}\.{_INTEGER}", "T T", _function)
for _name, _function in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    _rule(rf"{_name}\.{_LOGICAL}", "T T", _function)
_rule(rf"mul\.hi\.{_INTEGER}", "T T", _high_product)
_rule(rf"mul\.wide\.{_INTEGER}", "T T", lambda a, b: _widened(a) * b)
_rule(rf"mad\.lo\.{_INTEGER}", "T T T", lambda a, b, c: a * b + c)
_rule(rf"mad\.wide\.{_INTEGER}", "T T W", lambda a, b, c: _widened(a) * b + c)
_rule(rf"div\.{_INTEGER}", "T T", _quotient)
_rule(rf"rem\.{_INTEGER}", "T T", lambda a, b: a - _quotient(a, b) * b)
_rule(rf"min\.{_INTEGER}", "T T", np.minimum)
_rule(rf"max\.{_INTEGER}", "T T", np.maximum)
_rule(rf"neg\.{_SIGNED}", "T", np.negative)
_rule(rf"abs\.{_SIGNED}", "T", np.abs)
_rule(rf"not\.{_LOGICAL}", "T", np.invert)
_rule(rf"popc\.{_BITS}", "T", lambda a: np.bitwise_count(a).astype(np.uint32))
_rule(rf"shl\.{_BITS}", "T u32", _left)
_rule(r"shr\.([bsu](?:16|32|64))", "T u32", _right)
_rule(r"shf\.l\.wrap\.(b32)", "T T T", lambda a, b, n: (_joined(a, b) << n % 32 >> 32).astype("u4"))
_rule(r"shf\.r\.wrap\.(b32)", "T T T", lambda a, b, n: (_joined(a, b) >> n % 32).astype("u4"))
_rule(rf"bfe\.{_INTEGER}", "T u32 u32", _extracted)
_rule(rf"bfi\.{_BITS}", "T T u32 u32", _inserted)
_rule(r"prmt\.(b32)", "T T T", _permuted)

# Reals


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def _real_rule(name, operand_types, function):
    _rule(rf"{name}\.{_REAL}", operand_types, function)
    _rule(rf"{name}\.ftz\.{_REAL}", operand_types, lambda *x: flushed(function(*map(flushed, x))))


def _fused(a, b, c):
    """A long double holds only part of the product of two doubles, which costs the last bit."""
    return (a.astype(np.float64 if a.itemsize == 4 else np.longdouble) * b + c).astype(a.dtype)


for _name, _function in {"add": np.add, "sub": np.subtract, "mul": np.multiply}.items():
    _real_rule(rf"{_name}(?:\.rn)?", "T T", _function)
_real_rule(r"fma\.rn", "T T T", _fused)
_real_rule(r"div\.(?:rn|full|approx)", "T T", np.divide)
_real_rule(r"rcp\.(?:rn|approx)", "T", np.reciprocal)
_real_rule(r"sqrt\.(?:rn|approx)", "T", np.sqrt)
_real_rule(r"ex2\.approx", "T", np.exp2)
_real_rule(r"lg2\.approx", "T", np.log2)
_real_rule(r"tanh\.approx", "T", np.tanh)
_real_rule("min", "T T", np.fmin)
_real_rule("max", "T T", np.fmax)
_real_rule("neg", "T", np.negative)
_real_rule("abs", "T", np.abs)
_rule(rf"copysign\.{_REAL}", "T T", lambda sign, size: np.copysign(size, sign))

# Comparison and selection

_ORDERS = {
    "eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


def _unordered(a, b):
    return np.isnan(a) | np.isnan(b)


for _name, _function in _ORDERS.items():
    _rule(rf"setp\.{_name}\.{_NUMBER}", "T T", _function)
    _rule(rf"setp\.{_name}u\.{_REAL}", "T T", lambda a, b, f=_function: f(a, b) | _unordered(a, b))
for _name, _same in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items():
    _rule(rf"setp\.{_name}\.{_UNSIGNED}", "T T", _ORDERS[_same])
_rule(rf"setp\.nan\.{_REAL}", "T T", _unordered)
_rule(rf"setp\.num\.{_REAL}", "T T", lambda a, b: ~_unordered(a, b))
_rule(rf"selp\.{_NUMBER}", "T T pred", lambda a, b, condition: np.where(condition, a, b))

# Moves and conversions


@instruction(r"mov\.(pred|[bsuf](?:16|32|64))")
def _move(kind):
    """In a vector, the first element has the low bits."""

    def run(group, result, source):
        if type(source) is list:
            parts = group.read(source, f"b{int(kind[1:]) // len(source)}")
            group.write(result, parts.view(TYPES[kind])[:, 0])
        elif type(result) is list:
            parts = group.read(source, kind)[:, None]
            group.write(result, parts.view(f"u{parts.itemsize // len(result)}"))
        else:
            group.write(result, group.read(source, kind))

    return run


def _saturated(x, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0 if n != n else int(min(max(n, least), most)) for n in x.tolist()], dtype)


def _nearest_tf32(x):
    """Eleven significant bits, with ties away from zero."""
    step = 2.0 ** (np.maximum(np.frexp(x)[1], -125) - 11)
    return np.copysign(np.floor(np.abs(x) / step + 0.5) * step, x).astype(np.float32)


def _pair(dtype):
    """The first operand goes to the upper half."""
    return lambda a, b: np.stack([b, a], -1).astype(dtype).view(np.uint32)[:, 0]


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

for _kind, _dtype in TYPES.items():
    if _dtype.kind in "iu":
        _rule(rf"cvt\.{_kind}\.([su]\d+)", "T", lambda x, to=_dtype: x.astype(to))
        for _name, _function in _TO_WHOLE.items():
            _rule(
                rf"cvt\.{_name}\.{_kind}\.{_REAL}", "T",
                lambda x, to=_dtype, whole=_function: _saturated(whole(x), to),
            )  # fmt: skip
    elif _kind != "pred":
        _rule(rf"cvt(?:\.rn)?\.{_kind}\.(b?f\d+|[su]\d+)", "T", lambda x, to=_dtype: x.astype(to))
for _name, _function in _TO_WHOLE.items():
    _rule(rf"cvt\.{_name}\.{_REAL}\.\1", "T", _function)
_rule(r"cvt\.rna\.tf32\.(f32)", "T", _nearest_tf32)
_rule(r"cvt\.rn\.f16x2\.(f32)", "T T", _pair(TYPES["f16"]))
_rule(r"cvt\.rn\.bf16x2\.(f32)", "T T", _pair(TYPES["bf16"]))
_rule(r"cvta(?:\.to)?\.global\.(u64)", "T", lambda address: address)
