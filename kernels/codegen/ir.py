"""A small vocabulary for writing LLVM IR as if it were Python.

Running a generator emits code: `a * b` emits a multiply, and `load` a load. Loops, branches and
functions are in `control`. No fast-math flag is ever set: infinities and NaN keep their meaning.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir

from startile.kernels.codegen.target import Target

Type: TypeAlias = Any
Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
INTEGERS = {1: I8, 2: I16, 4: I32, 8: I64}
"""By their bytes."""
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

_builder: ContextVar[Any] = ContextVar("builder")
_target: ContextVar[Target] = ContextVar("target")
builder, target = _builder.get, _target.get


@contextmanager
def emitting(block: Any, on: Target) -> Iterator[None]:
    """Send the code that is generated inside to the end of `block`."""
    tokens = _builder.set(ir.IRBuilder(block)), _target.set(on)
    try:
        yield
    finally:
        _builder.reset(tokens[0])
        _target.reset(tokens[1])


def _operator(on_floats: str, on_integers: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        a, b = _unify(left, right)
        return Value(getattr(builder(), on_floats if _is_float(a.type) else on_integers)(a, b))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        a, b = _unify(left, right)
        compare = builder().fcmp_ordered if _is_float(a.type) else builder().icmp_signed
        return Value(compare(symbol, a, b))

    return apply


class Value:
    """A number, vector or pointer in the generated code. Scalars broadcast against vectors."""

    def __init__(self, llvm: Any) -> None:
        self._llvm = llvm

    @property
    def llvm(self) -> Any:
        return self._llvm

    @property
    def type(self) -> Type:
        return self._llvm.type

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __truediv__ = _operator("fdiv", "")
    __floordiv__ = _operator("", "sdiv")
    __mod__ = _operator("", "srem")
    __and__ = __rand__ = _operator("", "and_")
    __or__ = __ror__ = _operator("", "or_")
    __xor__ = __rxor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __rsub__(self, left: float) -> "Value":
        return constant(left, self.type) - self

    def __rfloordiv__(self, left: int) -> "Value":
        return constant(left, self.type) // self

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.llvm))

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __invert__(self) -> "Value":
        return self ^ 1

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs: use when() or where()")


class Variable(Value):
    """A value that changes from one trip of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.llvm)
        self._slot = stack_slot(initial.type)
        self.set(initial)

    @property
    def llvm(self) -> Any:
        return builder().load(self._slot.llvm, typ=self.type)

    def set(self, value: Value) -> None:
        builder().store(value.llvm, self._slot.llvm)


def element_of(type_: Type) -> Type:
    return type_.element if isinstance(type_, ir.VectorType) else type_


def _is_float(type_: Type) -> bool:
    return element_of(type_) in (F16, F32, F64)


def _unify(*operands: Operand) -> list[Any]:
    """The operands as LLVM values of one type: that of the widest, or I64 for plain numbers."""
    types = [x.type for x in operands if isinstance(x, Value)] or [I64]
    widest = max(types, key=lambda type_: isinstance(type_, ir.VectorType))

    def convert(x: Operand) -> Value:
        if not isinstance(x, Value):
            return constant(x, widest)
        return x if x.type == widest else broadcast(x, widest.count)

    return [convert(x).llvm for x in operands]


# Values


def vector(element: Type, lanes: int) -> Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def array(element: Type, length: int) -> Type:
    return ir.ArrayType(element, length)


def bytes_of(element: Type) -> int:
    return {F16: 2, F32: 4, F64: 8}.get(element) or int(element.width) // 8


def like(x: Value, element: Type) -> Type:
    """The type with as many lanes as `x`, of another element."""
    return vector(element, getattr(x.type, "count", 1))


def constant(number: float | Sequence[float], type_: Type = I64) -> Value:
    return Value(ir.Constant(type_, number))


TRUE, FALSE = constant(1, I1), constant(0, I1)


def value(x: Index) -> Value:
    return x if isinstance(x, Value) else constant(x)


def lane_numbers(lanes: int) -> Value:
    return constant(list(range(lanes)), vector(I64, lanes))


def broadcast(scalar: Value, lanes: int) -> Value:
    zeros = constant(0, vector(scalar.type, lanes))
    first = Value(builder().insert_element(zeros.llvm, scalar.llvm, I32(0)))
    return shuffle(first, first, [0] * lanes)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Lanes picked from `a` and `b` laid end to end."""
    mask = constant(list(picks), ir.VectorType(I32, len(picks)))
    return Value(builder().shuffle_vector(a.llvm, b.llvm, mask.llvm))


def join(parts: Sequence[Value]) -> Value:
    """A power of two of vectors, laid end to end."""
    while len(parts) > 1:
        picks = range(2 * parts[0].type.count)
        parts = [shuffle(a, b, picks) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def split(x: Value, lanes: int) -> list[Value]:
    return [shuffle(x, x, range(first, first + lanes)) for first in range(0, x.type.count, lanes)]


def first_lane(x: Value) -> Value:
    return Value(builder().extract_element(x.llvm, I32(0)))


def cast(instruction: str, x: Value, element: Type) -> Value:
    """Apply one of LLVM's conversions, such as "fpext" or "bitcast", to each lane."""
    return Value(getattr(builder(), instruction)(x.llvm, like(x, element)))


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return Value(builder().select(condition.llvm, *_unify(yes, no)))


def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or `b` if either is NaN. That is x86's rule, so this is one instruction."""
    x, y = map(Value, _unify(a, b))
    return where(x > y, x, y)


def minimum(a: Operand, b: Operand) -> Value:
    x, y = map(Value, _unify(a, b))
    return where(x < y, x, y)


def shift_right_signed(x: Value, count: Operand) -> Value:
    return Value(builder().ashr(*_unify(x, count)))


def is_nan(x: Value) -> Value:
    return Value(builder().fcmp_unordered("uno", x.llvm, x.llvm))


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0.0."""
    return cast("bitcast", x, I64 if element_of(x.type) == F64 else I32) < 0


def any_lane(conditions: Value) -> Value:
    return call(f"llvm.vector.reduce.or.v{conditions.type.count}i1", I1, conditions)


def copysign(magnitude: Value, sign: Value) -> Value:
    return intrinsic("copysign", magnitude, sign)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once on processors that can."""
    return intrinsic("fmuladd", a, b, c)


def intrinsic(name: str, *operands: Operand) -> Value:
    """One of LLVM's lane-wise functions, such as "sqrt"."""
    values = [Value(x) for x in _unify(*operands)]
    type_ = values[0].type
    lanes = f"v{type_.count}" if isinstance(type_, ir.VectorType) else ""
    return call(f"llvm.{name}.{lanes}{element_of(type_).intrinsic_name}", type_, *values)


def call(name: str, returns: Type, *arguments: Value) -> Value:
    """Call an LLVM intrinsic or a function of the C library."""
    module = builder().module
    signature = ir.FunctionType(returns, [x.type for x in arguments])
    callee = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(callee, [x.llvm for x in arguments]))


def function(name: str) -> Value:
    """A pointer to a function that the module has defined already."""
    return to_pointer(Value(builder().ptrtoint(builder().module.globals[name], I64)))


def call_address(address: Value, returns: Type, *arguments: Value) -> Value:
    """Call the C function at an address, which is an integer."""
    signature = ir.FunctionType(returns, [x.type for x in arguments])
    callee = builder().inttoptr(address.llvm, signature.as_pointer())
    return Value(builder().call(callee, [x.llvm for x in arguments]))


# Memory. Addresses are counted in bytes, and nothing is assumed to be aligned.


def advance(pointer: Value, offset_bytes: Index) -> Value:
    return Value(builder().gep(pointer.llvm, _unify(offset_bytes), source_etype=I8))


def to_address(pointer: Value) -> Value:
    return cast("ptrtoint", pointer, I64)


def to_pointer(address: Value) -> Value:
    return Value(builder().inttoptr(address.llvm, POINTER))


def load(pointer: Value, type_: Type) -> Value:
    return Value(builder().load(pointer.llvm, typ=type_, align=1))


def store(pointer: Value, x: Value) -> None:
    builder().store(x.llvm, pointer.llvm, align=1)


def copy_bytes(destination: Value, source: Value, nbytes: Value) -> None:
    """The two must not overlap."""
    call("llvm.memcpy.p0.p0.i64", VOID, destination, source, nbytes, FALSE)


def prefetch(pointer: Value) -> None:
    """Start loading a cache line. Any address is safe. Zen streams a little faster into its
    first-level cache, and other processors get the line in their second."""
    locality = 3 if target().cpu.startswith("znver") else 2
    read, level, data = (constant(flag, I32) for flag in (0, locality, 1))
    call("llvm.prefetch.p0", VOID, pointer, read, level, data)


def stack_slot(type_: Type) -> Value:
    with builder().goto_entry_block():
        slot = builder().alloca(type_)
    slot.type = POINTER
    return Value(slot)


class Words:
    """A row of aligned int64 words in memory. Indexing loads or stores one."""

    def __init__(self, start: Value) -> None:
        """`start` is a pointer, or an address as an integer."""
        self._start = to_pointer(start) if start.type == I64 else start

    @classmethod
    def on_stack(cls, count: int) -> "Words":
        return cls(stack_slot(array(I64, count)))

    def pointer(self, index: Index) -> Value:
        return advance(self._start, 8 * index)

    def after(self, count: Index) -> "Words":
        """The same row without its first `count` words."""
        return Words(self.pointer(count))

    def __getitem__(self, index: Index) -> Value:
        return load(self.pointer(index), I64)

    def __setitem__(self, index: Index, word: Index) -> None:
        store(self.pointer(index), value(word))
