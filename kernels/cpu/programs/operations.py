"""Each operation of a program, on scalars or on a vector with a lane for each query.

An elementary function of a value that differs from score to score is vector code where we have
that. Any other comes from the C library. Masks and buckets round such values to integers, and
must then land where PyTorch's do.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop, subroutine
from startile.kernels.codegen.ir import Value, where
from startile.kernels.cpu import exponential
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.formats import FORMATS, convert
from startile.kernels.expressions.program import Node


def _floor_divide(a: Value, b: Value) -> Value:
    quotient = a // b
    rest = a - quotient * b
    return where(~rest.equals(0) & ((rest ^ b) < 0), quotient - 1, quotient)


def _exp(x: Value) -> Value:
    small = exponential.exp(-abs(x))
    return where(x > 0.0, ir.constant(1.0, x.type) / small, small)


def _log(x: Value) -> Value:
    return where(x < 0.0, math.nan, where(x < math.inf, exponential.log(x), x))


def _log1p(x: Value) -> Value:
    """The factor corrects for the rounding of 1 + x (Goldberg, 1991)."""
    rounded = x + 1.0
    is_itself = rounded.equals(1.0) | x.equals(math.inf)
    return where(is_itself, x, _log(rounded) * (x / (rounded - 1.0)))


def _erf(x: Value) -> Value:
    """Within 1.5e-7, before rounding (Abramowitz and Stegun, 7.1.26)."""
    t, series = ir.constant(1.0, x.type) / (abs(x) * 0.3275911 + 1.0), ir.constant(0.0, x.type)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return ir.copysign(1.0 - series * exponential.exp(-x * x), x)


_PLAIN: dict[str, Callable[..., Value]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "lt": operator.lt, "le": operator.le, "eq": Value.equals, "and": operator.and_,
    "or": operator.or_, "xor": operator.xor, "min": ir.minimum, "max": ir.maximum,
    "floordiv": _floor_divide, "shl": operator.lshift, "shr": ir.shift_right_signed,
    "where": where, "detach": lambda x: x,
    **{name: functools.partial(ir.intrinsic, name) for name in ("sqrt", "floor", "rint")},
}  # fmt: skip
_VECTOR: dict[str, Callable[[Value], Value]] = {
    "exp": _exp, "exp2": lambda x: _exp(x * math.log(2)), "tanh": exponential.tanh, "log": _log,
    "log1p": _log1p,
}  # fmt: skip


class Captured(NamedTuple):
    array: Array
    dtype: str
    gradient: Array | None
    """It has the array's elements in a row."""


class Operations(NamedTuple):
    captured: Sequence[Captured]
    numbers: Mapping[str, Value]
    real: ir.Type
    lanes: int

    def value(self, node: Node, operands: Sequence[Value], is_per_score: bool) -> Value:
        operation, kind = node.operation, {"bool": ir.I1, "int": ir.I64}.get(node.kind, self.real)
        if is_per_score or any(map(is_vector, operands)):
            operands = [*map(self.widened, operands)]
        match operation, operands:
            case "literal", _:
                return ir.constant(node.literal, kind)
            case "number", _:
                return self._converted(self.numbers[node.argument], kind)
            case "length", _:
                return ir.value(self.captured[node.array].array.shape[node.axis])
            case "load", [is_there, *indices]:
                return self._load(self.captured[node.array], is_there, indices)
            case "convert", [x]:
                return self._converted(x, kind)
            case "neg", [x]:
                return -x if node.kind == "real" else 0 - x
            case "abs", [x]:
                return abs(x) if node.kind == "real" else ir.maximum(x, 0 - x)
            case "erf", [x] if is_per_score and self.real == ir.F32:
                return _erf(x)
        if is_per_score and operation in _VECTOR:
            return _VECTOR[operation](*operands)
        if operation in _PLAIN:
            return _PLAIN[operation](*operands)
        slots = [*map(_spilled, operands)]
        name, count = operation + "f" * (self.real == ir.F32), _count(operands[0])
        _call_on_each(name, self.real, count, *slots)
        return ir.load(slots[0], operands[0].type)

    def accumulate(self, array: int, amount: Value, is_there: Value, *indices: Value) -> None:
        """Add to a captured array's gradient, in the order of the lanes."""
        (source, _, gradient), offset = self.captured[array], ir.constant(0)
        assert gradient is not None
        for index, length in zip(indices, source.shape, strict=True):
            offset = offset * length + index
        is_there &= offset < gradient.shape[0]
        addresses = self._addresses(gradient, is_there, [offset])
        while not is_vector(addresses) and is_vector(amount):
            amount = _sum_of_halves(amount)
        _add_to_each(self.real, _count(amount), _spilled(addresses), _spilled(amount))

    def widened(self, x: Value) -> Value:
        return x if is_vector(x) else ir.broadcast(x, self.lanes)

    def _converted(self, x: Value, kind: ir.Type) -> Value:
        source = ir.element_of(x.type)
        if source == ir.I1:
            return ir.cast("zext" if kind == ir.I64 else "uitofp", x, kind)
        if ir.I64 in (source, kind):
            return (
                x if source == kind else ir.cast("fptosi" if kind == ir.I64 else "sitofp", x, kind)
            )
        return convert(x, kind)

    def _load(self, captured: Captured, is_there: Value, indices: Sequence[Value]) -> Value:
        is_real = "float" in captured.dtype
        dtype = None if is_real else np.dtype(captured.dtype)
        stored = FORMATS[captured.dtype].stored if dtype is None else ir.INTEGERS[dtype.itemsize]
        addresses = self._addresses(captured.array, is_there, indices)
        if is_vector(addresses):
            slot = ir.stack_slot(ir.like(addresses, stored))
            _gather(stored, self.lanes, _spilled(addresses), slot)
            x = ir.load(slot, ir.like(addresses, stored))
        else:
            x = ir.load(ir.to_pointer(addresses), stored)
        if dtype is None:
            return convert(FORMATS[captured.dtype].widen(x), self.real)
        if dtype.kind == "b":
            return ~x.equals(0)
        return ir.cast("sext" if dtype.kind == "i" else "zext", x, ir.I64)

    def _addresses(self, array: Array, is_there: Value, indices: Sequence[Value]) -> Value:
        """An element that is not there gets the address of a zero on the stack."""
        address = ir.to_address(array.data)
        for index, stride in zip(indices, array.strides, strict=True):
            address = address + index * stride
        address = self.widened(address) if is_vector(is_there) else address
        return where(is_there, address, ir.to_address(_spilled(ir.constant(0))))


def is_vector(x: Value) -> bool:
    return _count(x) > 1


def _count(x: Value) -> int:
    return getattr(x.type, "count", 1)


def _spilled(x: Value) -> Value:
    ir.store(slot := ir.stack_slot(x.type), x)
    return slot


def _sum_of_halves(x: Value) -> Value:
    low, high = ir.split(x, _count(x) // 2)
    return ir.first_lane(low + high) if _count(x) == 2 else low + high


def _elements(pointer: Value, kind: Any, lane: Value) -> Value:
    return ir.advance(pointer, lane * ir.bytes_of(kind))


# Loops over the lanes keep the code short. A processor's own gathers are hardly quicker.


@subroutine
def _gather(stored: ir.Type, count: int, addresses: Value, results: Value) -> None:
    for first in loop(0, count, 4):
        for lane in (first + n for n in range(min(4, count))):
            element = ir.load(ir.to_pointer(ir.Words(addresses)[lane]), stored)
            ir.store(_elements(results, stored, lane), element)


@subroutine
def _add_to_each(real: ir.Type, count: int, addresses: Value, amounts: Value) -> None:
    for lane in loop(0, count):
        total = ir.to_pointer(ir.Words(addresses)[lane])
        ir.store(total, ir.load(total, real) + ir.load(_elements(amounts, real, lane), real))


@subroutine
def _call_on_each(name: str, real: ir.Type, count: int, *operands: Value) -> None:
    """The results replace the first operand."""
    for lane in loop(0, count):
        places = [_elements(x, real, lane) for x in operands]
        ir.store(places[0], ir.call(name, real, *(ir.load(x, real) for x in places)))
