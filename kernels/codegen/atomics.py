"""Atomic operations on an int64 word, for generated code. All are sequentially consistent."""

from startile.kernels.codegen import ir
from startile.kernels.codegen.ir import Index, Value, builder

_ORDER = "seq_cst"


def load(pointer: Value) -> Value:
    return Value(builder().load_atomic(pointer.llvm, _ORDER, 8, typ=ir.I64))


def add(pointer: Value, amount: Index) -> Value:
    """Returns the word as it was before."""
    return Value(builder().atomic_rmw("add", pointer.llvm, ir.value(amount).llvm, _ORDER))


def exchange(pointer: Value, word: Index) -> Value:
    """Returns the word as it was before."""
    return Value(builder().atomic_rmw("xchg", pointer.llvm, ir.value(word).llvm, _ORDER))


def replace(pointer: Value, expected: Index, word: Index) -> Value:
    """Store `word` if the word there is `expected`. Returns whether it was."""
    typed = builder().inttoptr(ir.to_address(pointer).llvm, ir.I64.as_pointer())
    outcome = builder().cmpxchg(typed, ir.value(expected).llvm, ir.value(word).llvm, _ORDER)
    return Value(builder().extract_value(outcome, 1))
